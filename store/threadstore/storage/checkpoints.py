"""The stored form of a compaction checkpoint, its prefix validation, and its invalidation by an erase.

A checkpoint replaces a range of a transcript's messages in a view. It is valid for as long as the hash
of that range equals its `prefix_hash`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import field
from sqlalchemy import select

from threadstore.database.protocol import Transaction
from threadstore.database.statements import match_thread
from threadstore.database.tables import ROOT_ID, branches, messages
from threadstore.messages.serialization import compute_prefix_hash, decode_json, format_prefix_hash
from threadstore.namespaces import CHECKPOINTS, COMPACTIONS, DELETED_ON_ERASE, RETAINED_CHECKPOINTS
from threadstore.storage.headers import ThreadKey
from threadstore.storage.metadata import delete_entry, read_namespaces, write_entry

type MetadataEntry = tuple[str, str, Any]
"""A namespace, a key and a value."""
type TreeNode = Sequence[Any]
"""The id, the parent id and the version of a message."""
type NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]

_RETAINED_KEY = re.compile(r"(?P<list_key>.+):(?P<covered_count>[0-9]{10}):[0-9a-f]{32}")
_CHECKPOINT_NAMESPACES = (CHECKPOINTS, RETAINED_CHECKPOINTS)
_SELECT_ACTIVE_NODES = (
    select(messages.c.id, messages.c.version).where(match_thread(messages)).order_by(messages.c.position)
)
_SELECT_INACTIVE_NODES = select(branches.c.id, branches.c.parent_id, branches.c.version).where(
    match_thread(branches)
)


class CoveredRange(NamedTuple):
    """The half-open range of message indexes that a checkpoint replaces, and its hash at that time."""

    start: int
    stop: int
    prefix_hash: str


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """The result of a compaction, from which later requests rebuild the view without compacting again.

    Each field's `name`, or else the attribute's own name, is a stored JSON key. A checkpoint that does not
    parse is skipped without an error, so changing a key silently discards the stored checkpoints.
    """

    schema_version: Literal[1] = field(name="format")
    system_message_count: NonNegativeInt = field(name="lead")
    """The number of leading system messages. Their content is neither hashed nor stored."""
    covered_count: NonNegativeInt = field(name="covered")
    """The index of the first message that is not replaced. It counts the leading system messages."""
    prefix_hash: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}$")]
    replacement_json: str = field(default="[]", name="head")
    """The messages that replace the covered range. As a string, they are parsed only if they are used."""
    covered_tokens: NonNegativeInt = 0
    pinned_versions: list[str] = field(default_factory=list, name="pins")
    """The versions of the covered messages that were pinned."""
    thinking_stripped_versions: list[str] = field(default_factory=list, name="unthought")
    """The versions of the later messages whose thinking was removed, and must stay removed."""
    has_request: bool = True
    """Whether the replacement messages include the last request in the covered range."""
    cut_index: NonNegativeInt = field(default=0, name="cut")
    """No message at or after this index was dropped."""
    repeated_request_index: NonNegativeInt | None = None
    """`cut_index`, if the message before it is a user request. A transcript that has another request at
    this index does not alternate, so the view need not."""
    summary: str | None = None
    summary_role: str = "user"
    summarized_ranges: list[tuple[NonNegativeInt, NonNegativeInt]] = field(
        default_factory=list, name="summarized"
    )
    has_marker: bool = field(default=False, name="marked")
    """Whether a marker counts the omitted messages."""
    message_format: str = field(default="plain", name="dialect")
    min_transcript_tokens: NonNegativeInt = field(default=0, name="needless_below")
    """A transcript that shrinks below this size is sent whole, without the checkpoint."""
    has_pending_summary: bool = field(default=True, name="pending")
    """Whether the omitted messages, if there are any, must be summarized at the next compaction."""
    inherits_summary: bool = field(default=False, name="inherited")
    """Whether a checkpoint that covers fewer messages has the same summary."""
    is_self_contained: bool = field(default=False, name="self_contained")
    """Whether the replacements derive from covered messages only, as a built-in strategy's do."""

    @property
    def can_quote_any_message(self) -> bool:
        """Whether a custom strategy, which reads the whole view, may have written a replacement."""
        if self.is_self_contained:
            return False
        try:
            return any(kind not in ("verbatim", "note") for kind, *_ in decode_json(self.replacement_json))
        except ValueError, TypeError, RecursionError:
            return True

    @property
    def summarized_stop(self) -> int:
        """The index after the last summarized message, or 0."""
        return max([stop for _, stop in self.summarized_ranges], default=0)

    @property
    def covered_range(self) -> CoveredRange:
        return CoveredRange(self.system_message_count, self.covered_count, self.prefix_hash)

    def to_json(self) -> Any:
        # A caller's own metadata store must receive lists, as JSON would decode them, and no tuples.
        return msgspec.to_builtins(self) | {"summarized": [list(pair) for pair in self.summarized_ranges]}


