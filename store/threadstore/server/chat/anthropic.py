"""Anthropic Messages, with a thread header or with the `thread` parameter of Anthropic's beta."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, override

from fastapi import Response

from threadstore import InvalidArgument, Message, NotFound, Run, Store, Thread
from threadstore.messages.serialization import Json
from threadstore.server.chat.adapter import (
    ProtocolAdapter,
    describe_error,
    load_reply,
    replace_non_finite_numbers,
)
from threadstore.server.chat.admission import InputPlan, InputSource, is_run_active
from threadstore.server.chat.handler import TurnHandler, select_input_source
from threadstore.server.chat.object_ids import create_thread_handle, find_thread, generate_reply_id
from threadstore.server.chat.request import (
    ChatRequest,
    has_thread_id,
    parse_count,
    parse_messages,
    parse_thread_id,
    reject_parameters,
)
from threadstore.server.encoding import build_json_response, build_proxy_response, encode_json_bytes
from threadstore.server.errors import OpenAIRequestError, UpstreamError, build_chat_error_response
from threadstore.streams.anthropic import AnthropicAccumulator

DEFAULT_HEADERS = {"anthropic-version": "2023-06-01"}

_THREADS_BETA_PREFIX = "message-threads-"
_THREAD_PARAMETERS_KEY = ("anthropic", "thread_parameters")
_CREATE_ONLY_PARAMETERS = ("system", "tools")
_UNSUPPORTED_CODE = "thread_unsupported_request"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_DELTA_TYPES = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}


def _build_error_body(error: Exception) -> Json:
    status, description = describe_error(error)
    default_type = "api_error" if status >= 500 else "invalid_request_error"
    body: Json = {"type": _ERROR_TYPES.get(status, default_type), "message": description["message"]}
    if isinstance(error, UpstreamError):
        body |= description
    elif isinstance(error, OpenAIRequestError) and (error.code or "").startswith("thread_"):
        unsupported = {"unsupported": [error.param]} if error.code == _UNSUPPORTED_CODE else {}
        body["details"] = {"error_code": error.code, **unsupported}
    return {"type": "error", "error": body}


def _iterate_block_events(index: int, block: Json) -> Iterator[Json]:
    """Yield the events that stream `block`. Clients read text and tool input only from deltas."""
    keys = [key for key in _DELTA_TYPES if key in block and block.get("type") in _DELTA_TYPES]
    start = block | dict.fromkeys(keys, "")
    deltas = [{"type": _DELTA_TYPES[key], key: block[key]} for key in keys]
    if "input" in block:
        start["input"] = {}
        deltas.append(
            {"type": "input_json_delta", "partial_json": encode_json_bytes(block["input"]).decode()}
        )
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


class AnthropicAdapter(ProtocolAdapter):
    """With the `thread` parameter, the client gets the stored reply's id in place of the upstream's."""

    path = "messages"
    preamble_types = ("ping",)
    last_event_types = ("message_stop",)

    def __init__(self, request: ChatRequest, reply_id: str) -> None:
        super().__init__(request, reply_id)
        self.accumulator = AnthropicAccumulator()
        self.inherited_parameters: Json = {}
        self._replaces_id = request.body.get("thread") is not None
        self._reported_usage: Json = {}
        self._stop_sequence: Any = None

    @override
    def add_chunk(self, chunk: Json) -> None:
        super().add_chunk(chunk)
        for source in (chunk.get("message"), chunk.get("delta"), chunk):
            if isinstance(source, dict):
                self._stop_sequence = source.get("stop_sequence") or self._stop_sequence
                if isinstance(usage := source.get("usage"), dict):
                    self._reported_usage |= {key: value for key, value in usage.items() if value is not None}

    @override
    def build_upstream_body(self, messages: list[Json]) -> Json:
        body = self.request.body | self.inherited_parameters | {"messages": messages}
        body.pop("thread", None)
        return body

    @staticmethod
    @override
    def build_prompt_body(messages: list[Json], max_tokens: int) -> Json:
        # The limit is required. It has a margin, because a reply that reaches it is discarded.
        return {"messages": messages, "max_tokens": 2 * max_tokens + 1024}

    @override
    def convert_event(self, raw: bytes, chunk: Json) -> bytes:
        if (
            self._replaces_id
            and chunk.get("type") == "message_start"
            and isinstance(chunk.get("message"), dict)
        ):
            chunk["message"]["id"] = self.reply_id
            return self.encode_chunk(chunk)
        return raw

    @override
    def convert_response(self, content: bytes, body: Json) -> bytes:
        return encode_json_bytes(body | {"id": self.reply_id}) if self._replaces_id else content

    @override
    def build_messages(self, *, is_partial: bool) -> list[Message]:
        messages = self.accumulator.build_messages()
        if not (messages or is_partial):
            messages = [{"role": "assistant", "content": []}]
        fields = {
            "model": self.request.model,
            "protocol": self.path,
            "finish_reason": self.accumulator.finish_reason,
            "stop_sequence": self._stop_sequence,
            "usage": self._reported_usage,
        }
        fields = replace_non_finite_numbers({name: value for name, value in fields.items() if value})
        return [Message(data, self.reply_id, fields=fields) for data in messages]

    @override
    async def replay_reply(self, run: Run) -> list[Json]:
        reply = await load_reply(run)
        content, fields = reply.data.get("content"), reply.fields
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        ending = {"stop_reason": fields.get("finish_reason"), "stop_sequence": fields.get("stop_sequence")}
        usage = fields.get("usage") or {"input_tokens": 0, "output_tokens": 0}
        message = {"id": reply.id, "type": "message", "role": "assistant", "model": self.request.model}
        if not self.request.stream:
            return [{**message, "content": blocks, **ending, "usage": usage}]
        start: Json = {**message, "content": [], **dict.fromkeys(ending), "usage": usage}
        return [
            {"type": "message_start", "message": start},
            *(event for index, block in enumerate(blocks) for event in _iterate_block_events(index, block)),
            {"type": "message_delta", "delta": ending, "usage": usage},
            {"type": "message_stop"},
        ]

    @staticmethod
    @override
    def build_error_response(error: Exception) -> Response:
        response = build_chat_error_response(error)
        if isinstance(error, UpstreamError) or isinstance(error.__cause__, UpstreamError):
            return response
        headers = {name: value for name, value in response.headers.items() if not name.startswith("content-")}
        converted = build_json_response(_build_error_body(error), response.status_code)
        converted.headers.update(headers)
        return converted

    @override
    def encode_error_event(self, error: Exception) -> bytes:
        return self.encode_chunk(_build_error_body(error))


def select_upstream_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the client's protocol headers, without the beta that this server implements."""
    betas = (beta.strip() for beta in headers.get("anthropic-beta", "").split(","))
    selected = {
        "anthropic-version": headers.get("anthropic-version") or DEFAULT_HEADERS["anthropic-version"],
        "anthropic-beta": ",".join(
            beta for beta in betas if beta and not beta.startswith(_THREADS_BETA_PREFIX)
        ),
    }
    for name, value in selected.items():
        if not (value.isascii() and value.isprintable()):
            raise InvalidArgument(f"{name} must be printable ASCII, not {value!r:.80}.")
    return {name: value for name, value in selected.items() if value}


