"""View entries: messages together with their structure and token count, each computed once."""

import math
import reprlib
from collections.abc import Callable, Container, Iterable
from itertools import count
from typing import Any, Literal

import msgspec

from threadstore.cache import LRUCache
from threadstore.database.protocol import Rows
from threadstore.errors import InvalidArgument
from threadstore.formats.cache_marks import find_cache_marks, may_have_cache_marks
from threadstore.formats.protocol import Format
from threadstore.formats.registry import (
    LATER_FORMATS,
    PLAIN_FORMAT,
    PLAIN_TEXT_PARTS,
    MessageStructure,
    analyze_message,
)
from threadstore.formats.tokens import estimate_tokens
from threadstore.formats.transforms import (
    remove_malformed_parts,
    remove_parts,
    replace_media,
    replace_surrogates,
)
from threadstore.messages.serialization import Json, decode_json, encode_json
from threadstore.storage.checkpoints import Checkpoint, NonNegativeInt
from threadstore.storage.reads import decode_bodies
from threadstore.storage.snapshots import get_row_body, get_row_id

type EntryKind = Literal["verbatim", "shortened", "as text", "note", "stand-in"]
"""How an entry relates to the transcript. The values are stored in checkpoints.

A `note` is a summary, a marker or a bridge. A `stand-in` is a placeholder for a missing tool result, or a
message that a custom strategy added.
"""

_MAX_CACHED_TOKEN_COUNTS = 50_000
_OPAQUE_KINDS = frozenset({"media", "thinking", "reasoning"})


class ViewEntry(msgspec.Struct, eq=False, gc=False):
    """One message of a view. Entries are shared between turns, and compared by identity."""

    parsed: Json | None
    """None until `data` is read, for a nested message, which reduces garbage collection work."""
    structure: MessageStructure
    tokens: int
    nested_json: str | None
    """The message as JSON, if it contains a dict or a list that a shallow copy would share."""
    body_length: int
    kind: EntryKind
    index: int | None = None
    """The index in the transcript of the original message. None for a note or a stand-in."""
    pinned: bool = False
    version: str = ""
    original_tokens: int = 0
    """The token count of the original message, before any of it was removed."""

    @property
    def data(self) -> Json:
        """The message, which must not be mutated. Callers of the library get `copy_message()`."""
        if self.parsed is None:
            self.parsed = self.copy_message()
        return self.parsed

    @property
    def body(self) -> str:
        return self.nested_json or encode_json(self.data)

    @property
    def is_request(self) -> bool:
        """Whether this is a non-empty user message from the transcript."""
        structure = self.structure
        return structure.role == "user" and self.kind in ("verbatim", "shortened") and not structure.empty

    def copy_message(self) -> Json:
        return self.data.copy() if self.nested_json is None else decode_json(self.nested_json)


def copy_messages(entries: list[ViewEntry]) -> list[Json]:
    # Calling `copy_message` for each entry would double the cost of a plain-text view.
    return [
        entry.parsed.copy() if entry.nested_json is None else decode_json(entry.nested_json)  # type: ignore[union-attr]
        for entry in entries
    ]


def has_cache_marks(entries: list[ViewEntry]) -> bool:
    """Return False if none of `entries` has a prompt cache mark."""
    for entry in entries:  # noqa: SIM110 (a generator is slower, and this runs in each turn)
        if entry.nested_json is not None and may_have_cache_marks(entry.nested_json):
            return True
    return False


def limit_cache_marks(entries: list[ViewEntry], messages: list[Json], max_count: int) -> None:
    """Remove all but the last `max_count` cache marks from `messages`, which are copies of `entries`."""
    for offset in reversed(range(len(entries))):
        entry = entries[offset]
        if entry.nested_json is not None and may_have_cache_marks(entry.nested_json):
            marks = find_cache_marks(messages[offset], entry.structure)
            if len(marks) > max_count:
                messages[offset] = remove_parts(messages[offset], marks[: len(marks) - max_count]) or {}
            max_count = max(max_count - len(marks), 0)


