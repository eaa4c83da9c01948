"""OpenAI Chat Completions."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, override

from fastapi import Response

from threadstore import Message, NotFound, Run, Thread
from threadstore.messages.serialization import Json
from threadstore.namespaces import COMPLETED_REQUESTS
from threadstore.server.chat.adapter import (
    ProtocolAdapter,
    build_destroyed_attempt_error,
    load_reply,
    replace_non_finite_numbers,
)
from threadstore.server.chat.admission import compute_key_hash
from threadstore.server.chat.delivery import OutputBuffer, TurnResponse, build_id_headers, write_replay
from threadstore.server.chat.handler import TurnHandler, select_input_source
from threadstore.server.chat.request import (
    ChatRequest,
    has_thread_id,
    parse_count,
    parse_messages,
    parse_thread_id,
    reject_parameters,
)
from threadstore.server.encoding import encode_event
from threadstore.server.errors import encode_chat_error_event
from threadstore.streams.openai_chat import OpenAIChatAccumulator


def _to_delta(message: Json) -> Json:
    """Return `message` as the delta of a chunk, in which each tool call needs an `index`."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    indexed_calls = [
        call | {"index": index} if isinstance(call, dict) else call for index, call in enumerate(calls)
    ]
    return message | {"tool_calls": indexed_calls}


class CompletionsAdapter(ProtocolAdapter):
    """The first choice is the reply, and the others are stored in its `fields`."""

    path = "chat/completions"
    end_of_stream = b"data: [DONE]\n\n"
    accumulator: OpenAIChatAccumulator

    def __init__(self, request: ChatRequest, reply_id: str) -> None:
        super().__init__(request, reply_id)
        self.accumulator = OpenAIChatAccumulator()
        self._expected_choice_count = parse_count(request.body, "n") or 1
        self._reported_usage: Any = None

    @property
    @override
    def is_finished(self) -> bool:
        completion = self.accumulator
        return completion.is_finished and completion.finished_choice_count >= max(
            self._expected_choice_count, completion.choice_count
        )

    @override
    def is_complete(self, *, has_last_event: bool) -> bool:
        return self.accumulator.choice_count > 0 and (has_last_event or self.accumulator.is_finished)

    @override
    def add_chunk(self, chunk: Json) -> None:
        self._reported_usage = chunk.get("usage") or self._reported_usage
        super().add_chunk(chunk)

    @override
    def build_messages(self, *, is_partial: bool) -> list[Message]:
        if is_partial and not self.accumulator.build_messages():
            return []
        first_choice, *other_choices = self.accumulator.build_choices()
        fields = {
            "model": self.request.model,
            "finish_reason": self.accumulator.finish_reason,
            "usage": self._reported_usage,
            "other_choices": other_choices,
        }
        fields = replace_non_finite_numbers({name: value for name, value in fields.items() if value})
        return [Message(first_choice, self.reply_id, fields=fields)]

    @override
    async def replay_reply(self, run: Run) -> list[Json]:
        return [self.build_completion(await load_reply(run))]

    def build_completion(self, reply: Message) -> Json:
        """Return a stored reply as a completion, or as one chunk if the request streams."""
        fields, is_stream = reply.fields, self.request.stream
        # The thread's owner can edit `fields`, so `other_choices` can have any type.
        stored_choices = fields.get("other_choices")
        other_choices = stored_choices if isinstance(stored_choices, list) else []
        messages = [reply.data, *(choice for choice in other_choices if isinstance(choice, dict))]
        choices = [
            {
                "index": index,
                **({"delta": _to_delta(message)} if is_stream else {"message": message}),
                "finish_reason": (fields.get("finish_reason") if index == 0 else None)
                or ("tool_calls" if message.get("tool_calls") else "stop"),
            }
            for index, message in enumerate(messages)
        ]
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": "chat.completion.chunk" if is_stream else "chat.completion",
            "created": (reply.created_us or 0) // 10**6,
            "model": fields.get("model", self.request.model),
            "choices": choices,
            "usage": fields.get("usage"),
        }

    @staticmethod
    @override
    def encode_chunk(chunk: Json) -> bytes:
        return encode_event(chunk)

    @override
    def encode_error_event(self, error: Exception) -> bytes:
        return encode_chat_error_event(error)


async def _find_released_reply(thread: Thread, request: ChatRequest) -> Message | None:
    """Return the reply that 0.1.0, which had no runs, stored for the request's Idempotency-Key."""
    reply_id = compute_key_hash(request)
    if not await thread.metadata.get(COMPLETED_REQUESTS, reply_id):
        return None
    with suppress(NotFound):
        return await thread.get(reply_id, include_branches=True)
    raise build_destroyed_attempt_error(thread.id)


async def handle_completion(handler: TurnHandler, headers: Mapping[str, str], body: Any) -> Response:
    """Parse a Chat Completions request, and return its response."""
    request = ChatRequest.from_http(headers, body)
    request.messages = parse_messages(body)
    request.max_output_tokens = parse_count(body, "max_completion_tokens") or parse_count(body, "max_tokens")
    request.prompt_schemas = [body[key] for key in ("tools", "functions", "response_format") if body.get(key)]
    reject_parameters(body, "previous_response_id", "conversation")
    adapter = CompletionsAdapter(request, uuid.uuid4().hex)
    if request.mode == "ephemeral" and not has_thread_id(headers, handler.thread_header):
        return handler.answer_without_storing(adapter, None, request.messages)
    thread = handler.store.thread(parse_thread_id(headers, handler.thread_header))
    if request.mode == "ephemeral":
        return handler.answer_without_storing(adapter, thread.id, request.messages)
    if request.idempotency_key is not None and (reply := await _find_released_reply(thread, request)):
        output = OutputBuffer()
        output.headers = build_id_headers(str(reply.id))[:1]

        async def replay_reply() -> None:
            write_replay(adapter, output, [adapter.build_completion(reply)])

        return TurnResponse(adapter, output, replay_reply)
    _, response = await handler.start_turn(adapter, thread, select_input_source(thread, request))
    return response