def _build_missing_thread_error(message_id: Any) -> OpenAIRequestError:
    detail = f"No thread has a response with thread.previous_message_id={message_id!r:.120}."
    return OpenAIRequestError(detail, "thread", "thread_not_found", 404)


async def _find_parent_id(thread: Thread, reply_id: str) -> str | None:
    """Return `reply_id`, or if that reply is gone, the id of its nearest remaining ancestor.

    After `thread_not_found`, the SDK would store its own copy of an erased reply in a new thread.
    """
    candidate_ids: list[str | None] = [reply_id]
    while (message_id := candidate_ids.pop()) is not None:
        with suppress(NotFound):
            return (await thread.get(message_id, include_branches=True)).id
        if not candidate_ids:  # This is a reply, whose run has the same id.
            try:
                run = await thread.get_run(message_id)
            except NotFound:
                raise _build_missing_thread_error(reply_id) from None
            if is_run_active(run):
                detail = f"The response {reply_id!r} is still being generated."
                raise OpenAIRequestError(detail, "thread", "thread_continue_in_flight")
            candidate_ids = [run.parent_id, *run.input_ids]
    return None


async def _resolve_thread(store: Store, adapter: AnthropicAdapter) -> tuple[Thread, InputSource]:
    """Interpret the `thread` parameter. A thread keeps the system prompt and tools of its first request."""
    request = adapter.request
    body, parameter = request.body, request.body["thread"]
    if not isinstance(parameter, dict) or parameter.get("type") not in ("create", "continue"):
        raise InvalidArgument(f"thread must have the type create or continue, not {parameter!r:.80}.")
    given = {name: body[name] for name in _CREATE_ONLY_PARAMETERS if body.get(name) is not None}
    parent_id, metadata = None, None
    if parameter["type"] == "create":
        thread, metadata = create_thread_handle(store, "msg", request), {_THREAD_PARAMETERS_KEY: given}
    else:
        parent_id = parameter.get("previous_message_id")
        if (found_thread := find_thread(store, parent_id)) is None:
            raise _build_missing_thread_error(parent_id)
        thread = found_thread
        if not isinstance(stored := await thread.metadata.get(*_THREAD_PARAMETERS_KEY), dict):
            raise _build_missing_thread_error(parent_id)
        if changed := [name for name, value in given.items() if value != stored.get(name)]:
            detail = f"A thread keeps the {' and '.join(changed)} that it was created with. Create another."
            raise OpenAIRequestError(detail, changed[0], "thread_fingerprint_mismatch")
        adapter.inherited_parameters = stored

    async def plan_input(expected_revision: int | None) -> InputPlan:
        stored_parent_id = parent_id and await _find_parent_id(thread, parent_id)
        return InputPlan(request.messages, stored_parent_id, "branch", expected_revision)

    return thread, InputSource(plan_input, "branch", metadata)