def sum_tokens(entries: list[ViewEntry]) -> int:
    return sum([entry.tokens for entry in entries])


def sum_original_tokens(entries: list[ViewEntry]) -> int:
    return sum([entry.original_tokens for entry in entries])


def find_last_request(entries: list[ViewEntry]) -> ViewEntry | None:
    return next((entry for entry in reversed(entries) if entry.is_request), None)


def find_insertion_offset(entries: list[ViewEntry], index: int) -> int:
    """Return the offset in `entries` at which the message with the transcript index `index` belongs."""
    for offset, entry in enumerate(entries):
        if entry.index is not None and entry.index > index:
            return offset
    return len(entries)


def has_part_kind(entries: list[ViewEntry], kind: str) -> bool:
    return any(kind in entry.structure.kinds for entry in entries)


def detect_message_format(entries: list[ViewEntry], default: Format) -> Format:
    """Return the format of the last entry that matches only one format, or else `default`."""
    for entry in reversed(entries):
        if entry.structure.format is not PLAIN_FORMAT:
            return entry.structure.format
    return default


def has_valid_start(entries: Iterable[ViewEntry]) -> bool:
    """Return True if the first non-system entry may start a compacted view."""
    first = next((entry for entry in entries if entry.structure.role != "system"), None)
    return first is not None and (
        first.structure.role == "user" or first.kind == "note" or "native" in first.structure.kinds
    )


def _is_nested(data: Json) -> bool:
    for value in data.values():  # noqa: SIM110 (a generator is slower, and this runs for each message)
        if type(value) is dict or type(value) is list:
            return True
    return False


def _build_entry(data: Json, body: str, kind: EntryKind, format: Format | None, tokens: int) -> ViewEntry:
    parsed, nested_json = (None, body) if _is_nested(data) else (data, None)
    return ViewEntry(parsed, analyze_message(data, format), tokens, nested_json, len(body), kind)


