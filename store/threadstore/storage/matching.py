"""Read what the matcher needs, for `thread.match_messages` and for `save`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap, takewhile
from operator import attrgetter, eq
from typing import Any, Literal

import msgspec
from sqlalchemy import literal_column, select

from threadstore.cache import LRUCache
from threadstore.concurrency import BATCH_SIZE, run_in_thread_if
from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import (
    UNLIMITED,
    bind_parameter,
    build_opaque_limit,
    match_thread,
)
from threadstore.database.tables import ROOT_ID, branches, messages, superseded
from threadstore.formats.fingerprints import compute_fingerprint
from threadstore.formats.registry import analyze_message
from threadstore.messages.deduplication import Tombstone, TombstoneIndex
from threadstore.messages.matching import History, MessageTree, TreeRow, count_overlap, match_history
from threadstore.messages.models import Message, Origin, ValidatedMessage
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.storage.attachments import find_split_rows, restore_media
from threadstore.storage.erasure.redaction import redact_batch
from threadstore.storage.headers import ThreadAddress, ThreadHeader, ThreadKey, read_header
from threadstore.storage.id_lookups import IdStatement
from threadstore.storage.match_scope import read_reachable_ids
from threadstore.storage.paths import build_origin, has_inactive_children
from threadstore.storage.reads import build_messages, decode_body, get_message_columns
from threadstore.storage.tombstones import (
    find_erased_in_new_messages,
    find_langchain_fingerprints,
    read_tombstones_for_batch,
)
from threadstore.validation import MAX_INT64

type MatchStatus = Literal["current", "inactive", "superseded", "erased", "new"]

_MAX_INLINE_ROWS = 10 * BATCH_SIZE
"""Up to this many rows, work that hashes nothing blocks the event loop for a few milliseconds."""
_MAX_CACHED_KEYS = 100_000
_key_cache: LRUCache[tuple[ThreadAddress, int], dict[str, str]] = LRUCache(
    _MAX_CACHED_KEYS, lambda keys_by_version: len(keys_by_version) + 10
)
"""By address and incarnation, the fingerprint of each version in the last match. It holds no text."""


class MessageMatch(msgspec.Struct, frozen=True, gc=False):
    """What a thread knows about one message that was passed to `thread.match_messages`."""

    status: MatchStatus
    """`current`, `inactive`, `superseded` (edited or removed since), `erased` or `new`."""
    id: str | None
    """The id of the stored or erased message. For a new message, its own id or None."""
    stored: Message | None = None
    """The latest stored state of the message, if its data differs from the data that was passed."""
    is_exact: bool = False
    """True if the data that was passed equals the stored data, or a version of the erased message."""
    equals_erased: bool = False
    """True if a new message of a whole history has the content of one that was erased at another location."""
    erased_parent_id: str | None = None
    """For an erased message, the id of its parent at the time, which may have been erased since."""


class _StoredRow(msgspec.Struct, gc=False):
    """The columns of `get_message_columns`, followed by a location."""

    body: str
    id: str
    pinned: bool
    fields: str | None
    version: str
    created_at: int
    role: str
    position: int
    revision: int
    parent_id: str = ROOT_ID
    last_active: int = 0
    hidden_by: int = 0

    def get_message_values(self) -> tuple[Any, ...]:
        return self.body, self.id, self.pinned, self.fields, self.version, self.created_at


def _build_row_query(table: Any, position: Any, *more_columns: Any) -> Any:
    return select(*get_message_columns(table), table.c.role, position, table.c.revision, *more_columns)


_select_active = _build_row_query(messages, messages.c.position)
_SELECT_TRANSCRIPT = (
    _select_active.where(match_thread(messages)).order_by(messages.c.position).limit(UNLIMITED)
)
_SELECT_TRANSCRIPT_IDS = _SELECT_TRANSCRIPT.with_only_columns(messages.c.id)
_SELECT_TAIL = (
    _select_active.where(match_thread(messages))
    .order_by(messages.c.position.desc())
    .limit(build_opaque_limit("limit"))
)
_SELECT_ACTIVE_BY_ID = IdStatement(messages, _select_active.where)
_select_inactive = _build_row_query(
    branches, branches.c.ordinal, branches.c.parent_id, branches.c.last_active, branches.c.hidden_by
)
_SELECT_INACTIVE = _select_inactive.where(match_thread(branches))
_SELECT_HIDDEN = _SELECT_INACTIVE.where(branches.c.hidden_by != literal_column("0"))
_SELECT_INACTIVE_BY_ID = IdStatement(branches, _select_inactive.where)
# An `inactive` row gets a body when its message is replaced before it was ever active.
_CONTENT_CAUSES = ("updated", "deleted", "replaced", "inactive")
_select_history = _build_row_query(superseded, superseded.c.position).where(
    superseded.c.cause.in_([literal_column(f"'{cause}'") for cause in _CONTENT_CAUSES]),
    superseded.c.body != literal_column("''"),
)
_SELECT_LATER_HISTORY = _select_history.where(
    match_thread(superseded), superseded.c.position >= bind_parameter("position")
)
_SELECT_HISTORY_BY_ID = IdStatement(superseded, _select_history.where)


def count_leading_system_roles(roles: Iterable[str]) -> int:
    return len(list(takewhile(lambda role: role == "system", roles)))


def count_leading_system_messages(batch: Sequence[ValidatedMessage]) -> int:
    return count_leading_system_roles(analyze_message(message.snapshot).role for message in batch)


class _Matcher:
    """Matches one batch of messages by fingerprint, within one read transaction."""

    def __init__(
        self,
        transaction: Transaction,
        thread_key: ThreadKey,
        header: ThreadHeader,
        origin: Origin,
        batch: Sequence[ValidatedMessage],
    ) -> None:
        self._transaction = transaction
        self._thread_key = thread_key
        self._header = header
        self._origin = origin
        self._batch = batch
        self._ids = [message.id for message in batch if message.id]
        self._keys: list[str] = []
        self._erased_versions: set[tuple[str, str]] = set()
        self._erased_parent_ids: dict[str, str] = {}
        self._keys_by_version: dict[str, str] = {}
        self._cached_keys = _key_cache.get((origin.address, header.incarnation)) or {}

    async def match_whole_history(self) -> list[MessageMatch]:
        header, batch = self._header, self._batch
        if matches := await self._match_exact_extension():
            return matches
        await self._compute_message_keys()
        active_rows = await self._read_rows(_SELECT_TRANSCRIPT)
        system_count = count_leading_system_roles(row.role for row in active_rows)
        history = History(batch, self._keys, count_leading_system_messages(batch))

        # In an ordinary turn the history repeats the transcript, and no other row needs to be read.
        active_keys = [self._keys_by_version[row.version] for row in active_rows]
        are_equal = map(eq, active_keys[system_count:], self._keys[history.system_count :], strict=False)
        common_count = system_count + len(list(takewhile(bool, are_equal)))
        history_rows: list[_StoredRow] = []
        if header.rewritten:
            position = active_rows[common_count - 1].position if common_count > system_count else -MAX_INT64
            history_rows += await self._read_rows(_SELECT_LATER_HISTORY, position=position)
            history_rows += await self._read_rows(_SELECT_HISTORY_BY_ID)
        tombstones = await self._read_tombstones()
        inactive_rows: list[_StoredRow] = []
        if header.branched:
            # The location of an erased or superseded copy depends on its ancestors, on any branch.
            copy_keys = {self._keys_by_version[row.version] for row in history_rows}
            unmatched_keys = self._keys[history.system_count + common_count - system_count :]
            if (
                tombstones
                or not copy_keys.isdisjoint(unmatched_keys)
                or await self._read_rows(_SELECT_INACTIVE_BY_ID)
            ):
                inactive_rows = await self._read_rows(_SELECT_INACTIVE)
            else:
                inactive_rows = await self._read_reachable_rows(active_rows, system_count, common_count)
        history_rows[:0] = [row for row in inactive_rows if row.hidden_by]
        rows = active_rows + [row for row in inactive_rows if not row.hidden_by]
        if header.incarnation:
            _key_cache.put((self._origin.address, header.incarnation), self._keys_by_version)
        if (
            not (inactive_rows or history_rows or tombstones or self._ids)
            and self._keys[: len(active_keys)] == active_keys
        ):
            return await run_in_thread_if(len(rows) > _MAX_INLINE_ROWS, self._match_extension, active_rows)
        return await run_in_thread_if(
            len(rows) + len(batch) > BATCH_SIZE,
            lambda: self._match_rows(rows, len(active_rows), system_count, history, history_rows, tombstones),
        )

    async def _read_reachable_rows(
        self, active_rows: list[_StoredRow], system_count: int, common_count: int
    ) -> list[_StoredRow]:
        """Read the branches that the batch can follow, and the rows that a rewind hid."""
        transaction, thread_key = self._transaction, self._thread_key
        active_ids = [row.id for row in active_rows]
        if common_count == len(active_rows) and not await has_inactive_children(
            transaction, thread_key, active_ids[-1] if active_ids else ROOT_ID
        ):
            return []
        versions = [row.version for row in active_rows[:common_count]] + [
            each.version for each in self._batch
        ]
        ids = await read_reachable_ids(
            transaction, thread_key, active_ids, system_count, common_count, versions
        )
        rows = [row for row in await self._read_rows(_SELECT_INACTIVE_BY_ID, ids) if not row.hidden_by]
        return rows + (await self._read_rows(_SELECT_HIDDEN) if self._header.rewritten else [])

    async def _match_exact_extension(self) -> list[MessageMatch]:
        """Match by the prefix hash, which reads no body. Return [] if the batch needs the full match."""
        header, count = self._header, self._header.message_count
        if (
            header.erased
            or self._ids
            or not 0 < count <= len(self._batch)
            or compute_prefix_hash([message.version for message in self._batch[:count]]) != header.prefix
        ):
            return []
        [last_row] = await self._read_rows(_SELECT_TAIL, limit=1)
        if (
            header.branched and await has_inactive_children(self._transaction, self._thread_key, last_row.id)
        ) or (header.rewritten and await self._read_rows(_SELECT_LATER_HISTORY, position=last_row.position)):
            return []
        id_rows = await self._transaction.fetch_rows(_SELECT_TRANSCRIPT_IDS, self._thread_key)
        matches = [MessageMatch("current", row_id, None, True) for (row_id,) in id_rows]
        return matches + [MessageMatch("new", None)] * (len(self._batch) - len(matches))

    def _match_extension(self, rows: list[_StoredRow]) -> list[MessageMatch]:
        """Match a batch that starts with a copy of each of `rows`, and that can match nothing else."""
        changed_rows = [
            row.get_message_values()
            for row, message in zip(rows, self._batch, strict=False)
            if row.version != message.version
        ]
        stored_messages = build_messages(changed_rows, self._thread_key["thread_id"], self._origin)
        stored_by_id = {message.id: message for message in stored_messages}
        matches = [
            MessageMatch("current", row.id, stored_by_id.get(row.id), row.id not in stored_by_id)
            for row in rows
        ]
        return matches + [MessageMatch("new", None)] * (len(self._batch) - len(rows))

    def _match_rows(
        self,
        rows: list[_StoredRow],
        active_count: int,
        system_count: int,
        history: History,
        history_rows: list[_StoredRow],
        tombstones: list[Tombstone],
    ) -> list[MessageMatch]:
        batch, keys_by_version = self._batch, self._keys_by_version
        states = _group_states(history_rows)
        sent_keys = set(self._keys)
        tree_rows = [
            TreeRow(
                row.id,
                row.version,
                keys_by_version[row.version],
                row.position,
                row.parent_id,
                row.last_active,
                is_optional=keys_by_version[row.version] not in sent_keys and self._is_tool_step(row),
                earlier_keys=[keys_by_version[state.version] for state in states.get(row.id, ())],
                is_system=row.role == "system",
            )
            for row in rows
        ]
        tree = MessageTree(tree_rows, active_count, system_count)
        # A removed message is matched as an erased one is, by its content and its former position.
        removed = [
            Tombstone(row.id, row.version, row.position, 1, "-", None, keys_by_version[row.version])
            for row in history_rows
            if row.id not in tree.index_by_id
        ]
        origins = [message.origin for message in batch if self._is_from_this_thread(message)]
        seen_revision = min((origin.revision for origin in origins if origin), default=0)
        stored_keys = {row.key for row in tree_rows[:active_count]}
        unknown = [message for message, key in zip(batch, self._keys, strict=True) if key not in stored_keys]
        tombstones += find_langchain_fingerprints(tombstones, unknown)
        removed_versions = {tombstone.version for tombstone in removed}
        tombstone_indexes = [
            TombstoneIndex(tombstones, batch, self._keys.__getitem__, seen_revision, removed_versions),
            TombstoneIndex(removed, batch, self._keys.__getitem__),
        ]
        match = match_history(tree, history, tombstone_indexes)
        erased_ids, removed_ids = match.missing_ids
        matches = []
        for index, row_index in enumerate(match.rows):
            if index in erased_ids:
                matches.append(self._build_erased_match(index, erased_ids[index]))
            elif index in removed_ids:
                matches.append(self._build_match(index, "superseded", states[removed_ids[index]][-1], []))
            elif row_index is None:
                equals_erased = bool(tombstone_indexes[0].find_by_content(index))
                matches.append(MessageMatch("new", batch[index].id, equals_erased=equals_erased))
            else:
                row = rows[row_index]
                status: MatchStatus = "current" if row_index < active_count else "inactive"
                matches.append(self._build_match(index, status, row, states.get(row.id, [])))
        return matches

    async def match_continuation(self) -> list[MessageMatch]:
        header, batch, keys = self._header, self._batch, await self._compute_message_keys()
        transaction, thread_key = self._transaction, self._thread_key
        active_rows = {row.id: row for row in await self._read_rows(_SELECT_ACTIVE_BY_ID)}
        other_rows = await self._read_rows(_SELECT_INACTIVE_BY_ID)
        inactive_rows = {row.id: row for row in other_rows if not row.hidden_by}
        history_rows = await self._read_rows(_SELECT_HISTORY_BY_ID)
        states = _group_states(history_rows + [row for row in other_rows if row.hidden_by])

        tail = (await self._read_rows(_SELECT_TAIL, limit=len(batch)))[::-1]
        tail_keys = [self._keys_by_version[row.version] for row in tail]
        overlap = count_overlap(tail_keys, keys)
        is_reply = [analyze_message(message.snapshot).role == "assistant" for message in batch]
        if overlap < len(batch) and True in is_reply[1:]:
            # Users do repeat a message, so a prefix that includes an answered message is no overlap.
            overlap = count_overlap(tail_keys, keys[: is_reply.index(True, 1)])
        erased_ids: dict[int, str] = {}
        if header.erased:
            tombstones = await self._read_tombstones()
            tombstones += find_langchain_fingerprints(tombstones, batch)
            tombstone_index = TombstoneIndex(tombstones, batch, keys.__getitem__)
            known_ids = {*active_rows, *inactive_rows}
            erased_ids = await find_erased_in_new_messages(
                transaction, thread_key, batch, tombstone_index, known_ids
            )
            # A client sends its copy of the last reply together with its new messages.
            if overlap < len(batch) and is_reply[overlap] and batch[overlap].id is None:
                for tombstone in tombstone_index.find_by_content(overlap)[:1]:
                    erased_ids.setdefault(overlap, tombstone.id)

        matches = []
        for index, message in enumerate(batch):
            message_id = message.id or ""
            earlier_states = states.get(message_id, [])
            if message_id in active_rows:
                matches.append(self._build_match(index, "current", active_rows[message_id], earlier_states))
            elif message_id in inactive_rows:
                matches.append(
                    self._build_match(index, "inactive", inactive_rows[message_id], earlier_states)
                )
            elif index < overlap and not message_id:
                matches.append(self._build_match(index, "current", tail[index - overlap], []))
            elif index in erased_ids:
                matches.append(self._build_erased_match(index, erased_ids[index]))
            elif earlier_states:
                matches.append(self._build_match(index, "superseded", earlier_states[-1], []))
            else:
                matches.append(MessageMatch("new", message.id))
        return matches

    def _build_match(
        self, index: int, status: MatchStatus, row: _StoredRow, earlier_states: list[_StoredRow]
    ) -> MessageMatch:
        version, key = self._batch[index].version, self._keys[index]
        if row.version == version:
            return MessageMatch(status, row.id, is_exact=True)
        has_current_key = self._keys_by_version[row.version] == key
        for state in earlier_states:
            if state.version == version or (
                self._keys_by_version[state.version] == key and not has_current_key
            ):
                status = "superseded"
        [stored] = build_messages([row.get_message_values()], self._thread_key["thread_id"], self._origin)
        return MessageMatch(status, row.id, stored)

    def _build_erased_match(self, index: int, erased_id: str) -> MessageMatch:
        is_exact = (erased_id, self._batch[index].version) in self._erased_versions
        parent_id = self._erased_parent_ids.get(erased_id)
        return MessageMatch("erased", erased_id, is_exact=is_exact, erased_parent_id=parent_id)

    async def _read_tombstones(self) -> list[Tombstone]:
        tombstones = await read_tombstones_for_batch(
            self._transaction, self._thread_key, self._header, self._batch
        )
        self._erased_versions = {(tombstone.id, tombstone.version) for tombstone in tombstones}
        self._erased_parent_ids = {item.id: item.parent_id for item in tombstones if item.parent_id}
        return tombstones

    def _is_from_this_thread(self, message: ValidatedMessage) -> bool:
        return message.origin is not None and message.origin.address == self._origin.address

    def _decode_row(self, row: _StoredRow) -> Any:
        return decode_body(row.body, self._thread_key["thread_id"], row.id)

    def _is_tool_step(self, row: _StoredRow) -> bool:
        if row.role != "assistant":
            return row.role == "tool"
        structure = analyze_message(self._decode_row(row))
        return bool(structure.calls) or structure.kinds == {"reasoning"}

    async def _compute_message_keys(self) -> list[str]:
        await self._compute_keys(self._batch, attrgetter("snapshot"))
        self._keys = [self._keys_by_version[message.version] for message in self._batch]
        return self._keys

    async def _compute_keys[T: (ValidatedMessage, _StoredRow)](
        self, items: Sequence[T], get_data: Callable[[T], Any]
    ) -> None:
        """Add the fingerprint of each of `items` to `_keys_by_version`."""
        keys_by_version, cached_keys = self._keys_by_version, self._cached_keys
        uncached_items: dict[str, T] = {}
        for item in items:
            if (version := item.version) in cached_keys:
                keys_by_version[version] = cached_keys[version]
            elif version not in keys_by_version:
                uncached_items[version] = item
        keys_by_version |= await run_in_thread_if(
            len(uncached_items) > BATCH_SIZE,
            lambda: {
                version: compute_fingerprint(get_data(item)) for version, item in uncached_items.items()
            },
        )

    async def _restore_media(self, rows: list[_StoredRow]) -> None:
        """Join split bodies, reading only the attachments of the messages that the batch does not repeat."""
        passed = {message.version: message for message in self._batch}
        bodies = [(passed[row.version].body if row.version in passed else row.body,) for row in rows]
        restored = await restore_media(self._transaction, self._thread_key, bodies)
        for row, (body,) in zip(rows, restored, strict=True):
            row.body = body

    async def _read_rows(
        self, statement: Any, ids: list[str] | None = None, **params: Any
    ) -> list[_StoredRow]:
        """Run a query for rows, and compute their keys. An `IdStatement` runs for `ids`, or the batch's."""
        if isinstance(statement, IdStatement):
            ids = self._ids if ids is None else ids
            rows = await statement.run_for_ids(self._transaction, self._thread_key, ids)
        else:
            rows = await self._transaction.fetch_rows(statement, {**self._thread_key, **params})
        stored_rows = list(starmap(_StoredRow, rows))
        if split_rows := [stored_rows[index] for index in find_split_rows(rows, 0)]:
            await self._restore_media(split_rows)
        await self._compute_keys(stored_rows, self._decode_row)
        return stored_rows


