"""Extract the summary from a summarizer's response: a string, an SDK object or a dict."""

import re
from typing import Any

from threadstore.streams.endings import classify_finish_reason, find_error
from threadstore.streams.values import get_field, get_list, get_string

_FINISH_REASON_PATHS: tuple[tuple[str | int, ...], ...] = (
    ("choices", 0, "finish_reason"),
    ("stop_reason",),
    ("incomplete_details", "reason"),
    ("status",),
    ("candidates", 0, "finish_reason"),
    ("candidates", 0, "finishReason"),
    ("stopReason",),
    ("done_reason",),
    ("finish_reason",),
    ("finishReason",),
    # LangChain passes on each provider's own field.
    *(("response_metadata", name) for name in ("finish_reason", "stop_reason", "stopReason", "done_reason")),
)
_CONTENT_PATHS: tuple[tuple[str | int, ...], ...] = (
    ("choices", 0, "message", "content"),
    ("output_text",),
    ("candidates", 0, "content", "parts"),
    ("output", "message", "content"),
    ("message", "content"),
    ("content",),
)
_REASONING_TAG = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
_REASONING_START = re.compile(
    rf"\s*+(?:<{_REASONING_TAG}>|\[THINK\]|◁think▷|<\|channel\|>analysis|<\|channel>thought"
    r"|analysis(?=.*assistantfinal))",
    re.IGNORECASE | re.DOTALL,
)
_REASONING_END = re.compile(
    rf"</{_REASONING_TAG}>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal",
    re.IGNORECASE,
)
# The tag ends reasoning only if it ends its line, and precedes the summary's first heading.
_UNOPENED_REASONING_END = re.compile(r"""<think>|^[#* ]*Goal\b|(?<![ `'"(])(</think>)$""", re.MULTILINE)


class BadSummary(Exception):
    """The summarizer's response is empty or incomplete. The class name appears in `Compaction.error`."""


def extract_summary_text(response: Any) -> str:
    """Return the summary without any reasoning, or raise `BadSummary` if it is empty or incomplete."""
    text = response
    if not isinstance(response, str):
        _validate_ending(response)
        text = _extract_text(response)
    if not (summary := _remove_reasoning(text).strip()):
        raise BadSummary(f"The summarizer returned a {type(response).__name__} with no text.")
    return summary


def _validate_ending(response: Any) -> None:
    if find_error(response) is not None:
        raise BadSummary("The summary was cut off: the response reports an error.")
    if get_field(response, "done") is False:
        raise BadSummary("The summary was cut off: the response has done=false.")
    for path in _FINISH_REASON_PATHS:
        finish_reason = get_string(response, *path)
        if finish_reason and classify_finish_reason(finish_reason) != "complete":
            raise BadSummary(f"The summary was cut off: its finish reason is {finish_reason!r}.")


def _extract_text(response: Any) -> str:
    content = next(filter(None, (get_field(response, *path) for path in _CONTENT_PATHS)), None)
    if items := [item for item in get_list(response, "output") if get_field(item, "type") == "message"]:
        # The SDK's `output_text` includes commentary, and a dict has no such field.
        answers = (item for item in items if get_field(item, "phase") != "commentary")
        content = [part for item in answers for part in get_list(item, "content")]
    if isinstance(content, str):
        return content
    return "".join(
        block if isinstance(block, str) else get_string(block, "text")
        for block in get_list(content)
        if get_field(block, "type") in (None, "text", "output_text") and not get_field(block, "thought")
    )


def _remove_reasoning(text: str) -> str:
    """Remove the reasoning that a host without a reasoning parser leaves at the start of the text."""
    offset = 0
    while start := _REASONING_START.match(text, offset):
        end = _REASONING_END.search(text, start.end())
        if end is None:
            return ""
        offset = end.end()
    # Some chat templates put the opening tag in the prompt.
    if offset == 0 and (tag := _UNOPENED_REASONING_END.search(text)) and tag[1]:
        offset = tag.end()
    return text[offset:]