class EntryFactory:
    """Creates view entries, counting their tokens with the default estimator or with the caller's."""

    def __init__(self, custom_estimator: Callable[[Json], Any] | None = None) -> None:
        self.has_custom_estimator = custom_estimator is not None
        self._custom_estimator = custom_estimator
        self._token_counts: LRUCache[str, int] = LRUCache(_MAX_CACHED_TOKEN_COUNTS)

    def count_tokens(self, data: Any) -> int:
        if self._custom_estimator is None:
            return estimate_tokens(data)
        tokens = self._custom_estimator(decode_json(encode_json(data)))
        if not isinstance(tokens, int | float) or not 0 <= tokens < math.inf:
            raise InvalidArgument(
                f"estimate_tokens must return a finite number of at least 0, not {reprlib.repr(tokens)}."
            )
        return math.ceil(tokens)

    def count_tokens_cached(self, version: str, data: Json) -> int:
        """Return the token count of `data`, which is cached by its content `version`."""
        tokens = self._token_counts.get(version)
        if tokens is None:
            self._token_counts.put(version, tokens := self.count_tokens(data))
        return tokens

    def decode_rows(
        self, rows: Rows, start_index: int, thread_id: str, thinking_stripped_versions: Container[str] = ()
    ) -> list[ViewEntry]:
        """Return an entry for each of the consecutive `rows`, of which the first is at `start_index`."""
        entries, has_custom_estimator = [], self.has_custom_estimator
        originals = decode_bodies(list(map(get_row_body, rows)), thread_id, map(get_row_id, rows))
        for index, (_, version, tokens, pinned, body), original in zip(count(start_index), rows, originals):
            data = replace_surrogates(original) if "\\" in body and "\\ud" in body else original
            structure = analyze_message(data)
            if not structure.is_canonical and structure.format is not PLAIN_FORMAT:
                data = structure.format.tidy(data)
                if not _OPAQUE_KINDS.isdisjoint(structure.kinds) and structure.format in LATER_FORMATS:
                    tokens = None  # The stored count may be 0.1.0's, which counted opaque data as text.
                if data is not original:
                    structure = analyze_message(data, structure.format)
                if structure.format.drops_malformed_parts and (structure.calls or "other" in structure.kinds):
                    tidied, data = data, remove_malformed_parts(data, structure) or data
                    if data is not tidied:
                        structure = analyze_message(data, structure.format)
            if data is not original:
                body, tokens = encode_json(data), None
            if tokens is None or has_custom_estimator:
                tokens = self.count_tokens_cached(version, data)
            is_nested = structure.parts is not PLAIN_TEXT_PARTS and _is_nested(data)
            # Positional arguments, because this runs for each message that is read.
            entry = ViewEntry(
                None if is_nested else data,
                structure,
                tokens,
                body if is_nested else None,
                len(body),
                "verbatim",
                index,
                bool(pinned),
                version,
                tokens,
            )
            entries.append(self.strip_thinking(entry) if version in thinking_stripped_versions else entry)
        return entries

    def create_entry(
        self, data: Json, kind: EntryKind, format: Format | None = None, tokens: int | None = None
    ) -> ViewEntry:
        """Return an entry for a message that has no index in the transcript."""
        body = encode_json(data)
        if "\\ud" in body:
            data = replace_surrogates(data)
            body = encode_json(data)
        return _build_entry(data, body, kind, format, self.count_tokens(data) if tokens is None else tokens)

    def replace_content(self, entry: ViewEntry, data: Json, kind: EntryKind | None = None) -> ViewEntry:
        """Return an entry for the same original message as `entry`, with the content `data`."""
        if data is entry.parsed:
            return entry
        if kind is None or entry.kind not in ("verbatim", "shortened"):
            kind = entry.kind
        format = entry.structure.format
        replaced = self.create_entry(data, kind, format if format.recognises(data) else None)
        replaced.index, replaced.pinned = entry.index, entry.pinned
        replaced.version, replaced.original_tokens = entry.version, entry.original_tokens
        return replaced

    def strip_thinking(self, entry: ViewEntry) -> ViewEntry:
        """Return `entry` without its thinking parts, unless it has no other content."""
        data = remove_parts(entry.data, [part for part in entry.structure.parts if part.kind == "thinking"])
        if data is None or data is entry.data:
            return entry
        return self.replace_content(entry, entry.structure.format.without_thinking(data))

    def strip_media(self, entry: ViewEntry) -> ViewEntry:
        """Return `entry` with a placeholder for each of its media parts."""
        if "media" not in entry.structure.kinds:
            return entry
        return self.replace_content(entry, replace_media(entry.data, entry.structure), "shortened")


class _StoredEntry(msgspec.Struct, array_like=True, gc=False):
    """An element of `Checkpoint.replacement_json`. The order of the fields is stored."""

    kind: EntryKind
    index: NonNegativeInt | None
    pinned: bool
    tokens: NonNegativeInt
    data: msgspec.Raw


_decode_stored_entries = msgspec.json.Decoder(list[_StoredEntry]).decode


def encode_replacements(entries: list[ViewEntry]) -> str:
    """Return `entries` as the value of `Checkpoint.replacement_json`."""
    return encode_json(
        [
            _StoredEntry(entry.kind, entry.index, entry.pinned, entry.tokens, msgspec.Raw(entry.body))
            for entry in entries
        ]
    )


def decode_replacements(checkpoint: Checkpoint) -> list[ViewEntry]:
    """Return the entries that replace the range that `checkpoint` covers.

    Raises:
        ValueError: The stored entries are corrupt.
    """
    entries = []
    for stored in _decode_stored_entries(checkpoint.replacement_json):
        body = str(stored.data, "utf-8")
        if type(data := decode_json(body)) is not dict:
            raise ValueError(f"A replacement is of type {type(data).__name__}, not a JSON object.")
        entry = _build_entry(data, body, stored.kind, None, stored.tokens)
        if (stored.index or 0) >= checkpoint.covered_count:
            raise ValueError(
                f"A replacement has index {stored.index}, but covered_count is {checkpoint.covered_count}."
            )
        entry.index, entry.pinned = stored.index, stored.pinned
        entries.append(entry)
    return entries
