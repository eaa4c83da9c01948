"""Find and redact the quotations of a message: results of the recall tool, and a thread's title.

The recall tool puts a label before each message that it quotes, and escapes label-shaped text inside the
quotation. The labels in one of its results are therefore an exact list of the quoted messages. The functions
here are pure, and work on any format through its `Part`s.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from threadstore.formats.protocol import Part, Path
from threadstore.formats.registry import analyze_message, get_value_at_path
from threadstore.formats.text import passages, render_text
from threadstore.messages.serialization import Json, decode_json
from threadstore.storage.search.analyzer import RECALL_HEADING, split_into_chunks
from threadstore.timestamps import to_datetime
from threadstore.validation import MAX_NAME_BYTES

REDACTED_RESULT = f"{RECALL_HEADING}\n[This result quoted a message that was erased.]"
LABEL_SUFFIX = " UTC]"
"""The end of every label. A message without this text needs no parsing."""

_LABEL_PREFIX = "[id: "
_NESTED_LABEL_NOTE = " is quoted in the next message."
_LABEL_END_PATTERN = re.compile(r"(, \d{4,}-\d\d-\d\d \d\d:\d\d UTC)\]")
# A newline is a backslash and an "n" in a result that the application wrapped with `repr`.
_LABEL_START_PATTERN = re.compile(rf"(?:\n|\\n){re.escape(_LABEL_PREFIX)}")
_MAX_LABEL_START_DISTANCE = MAX_NAME_BYTES + len(_LABEL_PREFIX) + 2
_EXCERPT_END_PATTERN = re.compile(r"\n\[(?:Cut at \d|From a message of \d|In thread \"|\d+ more neighbors )")
# The start of a rendered passage. A result's tool name depends on the neighbors that were shown with it.
_SPEAKER_PATTERN = re.compile(r"^(?:Result of [^\n:]*|[A-Z][a-z]+): ", re.MULTILINE)


class Excerpt(NamedTuple):
    label: str
    text: str


class Quotation(NamedTuple):
    """A string in a tool result that has recall labels. The caller decides whether the tool is `recall`."""

    result: Part
    path: Path
    """The location of the string in its message."""
    digest: str
    """The hash of the string."""
    excerpts: dict[str, Excerpt]
    """The label and the text under it, by the label's message id."""


# Writing labels


def format_label(message_id: str, created_us: int) -> str:
    return f"{_LABEL_PREFIX}{message_id}, {to_datetime(created_us):%Y-%m-%d %H:%M}{LABEL_SUFFIX}"


def format_quotation(message_id: str, created_us: int, text: str) -> str:
    """Return `text` under the label of its message."""
    return f"{format_label(message_id, created_us)}\n{_escape_labels(text)}"


def format_nested_labels(message: Json) -> str:
    """Return a line for each message that a result in `message` quotes, to precede a quotation of `message`.

    An erase then finds the new quotation even if `message` itself is no longer stored.
    """
    excerpts = {id: excerpt for found in find_quotations(message) for id, excerpt in found.excerpts.items()}
    return "".join(f"{excerpt.label}{_NESTED_LABEL_NOTE}\n" for excerpt in reversed(excerpts.values()))


def _escape_labels(text: str) -> str:
    return _LABEL_END_PATTERN.sub(r"\1 ]", text)


# Reading labels


def find_quotations(message: Json) -> list[Quotation]:
    """Return the strings with labels in the tool results of `message`. No other part is read."""
    quotations = []
    for result in analyze_message(message).results:
        for path, text in _iterate_strings(get_value_at_path(message, result.path), result.path):
            if LABEL_SUFFIX in text and (excerpts := _parse_excerpts(text)):
                digest = xxh3_128_hexdigest(text.encode(errors="replace"))
                quotations.append(Quotation(result, path, digest, excerpts))
    return quotations


def _iterate_strings(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_strings(item, (*path, key))


def _parse_excerpts(text: str) -> dict[str, Excerpt]:
    excerpts: dict[str, Excerpt] = {}
    if text.startswith(('"', "{", "[")) and not text.startswith(RECALL_HEADING):
        # Applications and frameworks often encode a tool's output as JSON.
        with suppress(ValueError, RecursionError):
            for _, inner_text in _iterate_strings(decode_json(text), ()):
                excerpts |= _parse_excerpts(inner_text)
            return excerpts
    stop = len(text)
    for end in reversed(list(_LABEL_END_PATTERN.finditer(text))):
        window_start = max(end.start() - _MAX_LABEL_START_DISTANCE, 0)
        if starts := list(_LABEL_START_PATTERN.finditer(text, window_start, end.start())):
            id_start = starts[-1].end()
            message_id, label = text[id_start : end.start()], text[id_start - len(_LABEL_PREFIX) : end.end()]
            if message_id not in excerpts or not text.startswith(_NESTED_LABEL_NOTE, end.end()):
                excerpts[message_id] = Excerpt(label, text[end.end() : stop])
            stop = starts[-1].start()
    return excerpts


def is_excerpt_of(excerpt: Excerpt, versions: Iterable[Json]) -> bool:
    """Return True if `excerpt` has text of one of a message's `versions`."""
    quoted_text = _normalize_excerpt(_EXCERPT_END_PATTERN.split(excerpt.text, maxsplit=1)[0]).strip("…")
    return bool(quoted_text) and any(
        quoted_text in _normalize_excerpt(text)
        for data in versions
        for text in (render_text(data), *(chunk.text for chunk in split_into_chunks(data)))
    )


def _normalize_excerpt(text: str) -> str:
    return _normalize_text(_SPEAKER_PATTERN.sub("", _escape_labels(text)))


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def redact_quotations(message: Json, quotations: Sequence[Quotation]) -> Json:
    """Return a copy of `message` with `REDACTED_RESULT` for each string, which keeps any format's shape."""
    paths = {quotation.path for quotation in quotations}
    prefixes = {path[:length] for path in paths for length in range(len(path))}

    def redact_value(value: Any, path: Path) -> Any:
        if path not in prefixes:
            return REDACTED_RESULT if path in paths else value
        if isinstance(value, dict):
            return {key: redact_value(item, (*path, key)) for key, item in value.items()}
        return [redact_value(item, (*path, index)) for index, item in enumerate(value)]

    redacted: Json = redact_value(message, ())
    return redacted


# Titles


def is_title_taken_from(title: str, versions: Iterable[Json]) -> bool:
    """Return True if a message's text contains `title`, or makes up most of it.

    Case, spacing, and the quotes and ellipsis that applications add to an excerpt are ignored.
    """
    excerpt = _normalize_text(title).strip(".…\"'“” ")
    texts = (
        _normalize_text(passage.text)
        for data in versions
        for passage in passages(data)
        if passage.kind != "media"
    )
    return bool(excerpt) and any(
        excerpt in text or (2 * len(text) > len(excerpt) and text.strip(".… ") in excerpt) for text in texts
    )
