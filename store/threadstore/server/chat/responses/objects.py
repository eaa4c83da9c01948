"""The response object. It is stored in three parts, so that an erase reaches every copy of an item.

Its parameters are a metadata entry of the thread, its result is in the run's fields, and its items are
messages.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from threadstore import InvalidArgument, Message, NotFound, Run, Store
from threadstore.messages.serialization import Json
from threadstore.server.chat.admission import is_run_active
from threadstore.server.chat.object_ids import find_thread, format_item_id
from threadstore.server.conversations.items import render_item
from threadstore.server.encoding import encode_json_bytes
from threadstore.server.errors import OpenAIRequestError

RECORD_NAMESPACE = "openai.responses"
THREAD_PREFIX = "resp"
"""Starts the id of a thread that consists of responses, and that no client has named."""

_MAX_RESULT_VALUE_BYTES = 2**11
_DEFAULTS: Json = {
    **dict.fromkeys(("completed_at", "error", "incomplete_details", "instructions", "usage", "reasoning")),
    **dict.fromkeys(("max_output_tokens", "max_tool_calls", "prompt_cache_key", "safety_identifier", "user")),
    "model": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_logprobs": 0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
    "service_tier": "default",
}
_FUNCTION_DEFAULTS = dict.fromkeys(("description", "parameters", "strict"))
"""Optional in a request's function tool, and required in a response's."""
_STATE_KEYS = ("created_at", "previous_response_id", "conversation", "store", "background")
_STATUS_BY_RUN_STATUS = {"running": "in_progress", "abandoned": "failed"}


class StoredResponse(NamedTuple):
    run: Run
    record: Json


def build_record(body: Json, **state: Any) -> Json:
    """Return the parameters of a request that its response repeats, with the values of `_STATE_KEYS`."""
    record = {key: body[key] for key in _DEFAULTS if body.get(key) is not None}
    if isinstance(tools := record.get("tools"), list):
        record["tools"] = [
            _FUNCTION_DEFAULTS | tool if isinstance(tool, dict) and tool.get("type") == "function" else tool
            for tool in tools
        ]
    return record | state


def extract_result(upstream_response: Json, record: Json) -> Json:
    """Return what the upstream's response adds to `record`. Any other field may quote an item."""
    return {
        key: value
        for key, value in upstream_response.items()
        if (key == "status" or (key in _DEFAULTS and key not in ("error", "instructions")))
        and value != record.get(key, _DEFAULTS.get(key))
        and len(encode_json_bytes(value)) <= _MAX_RESULT_VALUE_BYTES
    }


def render_response(response_id: str, record: Json, result: Json, output: list[Json]) -> Json:
    """Return the response object. `result` has its status, and overrides the request's parameters."""
    state = {key: record.get(key) for key in _STATE_KEYS}
    state["metadata"] = record.get("metadata", {})
    return {
        **_DEFAULTS,
        **record,
        **result,
        **state,
        "id": response_id,
        "object": "response",
        "output": output,
    }


async def require_response(store: Store, response_id: Any, param: str | None = None) -> StoredResponse:
    """Return a response of the store's owner. Raise status 404, naming `param`, if there is none."""
    if (thread := find_thread(store, response_id)) is not None:
        with suppress(NotFound, InvalidArgument):
            if isinstance(record := await thread.metadata.get(RECORD_NAMESPACE, response_id), dict):
                return StoredResponse(await thread.get_run(response_id), record)
    raise build_missing_response_error(response_id, param)


def build_missing_response_error(response_id: Any, param: str | None) -> OpenAIRequestError:
    code = "previous_response_not_found" if param else None
    return OpenAIRequestError(f"No response has the id {response_id!r:.120}.", param, code, 404)


def get_last_input_id(run: Run) -> str | None:
    return [run.parent_id, *run.input_ids][-1]


async def load_output(run: Run) -> list[Message]:
    """Return the output items of an ended run, without any that have been erased or removed."""
    thread, labels = run.thread, run.fields.get("output_labels")
    if is_run_active(run) or run.leaf_id == get_last_input_id(run):
        return []
    if labels is None:  # The run was stopped, and only its last item has the labels.
        with suppress(NotFound):
            labels = (await thread.get(str(run.leaf_id), include_branches=True)).fields.get("output_labels")
    messages = []
    for label in str(labels or "").split():
        with suppress(NotFound, InvalidArgument):
            messages.append(await thread.get(format_item_id(label, run.id), include_branches=True))
    return messages


async def render_stored_response(run: Run, record: Json) -> Json:
    result = dict(run.fields.get("result", {}))
    if run.status != "completed" or "status" not in result:
        result["status"] = _STATUS_BY_RUN_STATUS.get(run.status, run.status)
    if result["status"] == "failed":
        message = run.error_message or f"The run ended with {run.error_type or 'the loss of its process'}."
        result["error"] = {"code": "server_error", "message": message}
    return render_response(run.id, record, result, list(map(render_item, await load_output(run))))
