"""The requests that call the model: creating a response, and compacting an input."""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Response

from threadstore import Conflict, InMemory, Store, Thread
from threadstore.messages.serialization import Json
from threadstore.server.chat.admission import InputSource
from threadstore.server.chat.handler import TurnHandler
from threadstore.server.chat.object_ids import create_thread_handle, generate_reply_id
from threadstore.server.chat.request import (
    ChatRequest,
    has_thread_id,
    parse_boolean,
    parse_count,
    parse_thread_id,
    reject_parameters,
)
from threadstore.server.chat.responses.adapter import ResponsesAdapter
from threadstore.server.chat.responses.compaction_items import build_compacted_output
from threadstore.server.chat.responses.inputs import (
    InputItem,
    InputPlanner,
    find_continued_thread,
    find_previous_leaf,
    parse_input,
    resolve_items,
)
from threadstore.server.chat.responses.objects import (
    RECORD_NAMESPACE,
    THREAD_PREFIX,
    build_record,
    render_response,
    render_stored_response,
    require_response,
)
from threadstore.server.conversations.items import generate_object_id, validate_type
from threadstore.server.conversations.routes import (
    get_conversation_thread,
    is_conversation_id,
    parse_metadata,
    require_conversation,
)
from threadstore.server.encoding import build_json_response
from threadstore.server.errors import OpenAIRequestError
from threadstore.streams.usage import parse_usage

_UNSUPPORTED_PARAMETERS = (
    "prompt",
    "thread",
    "background_options",
    "storage_routing",
    "prompt_cache_options.comparison_response_id",
)


def _parse_request(headers: Mapping[str, str], body: Any) -> ChatRequest:
    request = ChatRequest.from_http(headers, body)
    reject_parameters(body, *_UNSUPPORTED_PARAMETERS)
    request.messages = parse_input(body.get("input"))
    request.max_output_tokens = parse_count(body, "max_output_tokens")
    request.prompt_schemas = [body[key] for key in ("tools", "text") if body.get(key)]
    request.system = body.get("instructions")
    parse_metadata(body.get("metadata"))
    return request


async def _resolve_context(store: Store, request: ChatRequest) -> tuple[Thread | None, str | None]:
    """Return the thread and the leaf that `previous_response_id` or `conversation` names, if any."""
    previous_id, conversation = request.body.get("previous_response_id"), request.body.get("conversation")
    if previous_id is not None and conversation is not None:
        detail = "previous_response_id and conversation exclude each other."
        raise OpenAIRequestError(detail, "conversation", "mutually_exclusive_parameters")
    if previous_id is not None:
        validate_type(previous_id, "previous_response_id", str)
        return await find_previous_leaf(store, previous_id)
    if conversation is not None:
        conversation_id: Any = conversation.get("id") if isinstance(conversation, dict) else conversation
        validate_type(conversation_id, "conversation", str)
        await require_conversation(thread := get_conversation_thread(store, conversation_id))
        return thread, None
    if not request.messages:
        raise OpenAIRequestError("input is required.", "input", "missing_required_parameter")
    return None, None


async def _build_unstored_history(
    handler: TurnHandler,
    adapter: ResponsesAdapter,
    thread: Thread | None,
    leaf_id: str | None,
    items: list[InputItem],
) -> list[Json]:
    """Return the view of the stored context, followed by `items`."""
    history: list[Json] = []
    if thread is not None:
        view = await handler.create_generation(adapter).build_view(thread, leaf_id)
        history, indexes = view.messages, view.indexes
        # The view answers a pending call with a placeholder, but the real result is among the items.
        while history and indexes[len(history) - 1] is None and "role" not in history[-1]:
            history.pop()
    return history + [item.data for item in items]


