"""The client for the upstream model server. It adds the API key to requests and redacts it from responses."""

import asyncio
import io
import json
import re
import urllib.request
from collections.abc import AsyncIterator, Container, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
from yarl import URL

from threadstore import InvalidArgument
from threadstore.messages.serialization import Json
from threadstore.server.auth import validate_secret
from threadstore.server.chat.events import EventSplitter, UpstreamEvent, is_done_event, parse_events
from threadstore.server.encoding import RawHeaders, decode_json_object, encode_json_bytes
from threadstore.server.errors import BadGatewayError, UpstreamError
from threadstore.streams.endings import find_error

_FORWARDED_HEADER_PREFIXES = (
    b"content-type",
    b"retry-after",
    b"x-should-retry",
    b"x-request-id",
    b"x-ratelimit-",
    b"request-id",
    b"anthropic-ratelimit-",
)
_IDLE_TIMEOUT_SECONDS = 600
_MIN_SECRET_LENGTH = 8
"""A shorter key is treated as a placeholder, such as "ollama", which can be an ordinary word in a reply."""


class UpstreamResponse(NamedTuple):
    """A successful non-streaming response, with the API key redacted."""

    headers: RawHeaders
    content: bytes
    body: Json
    """`content`, decoded."""


def _build_gateway_error(error: Exception) -> BadGatewayError:
    # The error's message can quote the request or the response, so only its type is reported.
    status = 504 if isinstance(error, TimeoutError) else 502
    return BadGatewayError(f"The upstream request failed with {type(error).__name__}.", status)


def _parse_base_url(url: str) -> URL:
    # The error messages omit `url`, which can contain credentials.
    try:
        parsed = URL(url)
    except ValueError, TypeError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidArgument("upstream must be an http or https base URL, such as http://127.0.0.1:8080/v1.")
    if parsed.user is not None or parsed.password is not None:
        raise InvalidArgument(
            "upstream must not contain a user name or password. Pass the secret as upstream_key, or set "
            "THREADSTORE_UPSTREAM_KEY for `threadstore serve`."
        )
    return parsed


def find_proxy(url: URL) -> str | None:
    """Read the proxy variables once. With `trust_env`, aiohttp reads them on a thread for each request."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class KeyRedactor:
    """Replaces the upstream's API key in what the upstream returns."""

    def __init__(self, api_key: str) -> None:
        json_escaped_key = json.dumps(api_key)[1:-1]
        variants = (api_key, json_escaped_key, json_escaped_key.replace("/", "\\/"))
        self._encodings = {variant.encode() for variant in variants if variant}
        self._secret_encodings = self._encodings if len(api_key) >= _MIN_SECRET_LENGTH else set()

    def redact_content(self, content: bytes) -> bytes:
        for encoded_key in self._secret_encodings:
            content = content.replace(encoded_key, b"[redacted]")
        return content

    def redact_error(self, content: bytes) -> bytes:
        """Redact an error body. A short key is redacted too, where it is a complete word."""
        for encoded_key in self._encodings:
            content = re.sub(rb"(?<!\w)%b(?!\w)" % re.escape(encoded_key), b"[redacted]", content)
        return self.redact_content(content)

    def filter_headers(self, response: aiohttp.ClientResponse) -> RawHeaders:
        """Return the response headers that are forwarded to the client."""
        headers = ((name.lower(), value) for name, value in response.raw_headers)
        return [
            (name, self.redact_content(value))
            for name, value in headers
            if name.startswith(_FORWARDED_HEADER_PREFIXES)
        ]


