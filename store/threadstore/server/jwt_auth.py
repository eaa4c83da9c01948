"""Verification of JSON Web Tokens, with a shared secret or with the keys at a JWKS URL."""

import asyncio
import logging
import math
import time

import aiohttp
import jwt
from fastapi import HTTPException
from yarl import URL

from threadstore import InvalidArgument
from threadstore.concurrency import KeyedLock
from threadstore.server.errors import build_authentication_error
from threadstore.validation import validate_identifier

logger = logging.getLogger("threadstore")

_MIN_SECRET_BYTES_BY_ALGORITHM = {"HS256": 32, "HS384": 48, "HS512": 64}
_CLOCK_SKEW_SECONDS = 5
_KEY_REFRESH_SECONDS = 300
_KEY_EXPIRY_SECONDS = 3600
"""How long cached keys remain valid while the JWKS URL fails."""
_MIN_FETCH_INTERVAL_SECONDS = 10
"""Any client can name an unknown key, so the fetches that this causes are rate limited."""
_FETCH_TIMEOUT_SECONDS = 5


class _KeySet:
    """A cache of the public signing keys at a JWKS URL."""

    def __init__(self, url: str) -> None:
        try:
            self._url = URL(url)
        except ValueError, TypeError:
            self._url = URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InvalidArgument(f"jwks_url must be an http or https URL, not {url!r:.80}.")
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = self._attempted_at = -math.inf
        self._locks = KeyedLock()

    async def get_key(self, key_id: str | None) -> jwt.PyJWK:
        lock, age = self._locks.get_lock(None), time.monotonic() - self._fetched_at
        is_missing = key_id not in self._keys or age > _KEY_EXPIRY_SECONDS
        # A request whose key is cached does not wait for another request's fetch.
        if is_missing or (age > _KEY_REFRESH_SECONDS and not lock.locked()):
            async with lock:
                if time.monotonic() - self._attempted_at >= _MIN_FETCH_INTERVAL_SECONDS:
                    await self._fetch_keys()
                    self._attempted_at = time.monotonic()
        if time.monotonic() - self._fetched_at > _KEY_EXPIRY_SECONDS:
            raise HTTPException(
                503,
                "The signing keys are unavailable. The server's log has the cause.",
                {"Retry-After": str(_MIN_FETCH_INTERVAL_SECONDS)},
            )
        if key_id not in self._keys:
            raise jwt.InvalidTokenError(f"No signing key has the id {key_id!r:.80}")
        return self._keys[key_id]

    async def _fetch_keys(self) -> None:
        try:
            async with (
                asyncio.timeout(_FETCH_TIMEOUT_SECONDS),
                aiohttp.ClientSession(trust_env=True, raise_for_status=True) as session,
                session.get(self._url, allow_redirects=False) as response,
            ):
                document = await response.json(content_type=None)
            keys = jwt.PyJWKSet(document["keys"]).keys
        except (aiohttp.ClientError, jwt.PyJWTError, TimeoutError, ValueError, KeyError, TypeError) as error:
            logger.error("Cannot load signing keys from jwks_url: %r", error)
            return
        # Anyone who can read a published symmetric key could sign with it.
        self._keys = {
            key.key_id: key for key in keys if key.key_type != "oct" and key.public_key_use in ("sig", None)
        }
        self._fetched_at = time.monotonic()


def _load_secret_keys(secret: bytes) -> dict[str, jwt.Key]:
    """Return a key for each HMAC algorithm that `secret` is long enough for."""
    if len(secret) < (min_size := _MIN_SECRET_BYTES_BY_ALGORITHM["HS256"]):
        raise InvalidArgument(f"The JWT secret must have at least {min_size} bytes, not {len(secret)}.")
    try:
        return {
            algorithm: jwt.Key.load(secret, algorithm)
            for algorithm, size in _MIN_SECRET_BYTES_BY_ALGORITHM.items()
            if len(secret) >= size
        }
    except jwt.PyJWTError as error:
        raise InvalidArgument(f"The JWT secret is invalid: {error}") from None


class JwtVerifier:
    """Verifies a JWT's signature, audience and expiry, and returns the owner that it names.

    Args:
        audience: The value that the `aud` claim must have or contain.
        secret: The HMAC secret, of at least 32 bytes.
        jwks_url: The URL of the issuer's public keys. Pass either this or `secret`.
        issuer: The value that the `iss` claim must have. If None, it is not checked.
        owner_claim: The claim that holds the owner's name.

    Raises:
        InvalidArgument: An argument is invalid, or not exactly one of `secret` and `jwks_url` is given.
    """

    def __init__(
        self,
        *,
        audience: str,
        secret: str | None = None,
        jwks_url: str | None = None,
        issuer: str | None = None,
        owner_claim: str = "sub",
    ) -> None:
        if (secret is None) == (jwks_url is None):
            raise InvalidArgument("JWT verification needs either a secret or a JWKS URL, and not both.")
        self._audience = validate_identifier(audience, "The JWT audience")
        self._issuer = None if issuer is None else validate_identifier(issuer, "The JWT issuer")
        self._owner_claim = validate_identifier(owner_claim, "The JWT owner claim")
        self._key_set = None if jwks_url is None else _KeySet(jwks_url)
        self._secret_keys = {} if secret is None else _load_secret_keys(secret.encode())

    async def verify_token(self, token: str) -> str:
        """Return the owner that `token` names.

        Raises:
            HTTPException: 401 if `token` is invalid, or 503 if the signing keys cannot be fetched.
        """
        try:
            header = jwt.get_unverified_header(token)
            # Each key is bound to one algorithm, and rejects a token that names another.
            key: jwt.PyJWK | jwt.Key
            if self._key_set is not None:
                key = await self._key_set.get_key(header.get("kid"))
            else:
                key = self._secret_keys.get(str(header.get("alg")), self._secret_keys["HS256"])
            claims = jwt.decode(
                token,
                key,
                options={"require": ["exp", "aud", self._owner_claim]},
                audience=self._audience,
                issuer=self._issuer,
                leeway=_CLOCK_SKEW_SECONDS,
            )
            return validate_identifier(claims[self._owner_claim], f"The claim {self._owner_claim!r}")
        except (jwt.PyJWTError, InvalidArgument) as error:
            reason = str(error).removesuffix(".")
            raise build_authentication_error(f"The bearer token is invalid: {reason:.200}.") from None