async def handle_response(handler: TurnHandler, headers: Mapping[str, str], body: Any) -> Response:
    """Parse a request that creates a response, and return its HTTP response."""
    store, request = handler.store, _parse_request(headers, body)
    is_stored = parse_boolean(body, "store", default=True) and request.mode != "ephemeral"
    if (is_background := parse_boolean(body, "background")) and not is_stored:
        raise OpenAIRequestError("background=true requires store=true.", "background")
    thread, leaf_id = await _resolve_context(store, request)
    is_conversation = body.get("conversation") is not None
    record = build_record(
        body,
        created_at=int(time.time()),
        previous_response_id=body.get("previous_response_id"),
        conversation={"id": thread.id} if thread and is_conversation else None,
        store=is_stored,
        background=is_background,
    )
    has_context = thread is not None
    if thread is None and is_stored and has_thread_id(headers, handler.thread_header):
        thread = store.thread(parse_thread_id(headers, handler.thread_header))
    items = await resolve_items(store, thread, request.messages)
    if not is_stored:
        adapter = ResponsesAdapter(request, generate_object_id("resp"), record)
        history = await _build_unstored_history(handler, adapter, thread, leaf_id, items)
        return handler.answer_without_storing(adapter, thread.id if thread else None, history)

    is_history = not has_context and (thread is not None or find_continued_thread(items) is not None)
    is_append = thread is not None and not has_context and request.mode == "append"
    if thread is not None and has_context and not is_conversation and is_conversation_id(thread.id):
        thread = await _fork_conversation(
            thread, leaf_id, create_thread_handle(store, THREAD_PREFIX, request)
        )
    thread = thread or find_continued_thread(items) or create_thread_handle(store, THREAD_PREFIX, request)
    response_id = generate_reply_id("resp", thread)
    planner = InputPlanner(thread, request, items, response_id)
    metadata = {(RECORD_NAMESPACE, response_id): record}
    if is_conversation or is_append:
        source = InputSource(
            planner.plan_append if is_append else planner.plan_conversation, "append", metadata
        )
    else:
        plan_input = planner.plan_history if is_history else partial(planner.plan_branch, leaf_id)
        source = InputSource(plan_input, "branch", metadata)

    is_streamed_to_client = request.stream
    if (
        is_background
    ):  # The run streams, so that any client can resume it, and a cancellation keeps its output.
        request.stream = request.is_resumable = True
    run, response = await handler.start_turn(ResponsesAdapter(request, response_id, record), thread, source)
    if is_streamed_to_client or not is_background:
        return response
    if run.is_new:
        return build_json_response(render_response(run.id, record, {"status": "queued"}, []))
    return build_json_response(await render_stored_response(*await require_response(store, run.id)))


async def _fork_conversation(conversation: Thread, leaf_id: str | None, fork: Thread) -> Thread:
    """A response that continues another by its id must not change the conversation of that one."""
    with suppress(Conflict):  # An earlier attempt with this Idempotency-Key has created the fork.
        await conversation.fork(fork.id, leaf_id)
    return fork


async def handle_compaction(handler: TurnHandler, headers: Mapping[str, str], body: Any) -> Response:
    """Compact the request's input with the server's strategy, and store nothing but the usage."""
    request = _parse_request(headers, body)
    if not request.model:  # Only some strategies call the upstream, which would otherwise report this.
        raise OpenAIRequestError("model is required.", "model", "missing_required_parameter")
    thread, leaf_id = await _resolve_context(handler.store, request)
    items = await resolve_items(handler.store, thread, request.messages)
    adapter = ResponsesAdapter(request, generate_object_id("resp"), {})
    history = await _build_unstored_history(handler, adapter, thread, leaf_id, items)
    generation = handler.create_generation(adapter)
    try:
        view = await generation.build_view(InMemory(history), must_compact=True)
    finally:
        await generation.record_unstored_usage(handler.store, thread.id if thread else None)
    usages = [usage for response in generation.summary_responses if (usage := parse_usage(response)[0])]
    input_tokens = sum(usage.input_tokens for usage in usages)
    output_tokens = sum(usage.output_tokens for usage in usages)
    return build_json_response(
        {
            "id": adapter.reply_id,
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": build_compacted_output(view),
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": sum(usage.cached_input_tokens for usage in usages)},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": input_tokens + output_tokens,
            },
        }
    )