def parse_checkpoints(value: Any) -> Iterator[Checkpoint]:
    """Yield the checkpoints in a metadata value, newest first.

    A malformed checkpoint is skipped, and so replaced by the next compaction.
    """
    for item in value if isinstance(value, list) else ():
        try:
            checkpoint = msgspec.convert(item, Checkpoint)
        except msgspec.ValidationError, UnicodeError:
            continue
        if checkpoint.system_message_count <= checkpoint.covered_count:
            yield checkpoint


def build_retained_key(list_key: str, covered_count: int, prefix_hash: str) -> str:
    """Return the key of a retained checkpoint. The keys of one `list_key` sort by `covered_count`."""
    return f"{list_key}:{covered_count:010d}:{prefix_hash}"


def parse_list_key(key: str) -> str:
    """Return the `list_key` in the key of a retained checkpoint. Any other key is returned unchanged."""
    match = _RETAINED_KEY.fullmatch(str(key))
    return match["list_key"] if match else key


def parse_retained_count(key: str | None) -> int:
    """Return the `covered_count` in the key of a retained checkpoint, or 0 if `key` is not such a key."""
    match = _RETAINED_KEY.fullmatch(key or "")
    return int(match["covered_count"]) if match else 0


def parse_covered_range(item: Any) -> CoveredRange | None:
    """Return the range that one stored checkpoint covers, or None if it has no well-formed range.

    Other keys are ignored, so fork, erase and verify can validate a checkpoint that `Checkpoint` rejects,
    such as one with a later schema version.
    """
    match item:
        case {"lead": int(start), "covered": int(stop), "prefix_hash": str(prefix_hash)} if (
            0 <= start <= stop
        ):
            return CoveredRange(start, stop, prefix_hash)
    return None


def matches_prefix(covered: CoveredRange, message_count: int, range_hash: int) -> bool:
    """Return True if a transcript of `message_count` messages has the covered messages, unchanged.

    `range_hash` is `compute_prefix_hash` of the transcript from `covered.start` up to `covered.stop`.
    The hash is a sum, so the difference of two prefixes' hashes is that of the range between them.
    """
    return covered.stop <= message_count and format_prefix_hash(range_hash) == covered.prefix_hash


def find_valid_ranges(ranges: Collection[CoveredRange], nodes: Iterable[TreeNode]) -> set[CoveredRange]:
    """Return those of `ranges` that are unchanged on some path from the root of the tree of `nodes`."""
    starts, stops = {covered.start for covered in ranges}, {covered.stop for covered in ranges}
    max_stop = max(stops, default=0)
    children = defaultdict(list)
    for node_id, parent_id, version in nodes:
        children[parent_id].append((node_id, version))
    found: set[CoveredRange] = set()
    # For each path: its last id, its length, its prefix hash, and its prefix hash at each of `starts`.
    pending: list[tuple[Any, int, int, dict[int, int]]] = [(ROOT_ID, 0, 0, {})]
    while pending:
        node_id, length, prefix, start_prefixes = pending.pop()
        if length in starts:
            start_prefixes = start_prefixes | {length: prefix}
        if length in stops:
            found.update(
                CoveredRange(start, length, format_prefix_hash(prefix - start_prefix))
                for start, start_prefix in start_prefixes.items()
            )
        for child_id, version in children.pop(node_id, ()) if length < max_stop else ():
            child_prefix = prefix + compute_prefix_hash([str(version)], length)
            pending.append((child_id, length + 1, child_prefix, start_prefixes))
    return found.intersection(ranges)


