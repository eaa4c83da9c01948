"""Classify how a reply ended, whatever a host's spelling of the finish reason or of an error chunk."""

import re
from typing import Any, Literal

from threadstore.messages.serialization import Json
from threadstore.streams.values import copy_as_json, get_field, get_string

type Ending = Literal["complete", "tool_calls", "paused", "truncated", "filtered", "failed", "interrupted"]

# Hosts invent spellings of a normal ending (eos, eos_token, COMPLETE, normal), so the others are listed.
# The first match wins: TOO_MANY_TOOL_CALLS is a failure.
_ENDING_PATTERNS: tuple[tuple[Ending, re.Pattern[str]], ...] = (
    (
        "filtered",
        re.compile(
            "filter|safety|refus|guardrail|block|prohibit|recitation|sensitive|moderat|toxic|censor|policy"
            "|spii|armor|escalation|^language$|^pup_"
        ),
    ),
    (
        "failed",
        re.compile(
            "error|fail|malformed|unexpected|missing|invalid|too_many|insufficient|other$|no_image|load$"
        ),
    ),
    ("truncated", re.compile("length|max_?|limit|exceed|truncat|incomplete|context|repetition")),
    ("interrupted", re.compile("abort|cancel|interrupt|time_?out|in_progress|queued")),
    ("paused", re.compile("pause|continuation|compaction")),
    ("tool_calls", re.compile("tool|function_call|requires_action")),
)
_BEDROCK_ERROR_KEYS = frozenset(
    {
        "internalServerException",
        "modelStreamErrorException",
        "serviceUnavailableException",
        "throttlingException",
        "validationException",
    }
)


def classify_finish_reason(finish_reason: str) -> Ending:
    """Return the ending that a host's `finish_reason` stands for."""
    normalized = finish_reason.lower().replace("-", "_")
    return next((ending for ending, pattern in _ENDING_PATTERNS if pattern.search(normalized)), "complete")


def find_error(chunk: Any) -> Json | None:
    """Return the error that a chunk or a response of any protocol reports, or None if it reports none."""
    chunk_type = get_string(chunk, "type")
    error = (
        get_field(chunk, "error")
        or get_field(chunk, "choices", 0, "error")
        or get_field(chunk, "response", "error")
    )
    if not error and (chunk_type == "error" or chunk_type.endswith("_error")):
        error = get_field(chunk, "errorText") or chunk
    if not error and isinstance(chunk, dict):
        for key in _BEDROCK_ERROR_KEYS.intersection(chunk):
            error = {"code": key, "message": get_string(chunk, key, "message")}
    if not error:
        return None
    error = copy_as_json(error)
    return error if isinstance(error, dict) else {"message": str(error)}
