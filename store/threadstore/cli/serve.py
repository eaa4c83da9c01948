"""The `serve` command, which runs the chat endpoint, the HTTP API and the inspector."""

import gc
import os
import secrets
import socket
import sys
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    StrategyOption,
    exit_with_error,
    join_strategy_names,
    load_format_modules,
    open_store,
    wrap_async_command,
)
from threadstore.cli.output import print_line
lazy from threadstore import InvalidArgument, Store, ThreadstoreError

_OPENAI_URL_PREFIX = "https://api.openai.com/"
_SHUTDOWN_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60
"""An unresponsive worker is restarted after this long. On a busy machine, its imports take many seconds."""


@dataclass(frozen=True, repr=False)
class _AppFactory:
    """The server's settings. They are pickled to each worker process, which builds its own application."""

    database_url: str
    tokens: dict[str, Any]
    jwt_options: dict[str, Any] | None
    app_options: dict[str, Any]

    def create_app(self) -> Any:
        from threadstore.server import JwtVerifier, TokenAuthenticator, create_app

        load_format_modules()
        jwt_verifier = None if self.jwt_options is None else JwtVerifier(**self.jwt_options)
        authenticator = TokenAuthenticator(self.tokens, jwt=jwt_verifier)
        return create_app(Store(self.database_url), owner=authenticator, **self.app_options)

    def create_worker_app(self) -> Any:
        app = self.create_app()
        # Building the OpenAPI schema or scanning imported objects for garbage later would delay requests.
        app.openapi()
        gc.freeze()
        return app


def run_server(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port to listen on. 0 selects a free port.")
    ] = 8000,
    upstream_url: Annotated[
        str | None,
        typer.Option(
            "--upstream",
            metavar="URL",
            help="The model API's base URL, including /v1. Set its API key in THREADSTORE_UPSTREAM_KEY.",
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The token budget of a request.")] = 100_000,
    strategy_names: StrategyOption = None,
    worker_count: Annotated[
        int, typer.Option("--workers", metavar="N", min=1, max=256, help="The number of server processes.")
    ] = 1,
    thread_header: Annotated[
        str, typer.Option(metavar="NAME", help="The request header that holds the thread id.")
    ] = "X-Thread-Id",
    title_model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Generate each thread's title with this upstream model."),
    ] = None,
    cors_origins: Annotated[
        list[str] | None,
        typer.Option("--cors-origin", metavar="ORIGIN", help="Allow this origin's pages. Repeatable."),
    ] = None,
    max_streams_per_owner: Annotated[
        int, typer.Option(metavar="N", help="The limit on an owner's concurrent streams in each process.")
    ] = 1000,
    jwks_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Accept JWTs signed by these keys. For a secret, set THREADSTORE_JWT_SECRET."
        ),
    ] = None,
    jwt_audience: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The `aud` claim that a JWT must have.")
    ] = None,
    jwt_issuer: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The `iss` claim that a JWT must have.")
    ] = None,
    jwt_owner_claim: Annotated[
        str, typer.Option(metavar="NAME", help="The JWT claim that holds the owner's name.")
    ] = "sub",
) -> None:
    """Serve the OpenAI and Anthropic chat protocols, the HTTP API and the inspector."""
    # Not lazy imports: those would report a missing optional dependency at first use, outside this handler.
    try:
        import uvicorn
        from uvicorn.supervisors import Multiprocess

        from threadstore.server import DEFAULT_OWNER
        from threadstore.server.protocol import LimitedHttpProtocol, raise_descriptor_limit
    except ModuleNotFoundError as error:
        exit_with_error(f"The server requires {error.name}. Run: pip install 'threadstore[server]'")

    configured_token = os.environ.get("THREADSTORE_TOKEN", "").strip()
    token = configured_token or secrets.token_urlsafe(24)
    try:
        if worker_count > 1 and database_url.endswith(":memory:"):
            raise InvalidArgument(f"--workers {worker_count} needs a shared database, not {database_url}.")
        app_options = {
            "upstream": upstream_url,
            "upstream_key": get_upstream_key(upstream_url),
            "max_tokens": max_tokens,
            "strategy": join_strategy_names(strategy_names),
            "thread_header": thread_header,
            "title_model": title_model,
            "cors_origins": cors_origins or [],
            "max_streams_per_owner": max_streams_per_owner,
        }
        factory = _AppFactory(
            database_url,
            {token: DEFAULT_OWNER, **_read_owner_tokens(token)},
            _build_jwt_options(jwks_url, jwt_audience, jwt_issuer, jwt_owner_claim),
            app_options,
        )
        factory.create_app()  # Reports an invalid option before any worker starts.
    except ThreadstoreError as error:
        exit_with_error(str(error))
    with _create_listener(host, port) as listener:
        _check_database(database_url)
        base_url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print_line(f"Inspector: {base_url}/{'' if configured_token else f'#token={quote(token)}'}")
        print_line(f"Base URL:  {base_url}/v1{'' if upstream_url else '  (no chat: that needs --upstream)'}")
        print_line(f"Token:     {'from THREADSTORE_TOKEN' if configured_token else token}")
        sys.stdout.flush()
        config = uvicorn.Config(
            factory.create_worker_app,
            factory=True,
            workers=worker_count,
            http=LimitedHttpProtocol,
            log_level="warning",
            access_log=False,
            lifespan="on",
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            timeout_worker_healthcheck=_WORKER_TIMEOUT_SECONDS,
        )
        raise_descriptor_limit()
        if worker_count == 1:
            uvicorn.Server(config).run([listener])
        else:
            Multiprocess(config, [listener]).run()


