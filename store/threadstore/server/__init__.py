"""The HTTP API, the chat endpoint and the inspector. They require the `server` extra."""

from importlib.util import find_spec

if _missing_package := next(
    (name for name in ("fastapi", "aiohttp", "jwt", "sse_starlette") if find_spec(name) is None),
    None,
):
    raise ModuleNotFoundError(
        f"threadstore.server requires {_missing_package}. Install it with: pip install 'threadstore[server]'",
        name=_missing_package,
    )

from threadstore.server.api import threads_router
from threadstore.server.api.attachments import build_attachment_response
from threadstore.server.app import create_app
from threadstore.server.auth import DEFAULT_OWNER, Owner, TokenAuthenticator
from threadstore.server.chat.routes import create_chat_router
from threadstore.server.event_streams import RunEventResponse, WatchResponse
from threadstore.server.inspector import inspector_router
from threadstore.server.jwt_auth import JwtVerifier
from threadstore.server.lifespan import create_lifespan

__all__ = [
    "DEFAULT_OWNER",
    "JwtVerifier",
    "Owner",
    "RunEventResponse",
    "TokenAuthenticator",
    "WatchResponse",
    "build_attachment_response",
    "create_app",
    "create_chat_router",
    "create_lifespan",
    "inspector_router",
    "threads_router",
]
