"""Convert the chunks that an SDK yields to the JSON that the provider sent, for a run's subscribers."""

from typing import Any

from threadstore.messages.serialization import Json
from threadstore.streams.values import get_string, unwrap_chunk

# The `stream` helpers of the Anthropic and OpenAI SDKs derive these from the chunks that they also yield.
_DERIVED_TYPES = frozenset({"text", "citation", "thinking", "signature", "input_json", "compaction"})
_DERIVED_TYPE_PREFIXES = ("content.", "refusal.", "tool_calls.", "logprobs.")
# A snapshot repeats the reply so far. Gemini's SDK adds the response's headers, and the whole prompt.
_SDK_FIELDS = {"snapshot", "sdk_http_response", "automatic_function_calling_history", "parsed"}
_SDK_FIELDS_BY_TYPE = {"content_block_stop": {"content_block"}, "message_stop": {"message"}}


def convert_chunk_to_event(chunk: Any) -> Json | None:
    """Return `chunk` without what its SDK added, or None if the SDK derived it from another chunk."""
    if isinstance(chunk, dict):
        return chunk
    chunk_type = get_string(chunk, "type")
    if chunk_type in _DERIVED_TYPES or chunk_type.startswith(_DERIVED_TYPE_PREFIXES):
        return None
    event: Json = unwrap_chunk(chunk).model_dump(
        mode="json",
        by_alias=True,
        exclude_unset=True,
        exclude=_SDK_FIELDS_BY_TYPE.get(chunk_type, _SDK_FIELDS),
        warnings=False,
    )
    return event
