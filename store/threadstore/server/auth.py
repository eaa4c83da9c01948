"""Authentication by token or JWT, and scoping of the store to the owner of a request."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from enum import Enum
from typing import Annotated, Any, Final

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from threadstore import InvalidArgument, Store
from threadstore.server.bodies import require_json_content_type
from threadstore.server.errors import build_authentication_error
from threadstore.server.jwt_auth import JwtVerifier
from threadstore.validation import validate_identifier

_BEARER_SCHEME = HTTPBearer(auto_error=False)


class DefaultOwner(Enum):
    """The type of `DEFAULT_OWNER`."""

    DEFAULT_OWNER = "the default owner"


DEFAULT_OWNER: Final = DefaultOwner.DEFAULT_OWNER
"""The owner of an unscoped store's threads.

It is neither a string nor None, so a user name or a missing value can never select these threads.
"""

Owner = str | DefaultOwner
"""An owner's name, or `DEFAULT_OWNER`."""


def get_scoped_store(store: Store, owner: object) -> Store:
    """Return `store` scoped to `owner`, which is the unvalidated result of an owner dependency.

    Raises:
        HTTPException: 401, if `owner` is neither `DEFAULT_OWNER` nor a non-empty string.
    """
    if owner is DEFAULT_OWNER:
        return store
    if not isinstance(owner, str) or not owner:
        # The client reads this message, so it omits the value, which can be an application's user object.
        raise HTTPException(
            401,
            "The request has no owner. The `owner` dependency must return a non-empty string or "
            "DEFAULT_OWNER.",
        )
    return store.scoped(owner)


def _reject_cross_origin_form(request: Request) -> None:
    """Another origin's form can POST with the user's cookies, but with neither a token nor JSON."""
    headers = request.headers
    if request.method == "POST" and "cookie" in headers and headers.get("sec-fetch-site") != "same-origin":
        has_token = "x-api-key" in headers or headers.get("authorization", "").lower().startswith("bearer ")
        if not has_token:
            require_json_content_type(request)


def create_store_dependency(store: Store, owner: Callable[..., Any]) -> Callable[..., Awaitable[Store]]:
    """Return a dependency that returns `store`, scoped to the result of the dependency `owner`."""
    if not callable(owner):
        raise InvalidArgument(
            f"owner must be a dependency that returns the caller's name, not {owner!r:.80}."
        )

    async def resolve_store(request: Request, request_owner: Annotated[object, Depends(owner)]) -> Store:
        _reject_cross_origin_form(request)
        return get_scoped_store(store, request_owner)

    return resolve_store


def validate_secret(secret: str, description: str) -> str:
    """Return `secret` if it is valid in an Authorization header. The error names only `description`."""
    if not isinstance(secret, str) or not re.fullmatch("[!-~]+", secret):
        raise InvalidArgument(f"{description} must be printable ASCII without spaces, and not empty.")
    return secret


def _hash_token(token: str) -> bytes:
    # The time to look up a digest does not depend on how many characters of the token are correct.
    return hashlib.sha256(token.encode()).digest()


class TokenAuthenticator:
    """A FastAPI dependency that returns the owner of the request's token, or raises status 401.

    The token is the bearer token, or else the `x-api-key` header, which Anthropic's clients send.

    Args:
        tokens: Maps each accepted token to an owner's name, or to `DEFAULT_OWNER`.
        jwt: Verifies any token that is not in `tokens`.

    Raises:
        InvalidArgument: A token or an owner's name is invalid, or no token could be accepted.
    """

    def __init__(self, tokens: Mapping[str, Owner] | None = None, *, jwt: JwtVerifier | None = None) -> None:
        if not tokens and jwt is None:
            raise InvalidArgument("tokens is empty. Pass at least one token, as tokens={TOKEN: OWNER}.")
        self._jwt_verifier = jwt
        self._owners_by_digest: dict[bytes, Owner] = {}
        for token, owner in (tokens or {}).items():
            if owner is not DEFAULT_OWNER:
                validate_identifier(owner, "An owner")
            self._owners_by_digest[_hash_token(validate_secret(token, "Each token in tokens"))] = owner

    async def __call__(
        self,
        request: Request,
        authorization: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER_SCHEME)],
    ) -> Owner:
        token = authorization.credentials if authorization else request.headers.get("x-api-key", "")
        if (owner := self._owners_by_digest.get(_hash_token(token))) is not None:
            return owner
        if token and self._jwt_verifier is not None:
            return await self._jwt_verifier.verify_token(token)
        raise build_authentication_error(
            "The bearer token is missing or invalid. Send one of this server's tokens as `Authorization: "
            "Bearer TOKEN` or `x-api-key: TOKEN`. In an OpenAI or Anthropic client, set it as the API key."
        )
