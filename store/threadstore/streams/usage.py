"""Token usage in every protocol, and the distinction between billed input and the size of the prompt.

A host that runs tools samples the model several times in one request, and reports the sum of the inputs.
"""

from dataclasses import dataclass
from typing import Any

from threadstore.streams.values import (
    get_field,
    get_first_field,
    get_list,
    get_string,
    to_shallow_dict,
    unwrap_chunk,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The token counts of one reply, with the same meaning for every provider."""

    input_tokens: int
    """The input of all passes, including cached tokens."""
    cached_input_tokens: int = 0
    """The part of `input_tokens` that was read from the prompt cache."""
    output_tokens: int
    """The output, including reasoning."""
    prompt_tokens: int | None = None
    """The size of the request alone. None if the provider reported only a sum over several passes."""


type _Paths = tuple[tuple[str, ...], ...]

_USAGE_PATHS_BY_TYPE: dict[str, _Paths] = {
    "message_start": (("message", "usage"),),
    "finish": (("totalUsage",), ("messageMetadata", "totalUsage"), ("messageMetadata", "usage")),
    "message-metadata": (("messageMetadata", "totalUsage"), ("messageMetadata", "usage")),
}
_USAGE_PATHS: _Paths = (
    ("usage",),
    ("response", "usage"),
    ("usage_metadata",),
    ("usageMetadata",),
    ("metadata", "usage"),
    ("x_groq", "usage"),
)
_PROMPT_FIELDS = (
    ("prompt_tokens",),
    # Anthropic and Bedrock exclude cached tokens from the first field.
    ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),
    ("prompt_token_count",),
    ("promptTokenCount",),
    ("prompt_eval_count",),
)
_TOOL_INPUT_FIELDS = (("tool_use_prompt_token_count",), ("toolUsePromptTokenCount",))
_OUTPUT_FIELDS = (
    ("completion_tokens",),
    ("output_tokens",),
    ("outputTokens",),
    ("candidates_token_count", "thoughts_token_count"),
    ("candidatesTokenCount", "thoughtsTokenCount"),
    ("eval_count",),
)
_CACHED_PATHS: _Paths = (
    ("prompt_tokens_details", "cached_tokens"),
    ("prompt_cache_hit_tokens",),
    ("input_tokens_details", "cached_tokens"),
    ("cache_read_input_tokens",),
    ("cacheReadInputTokens",),
    ("inputTokenDetails", "cacheReadTokens"),
    ("cached_content_token_count",),
    ("cachedContentTokenCount",),
    ("cached_input_tokens",),
    ("cache_read_tokens",),
    ("input_token_details", "cache_read"),
)
_MODEL_PATHS: _Paths = (
    ("model",),
    ("message", "model"),
    ("response", "model"),
    ("model_version",),
    ("modelVersion",),
    ("model_name",),
    ("response_metadata", "model_name"),
)
_SERVER_TOOL_COUNT_PATHS: _Paths = (
    ("server_tool_use", "web_search_requests"),
    ("server_tool_use", "web_fetch_requests"),
    ("server_tool_use_details", "web_search_requests"),
    ("server_tool_use_details", "tool_calls_executed"),
    ("num_server_side_tools_used",),
    ("num_sources_used",),
)
_CLIENT_CALL_TYPES = frozenset(
    {
        "function_call",
        "custom_tool_call",
        "computer_call",
        "local_shell_call",
        "shell_call",
        "apply_patch_call",
    }
)
_SERVER_BLOCK_TYPES = frozenset(
    {"server_tool_use", "mcp_tool_use", "mcp_list_tools", "program", "compaction"}
)


def _sum_fields(usage: Any, alternatives: _Paths) -> int:
    """Return the sum of the first group of fields in `alternatives` that `usage` has."""
    for names in alternatives:
        if counts := [count for name in names if type(count := get_field(usage, name)) is int]:
            return sum(counts)
    return 0


def _find_count(usage: Any, paths: _Paths) -> int:
    return next((count for path in paths if type(count := get_field(usage, *path)) is int and count), 0)


def is_client_call(item: Any) -> bool:
    """Return True if `item` is a Responses call that the application has to execute."""
    return get_string(item, "type") in _CLIENT_CALL_TYPES or get_field(item, "execution") == "client"


def _is_server_tool_block(block: Any) -> bool:
    """Return True if a content block or an output item shows that the host added to the prompt."""
    block_type = get_string(block, "type") or get_string(block, "toolUse", "type")
    return (
        block_type in _SERVER_BLOCK_TYPES
        or block_type.endswith(("_tool_result", "_call_output"))
        or (block_type.endswith("_call") and not is_client_call(block))
    )


def _has_server_tool(chunk: Any, chunk_type: str) -> bool:
    if choice := get_field(chunk, "choices", 0):
        message = to_shallow_dict(get_first_field(choice, "delta", "message"))
        # OpenRouter's search plugin adds its results to the prompt, and reports only the citations.
        return bool(get_field(message, "executed_tools") or get_field(message, "annotations"))
    if chunk_type == "content_block_start":
        return _is_server_tool_block(get_field(chunk, "content_block"))
    if chunk_type.startswith("response."):
        blocks = [get_field(chunk, "item"), *get_list(chunk, "response", "output")]
    elif chunk_type in ("", "message"):
        # The Gemini SDK calls Python functions itself, and reports the usage of its last request.
        if get_first_field(chunk, "automatic_function_calling_history", "automaticFunctionCallingHistory"):
            return True
        blocks = [
            get_field(chunk, "contentBlockStart", "start"),
            *get_list(chunk, "content"),
            *get_list(chunk, "output"),
            *get_list(chunk, "output", "message", "content"),
        ]
    else:
        return get_field(chunk, "providerExecuted") is True
    return any(map(_is_server_tool_block, blocks))


def _find_usage(chunk: Any, chunk_type: str) -> Any:
    for path in _USAGE_PATHS_BY_TYPE.get(chunk_type, _USAGE_PATHS):
        if usage := get_field(chunk, *path):
            return usage
    # Ollama's counts are fields of its last chunk.
    return chunk if get_field(chunk, "done") is True else None


class UsageMeter:
    """Collects the usage that the chunks of one stream report. A complete response is one chunk."""

    def __init__(self) -> None:
        self.has_usage = False
        self.model: str | None = None
        """The model that a chunk with usage named."""
        self._input_tokens = self._cached_input_tokens = self._output_tokens = 0
        self._tool_input_tokens = 0
        self._unlisted_input_tokens = self._unlisted_cached_tokens = self._unlisted_output_tokens = 0
        self._first_pass_tokens = 0
        self._step_count = 0
        self._has_several_passes = False

    @property
    def prompt_tokens(self) -> int:
        """The size of the request, or 0 if the provider did not report it."""
        return self._first_pass_tokens if self._has_several_passes else self._input_tokens

    def add_chunk(self, chunk: Any) -> None:
        """Record the usage in `chunk`, and any evidence of a further pass. Other values are ignored."""
        chunk = unwrap_chunk(to_shallow_dict(chunk))
        chunk_type = get_string(chunk, "type")
        if chunk_type == "start-step":
            self._step_count += 1
        if self._step_count > 1 or _has_server_tool(chunk, chunk_type):
            self._has_several_passes = True
        if (usage := _find_usage(chunk, chunk_type)) is None:
            return
        self.add_usage(usage)
        self.model = next(filter(None, (get_string(chunk, *path) for path in _MODEL_PATHS)), self.model)
        if chunk_type == "message_start":
            self._first_pass_tokens = self._input_tokens
        elif chunk_type == "message_delta" and self._first_pass_tokens:
            self._has_several_passes |= get_field(usage, "server_tool_use") is not None
        elif len(steps := get_list(chunk, "steps")) > 1:
            self._has_several_passes = True
            self._first_pass_tokens = _sum_fields(get_field(steps[0], "usage"), _PROMPT_FIELDS)

    def add_usage(self, usage: Any) -> None:
        """Record a usage object. Counts are cumulative, and a later chunk may omit those that are final."""
        input_tokens, output_tokens = _sum_fields(usage, _PROMPT_FIELDS), _sum_fields(usage, _OUTPUT_FIELDS)
        self.has_usage |= bool(input_tokens or output_tokens)
        self._output_tokens = output_tokens or self._output_tokens
        self._tool_input_tokens = _sum_fields(usage, _TOOL_INPUT_FIELDS) or self._tool_input_tokens
        if get_field(usage, "input_tokens") and get_field(usage, "cache_read_input_tokens") is None:
            # Anthropic's `message_delta` may repeat `input_tokens` without the cache fields.
            input_tokens = max(input_tokens, self._input_tokens)
        elif input_tokens:
            self._cached_input_tokens = 0
        self._input_tokens = input_tokens or self._input_tokens
        self._cached_input_tokens = _find_count(usage, _CACHED_PATHS) or self._cached_input_tokens
        if _find_count(usage, _SERVER_TOOL_COUNT_PATHS) or _find_count(usage, (("requests",),)) > 1:
            self._has_several_passes = True
        if len(iterations := get_list(usage, "iterations")) > 1:
            self._add_iterations(iterations)

    def _add_iterations(self, iterations: list[Any]) -> None:
        self._has_several_passes = True
        if get_field(iterations[0], "type") == "message":
            self._first_pass_tokens = _sum_fields(iterations[0], _PROMPT_FIELDS)
        # Anthropic bills these passes, but leaves them out of the top-level counts.
        unlisted = [
            item for item in iterations if get_field(item, "type") in ("compaction", "advisor_message")
        ]
        self._unlisted_input_tokens = sum(_sum_fields(item, _PROMPT_FIELDS) for item in unlisted)
        self._unlisted_cached_tokens = sum(_find_count(item, _CACHED_PATHS) for item in unlisted)
        self._unlisted_output_tokens = sum(_sum_fields(item, _OUTPUT_FIELDS) for item in unlisted)

    def build_usage(self) -> Usage | None:
        """Return the usage so far, or None if no chunk reported any."""
        if not self.has_usage:
            return None
        return Usage(
            input_tokens=self._input_tokens + self._tool_input_tokens + self._unlisted_input_tokens,
            cached_input_tokens=self._cached_input_tokens + self._unlisted_cached_tokens,
            output_tokens=self._output_tokens + self._unlisted_output_tokens,
            prompt_tokens=self.prompt_tokens or None,
        )


def _measure_response(response: Any) -> UsageMeter:
    meter = UsageMeter()
    meter.add_chunk(response)
    if not meter.has_usage:
        meter.add_usage(response)
    return meter


def parse_usage(response: Any) -> tuple[Usage | None, str | None]:
    """Return the usage that a response or a usage object reports, and the model that it names."""
    if isinstance(response, Usage):
        return response, None
    meter = _measure_response(response)
    usage = get_field(response, "usage") or response
    # A meter ignores zeros, because some hosts send them in every chunk.
    meter.has_usage |= any(type(get_field(usage, names[0])) is int for names in _PROMPT_FIELDS)
    return meter.build_usage(), meter.model


def extract_prompt_tokens(response: Any) -> int:
    """Return the prompt size that a response, a chunk, a usage object or a count reports, or else 0."""
    if isinstance(response, int):
        return response
    if isinstance(response, Usage):
        return response.prompt_tokens or 0
    meter = _measure_response(response)
    # Code execution and MCP leave the request counts at 0, and here no content shows whether they ran.
    usage = get_field(response, "usage") or response
    if get_field(usage, "server_tool_use") is not None and get_field(response, "content") is None:
        return meter.prompt_tokens if get_field(usage, "iterations") else 0
    return meter.prompt_tokens