def _build_jwt_options(
    jwks_url: str | None, audience: str | None, issuer: str | None, owner_claim: str
) -> dict[str, Any] | None:
    """Return the arguments of `JwtVerifier`, or None if no JWT option is set."""
    secret = os.environ.get("THREADSTORE_JWT_SECRET", "").strip() or None
    if (secret, jwks_url, audience, issuer, owner_claim) == (None, None, None, None, "sub"):
        return None
    if audience is None or (secret is None) == (jwks_url is None):
        raise InvalidArgument(
            "JWT verification needs --jwt-audience, and exactly one of --jwks-url and THREADSTORE_JWT_SECRET."
        )
    return {
        "secret": secret,
        "jwks_url": jwks_url,
        "audience": audience,
        "issuer": issuer,
        "owner_claim": owner_claim,
    }


def get_upstream_key(upstream_url: str | None) -> str | None:
    """Return the API key for `upstream_url` from the environment, or None if there is none."""
    key = os.environ.get("THREADSTORE_UPSTREAM_KEY", "").strip()
    # Many environments set OPENAI_API_KEY, which must not be sent to any other host.
    if not key and upstream_url and upstream_url.startswith(_OPENAI_URL_PREFIX):
        key = os.environ.get("OPENAI_API_KEY", "").strip()
    return key or None


def _read_owner_tokens(default_token: str) -> dict[str, str]:
    """Parse THREADSTORE_OWNER_TOKENS into a mapping from token to owner."""
    owners_by_token: dict[str, str] = {}
    entries = filter(str.strip, os.environ.get("THREADSTORE_OWNER_TOKENS", "").split(","))
    for entry_number, entry in enumerate(entries, 1):
        owner, _, token = (part.strip() for part in entry.partition("="))
        if not owner or not token:
            # The entry may be a token, so the error does not quote it.
            raise InvalidArgument(
                f"Entry {entry_number} of THREADSTORE_OWNER_TOKENS is malformed. "
                "The format is alice=TOKEN,bob=TOKEN."
            )
        if token == default_token or owners_by_token.setdefault(token, owner) != owner:
            raise InvalidArgument(
                f"In THREADSTORE_OWNER_TOKENS, owner {owner!r} has the same token as another owner. "
                "Give each owner a unique token."
            )
    return owners_by_token


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        exit_with_error(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@wrap_async_command
async def _check_database(database_url: str) -> None:
    """Open or create the database, so that a failure is reported before the server starts."""
    async with open_store(database_url, None, create=True):
        pass