async def handle_message(handler: TurnHandler, headers: Mapping[str, str], body: Any) -> Response:
    """Parse a Messages request, and return its response. One that names no thread stores nothing."""
    request = ChatRequest.from_http(headers, body)
    reject_parameters(body, "previous_response_id", "conversation")
    request.messages = parse_messages(body)
    request.max_output_tokens = parse_count(body, "max_tokens")
    request.upstream_headers = select_upstream_headers(headers)
    adapter = AnthropicAdapter(request, uuid.uuid4().hex)
    thread = source = None
    if body.get("thread") is not None:
        if request.mode != "history":
            raise InvalidArgument(f"X-Thread-Mode: {request.mode} cannot be combined with `thread`.")
        reject_parameters(body, "diagnostics.previous_message_id", code=_UNSUPPORTED_CODE)
        thread, source = await _resolve_thread(handler.store, adapter)
        adapter.reply_id = generate_reply_id("msg", thread)
    elif has_thread_id(headers, handler.thread_header) or request.mode in ("append", "replace"):
        thread = handler.store.thread(parse_thread_id(headers, handler.thread_header))
    parameters = body | adapter.inherited_parameters
    request.system = parameters.get("system")
    request.prompt_schemas = [parameters[key] for key in ("tools", "output_config") if parameters.get(key)]
    if thread is None or request.mode == "ephemeral":
        return handler.answer_without_storing(adapter, thread.id if thread else None, request.messages)
    # These refer to the exact prompt of an earlier request, or return something other than a reply.
    reject_parameters(body, "resumption.token", "fallback_credit_token", "compaction", code=_UNSUPPORTED_CODE)
    _, response = await handler.start_turn(adapter, thread, source or select_input_source(thread, request))
    return response


async def handle_token_count(handler: TurnHandler, headers: Mapping[str, str], body: Any) -> Response:
    """Forward a request that counts the tokens of its own messages."""
    reject_parameters(ChatRequest.from_http(headers, body).body, "thread", code=_UNSUPPORTED_CODE)
    response = await handler.upstream.post_json(
        "messages/count_tokens", body, select_upstream_headers(headers)
    )
    return build_proxy_response(200, response.headers, response.content)