async def read_valid_ranges(
    transaction: Transaction, thread_key: ThreadKey, ranges: Collection[CoveredRange]
) -> set[CoveredRange]:
    """Return those of `ranges` that are unchanged on some branch of the thread, active or not."""
    if not ranges:
        return set()
    rows = await transaction.fetch_rows(_SELECT_ACTIVE_NODES, thread_key)
    nodes = _link_path([row_id for row_id, _ in rows], [version for _, version in rows])
    return find_valid_ranges(
        ranges, chain(nodes, await transaction.fetch_rows(_SELECT_INACTIVE_NODES, thread_key))
    )


def filter_valid_checkpoints(entries: list[MetadataEntry], versions: Sequence[str]) -> list[MetadataEntry]:
    """Return `entries` without the checkpoints that are invalid for a transcript of `versions`."""
    ranges = _collect_ranges(entries)
    valid_ranges = ranges and find_valid_ranges(ranges, _link_path(range(len(versions)), versions))
    return _filter_entries(entries, lambda item: parse_covered_range(item) in valid_ranges)


async def delete_summaries(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Delete the checkpoints and summaries that may quote a message that was just erased or redacted."""
    await _delete_invalid_checkpoints(transaction, thread_key, is_erase=True)


async def delete_outdated_summaries(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Delete the checkpoints and summaries that derive from messages that are no longer on any branch."""
    await _delete_invalid_checkpoints(transaction, thread_key, is_erase=False)


async def _delete_invalid_checkpoints(
    transaction: Transaction, thread_key: ThreadKey, *, is_erase: bool
) -> None:
    entries = await read_namespaces(transaction, thread_key, DELETED_ON_ERASE)
    valid_ranges = await read_valid_ranges(transaction, thread_key, _collect_ranges(entries))
    kept_summaries: set[str] = set()

    def should_keep(item: Any) -> bool:
        if parse_covered_range(item) not in valid_ranges:
            return False
        if is_erase and all(checkpoint.can_quote_any_message for checkpoint in parse_checkpoints([item])):
            return False
        kept_summaries.add(str(item.get("summary") or ""))
        return True

    kept_values = {(namespace, key): value for namespace, key, value in _filter_entries(entries, should_keep)}
    for namespace, key, value in entries:
        new_value = kept_values.get((namespace, key))
        if namespace == COMPACTIONS:
            records = value if isinstance(value, list) and (kept_summaries or not is_erase) else []
            new_value = [
                _redact_record(each, kept_summaries) for each in records if isinstance(each, dict)
            ] or None
        elif namespace not in _CHECKPOINT_NAMESPACES:
            new_value = None
        if new_value is None:
            await delete_entry(transaction, thread_key, namespace, key)
        elif new_value != value:
            await write_entry(transaction, thread_key, namespace, key, new_value)


def _link_path(ids: Sequence[Any], versions: Sequence[str]) -> Iterable[TreeNode]:
    return zip(ids, chain([ROOT_ID], ids), versions, strict=False)


def _collect_ranges(entries: list[MetadataEntry]) -> set[CoveredRange]:
    return {
        covered
        for namespace, _, value in entries
        if namespace in _CHECKPOINT_NAMESPACES and isinstance(value, list)
        for covered in filter(None, map(parse_covered_range, value))
    }


def _filter_entries(entries: list[MetadataEntry], should_keep: Callable[[Any], bool]) -> list[MetadataEntry]:
    """Return `entries` with only the checkpoints that `should_keep` accepts, and without empty entries."""
    filtered = [
        (namespace, key, list(filter(should_keep, value if isinstance(value, list) else ())))
        if namespace in _CHECKPOINT_NAMESPACES
        else (namespace, key, value)
        for namespace, key, value in entries
    ]
    # Retained checkpoints are looked up only if their list exists, even if it is empty.
    list_keys = {
        (CHECKPOINTS, parse_list_key(key))
        for namespace, key, value in filtered
        if namespace == RETAINED_CHECKPOINTS and value
    }
    return [entry for entry in filtered if entry[2] or entry[:2] in list_keys]


def _redact_record(record: dict[str, Any], kept_summaries: set[str]) -> dict[str, Any]:
    """Clear the fields of a compaction record that could quote an erased message."""
    summary = record.get("summary")
    return {**record, "error": None, "summary": summary if str(summary) in kept_summaries else None}