class UpstreamStream:
    """The events of one streamed response."""

    def __init__(
        self, response: aiohttp.ClientResponse, redactor: KeyRedactor, timeout: asyncio.Timeout
    ) -> None:
        self._timeout = timeout
        self._get_time = asyncio.get_running_loop().time
        self._next_extension_time = 0.0
        self.headers = [item for item in redactor.filter_headers(response) if item[0] != b"content-type"]
        self._read_bytes = response.content.readany
        self._redactor = redactor
        self._splitter = EventSplitter()

    async def read_events(self) -> list[UpstreamEvent]:
        """Wait for at least one event. Return an empty list at the end of the stream."""
        while True:
            try:
                received = await self._read_bytes()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise _build_gateway_error(error) from None
            # aiohttp's own read timeout would create a timer for every chunk.
            if (now := self._get_time()) >= self._next_extension_time:
                self._next_extension_time = now + 1
                self._timeout.reschedule(now + _IDLE_TIMEOUT_SECONDS)
            splitter = self._splitter
            content = (
                splitter.extract_complete_events(received) if received else splitter.extract_last_event()
            )
            if (events := parse_events(self._redactor.redact_content(content))) or not received:
                return events

    async def read_first_events(self, preamble_types: Container[str]) -> list[UpstreamEvent]:
        """Return the events up to the model's first output. An error until then can still be retried."""
        events: list[UpstreamEvent] = []
        while received := await self.read_events():
            for index, (raw, chunk) in enumerate(received):
                if chunk is None:
                    if is_done_event(raw):
                        raise BadGatewayError("The upstream's stream ended before its first chunk.")
                elif find_error(chunk) is not None:
                    raise self.build_error(raw)
                elif str(chunk.get("type")) in preamble_types:
                    events.append((raw, chunk))
                else:
                    return events + received[index:]
        raise BadGatewayError("The upstream's stream ended before its first chunk.")

    def build_error(self, raw: bytes) -> UpstreamError:
        """Build the exception for an error event in a stream whose status was 200."""
        [(raw, chunk), *_] = parse_events(self._redactor.redact_error(raw))
        body = chunk if chunk and chunk.get("error") else {"error": find_error(chunk)}
        return UpstreamError(200, [], raw, body)


class UpstreamClient:
    """An HTTP client for one model server.

    Its requests raise `UpstreamError` if the server returns an error, and `BadGatewayError` if the server is
    unreachable or its response is malformed.
    """

    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._base_url = _parse_base_url(base_url)
        self._proxy = find_proxy(self._base_url)
        self._api_key = validate_secret(api_key, "The upstream key") if api_key else ""
        self._redactor = KeyRedactor(self._api_key)
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if (session := self._session) is not None:
            self._session = None
            await session.close()

    async def list_models(self, headers: Mapping[str, str]) -> tuple[RawHeaders, bytes]:
        async with self._send_request("models", None, headers) as (response, _):
            content = self._redactor.redact_content(await response.read())
            return self._redactor.filter_headers(response), content

    async def post_json(self, path: str, body: Json, headers: Mapping[str, str]) -> UpstreamResponse:
        async with self._send_request(path, body, headers) as (response, _):
            return await self._read_json(response)

    @asynccontextmanager
    async def open_stream(
        self, path: str, body: Json, headers: Mapping[str, str]
    ) -> AsyncIterator[UpstreamStream]:
        """Yield the stream that answers `body`. Exiting the context closes the upstream request."""
        async with self._send_request(path, body, headers) as (response, timeout):
            if "json" in response.headers.get("content-type", ""):
                await self._read_json(response)  # Raises if the body is an error.
                raise BadGatewayError("The request has stream=true, but the upstream returned a JSON body.")
            yield UpstreamStream(response, self._redactor, timeout)

    def _get_session(self) -> aiohttp.ClientSession:
        """Create the session on first use, because it belongs to the running event loop."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # Most servers close an idle connection after 5 seconds.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
                # One client serves every owner, so it must not store cookies.
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=10),
                proxy=self._proxy,
            )
        return self._session

    @asynccontextmanager
    async def _send_request(
        self, path: str, body: Json | None, protocol_headers: Mapping[str, str]
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, asyncio.Timeout]]:
        headers = {"Content-Type": "application/json", **protocol_headers}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
            if "anthropic-version" in headers:  # Other hosts of that protocol read only the bearer token.
                headers["x-api-key"] = self._api_key
        try:
            async with (
                asyncio.timeout(_IDLE_TIMEOUT_SECONDS) as timeout,
                self._get_session().request(
                    "GET" if body is None else "POST",
                    self._base_url.with_path(f"{self._base_url.path.rstrip('/')}/{path}", keep_query=True),
                    data=None if body is None else io.BytesIO(encode_json_bytes(body)),
                    headers=headers,
                    allow_redirects=False,
                ) as response,
            ):
                if response.status >= 300:
                    content = self._redactor.redact_error(await response.read())
                    raise UpstreamError(response.status, self._redactor.filter_headers(response), content)
                yield response, timeout
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _build_gateway_error(error) from None

    async def _read_json(self, response: aiohttp.ClientResponse) -> UpstreamResponse:
        content = self._redactor.redact_content(await response.read())
        if (body := decode_json_object(content)) is None:
            raise BadGatewayError(
                "The upstream's response is not a JSON object. Check that the upstream URL ends in /v1."
            )
        headers = self._redactor.filter_headers(response)
        if find_error(body):
            raise UpstreamError(response.status, headers, self._redactor.redact_error(content))
        return UpstreamResponse(headers, content, body)