def _group_states(history_rows: list[_StoredRow]) -> dict[str, list[_StoredRow]]:
    """Return the rows of each message, oldest first, by id."""
    states = defaultdict(list)
    for row in sorted(history_rows, key=attrgetter("revision")):
        states[row.id].append(row)
    return states


async def match_messages(
    database: Database, thread_key: ThreadKey, batch: Sequence[ValidatedMessage], *, partial: bool
) -> list[MessageMatch]:
    """Match a whole history, or with `partial` the new messages of one turn, against one snapshot."""

    async def match_in_snapshot(transaction: Transaction) -> list[MessageMatch]:
        header = await read_header(transaction, thread_key)
        origin = build_origin(database, thread_key, header, whole=not partial)
        redacted_batch = await redact_batch(transaction, thread_key, header, batch, is_read_only=True)
        matcher = _Matcher(transaction, thread_key, header, origin, redacted_batch)
        matches = await (matcher.match_continuation() if partial else matcher.match_whole_history())
        for index, message in enumerate(batch):
            source = message.origin
            is_deleted = (
                source and source.address == origin.address and source.incarnation != origin.incarnation
            )
            if is_deleted and matches[index].status == "new":
                matches[index] = MessageMatch("erased", message.id)
        return matches

    return await database.read(match_in_snapshot) if batch else []
