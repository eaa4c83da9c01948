"""JWT verification with a secret, and with the keys of a JWKS server on loopback."""

import asyncio
import time
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import FastAPI, HTTPException

from tests.support.servers import run_test_server, wait_until
from threadstore import InvalidArgument
from threadstore.server import JwtVerifier, jwt_auth

SECRET = "s" * 32


def encode_token(key=SECRET, algorithm="HS256", key_id=None, **overrides):
    claims = {"sub": "ann", "aud": "chat", "iss": "login", "exp": time.time() + 600} | overrides
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, jwt.Key.load(key, algorithm), headers={"kid": key_id} if key_id else None)


async def get_outcome(verifier, token):
    try:
        return await verifier.verify_token(token)
    except HTTPException as error:
        return error.status_code


async def test_signature_and_claims_are_checked():
    verifier = JwtVerifier(secret=SECRET, audience="chat", issuer="login")
    assert await get_outcome(verifier, encode_token(aud=["other", "chat"])) == "ann"
    for token in (
        "not-a-jwt",
        encode_token("x" * 32),
        jwt.utils.base64url_encode(b'{"alg":"none"}').decode() + f".{encode_token().split('.')[1]}.",
        encode_token(exp=time.time() - 60),
        encode_token(nbf=time.time() + 60),
        *(encode_token(**{name: None}) for name in ("exp", "aud", "sub", "iss")),
        *(encode_token(**{name: "other"}) for name in ("aud", "iss")),
        *(encode_token(sub=value) for value in ("", "a\0", "a" * 600)),
    ):
        assert await get_outcome(verifier, token) == 401
    team_verifier = JwtVerifier(secret=SECRET, audience="chat", owner_claim="team")
    assert await get_outcome(team_verifier, encode_token(team="sales")) == "sales"


async def test_jwks_keys_are_cached_rotated_and_expired(monkeypatch):
    keys = {key_id: ec.generate_private_key(ec.SECP256R1()) for key_id in ("old", "new")}
    tokens = {key_id: encode_token(key, "ES256", key_id) for key_id, key in keys.items()}
    state = SimpleNamespace(key_id="old", fetch_count=0, now=0, resume=asyncio.Event())
    monkeypatch.setattr(jwt_auth, "time", SimpleNamespace(monotonic=lambda: state.now))
    app = FastAPI()

    @app.get("/keys")
    async def get_keys():
        state.fetch_count += 1
        await state.resume.wait()
        if state.key_id is None:
            raise HTTPException(500)
        public_key = jwt.algorithms.ECAlgorithm.to_jwk(keys[state.key_id].public_key(), as_dict=True)
        symmetric_key = jwt.algorithms.HMACAlgorithm.to_jwk(SECRET, as_dict=True)
        return {"keys": [public_key | {"kid": state.key_id}, symmetric_key | {"kid": "symmetric"}]}

    async with run_test_server(app) as url:
        verifier = JwtVerifier(jwks_url=f"{url}/keys", audience="chat")
        state.resume.set()
        assert await asyncio.gather(*(get_outcome(verifier, tokens["old"]) for _ in range(5))) == ["ann"] * 5
        for token in (tokens["new"], encode_token(key_id="old"), encode_token(key_id="symmetric")):
            assert await get_outcome(verifier, token) == 401
        assert state.fetch_count == 1

        state.key_id, state.now = "new", 11
        state.resume.clear()
        rotation = asyncio.create_task(get_outcome(verifier, tokens["new"]))
        await wait_until(lambda: state.fetch_count == 2)
        assert await get_outcome(verifier, tokens["old"]) == "ann"  # This does not wait for the fetch.
        state.resume.set()
        assert (await rotation, await get_outcome(verifier, tokens["old"])) == ("ann", 401)

        state.key_id, state.now = None, 1000
        assert await get_outcome(verifier, tokens["new"]) == "ann"
        state.now = 4000
        assert await get_outcome(verifier, tokens["new"]) == 503


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({}, "either a secret"),
        ({"secret": "short"}, "32 bytes"),
        ({"jwks_url": "keys.json"}, "jwks_url"),
        ({"secret": SECRET, "audience": ""}, "audience"),
    ],
)
def test_invalid_options_are_rejected(options, expected_text):
    with pytest.raises(InvalidArgument, match=expected_text):
        JwtVerifier(**{"audience": "chat"} | options)
