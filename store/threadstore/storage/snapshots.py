"""Snapshot reads, delta reads and metadata updates for compaction. None of them changes the transcript."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, and_, func, literal_column, select

from threadstore.database.protocol import Database, Reader, Rows, Transaction, require_unbound
from threadstore.database.statements import bind_parameter, build_opaque_limit, mark_short_read, match_thread
from threadstore.database.tables import messages, threads
from threadstore.errors import Conflict, build_count_mismatch_error
from threadstore.formats.attachments import get_reference_body
from threadstore.invalidation import acquire_token, observe_thread
from threadstore.storage.attachments import fetch_with_media, find_split_rows, restore_media
from threadstore.storage.checkpoints import CoveredRange, read_valid_ranges
from threadstore.storage.headers import (
    HEADER_COLUMNS,
    MISSING_HEADER,
    ThreadHeader,
    ThreadKey,
    lock_header,
)
from threadstore.storage.metadata import (
    VersionedValue,
    build_entry_subquery,
    decode_or_none,
    delete_entry,
    read_entry,
    write_entry,
)
from threadstore.storage.metadata_keys import MetadataKeyReader
from threadstore.storage.reads import SELECT_PINNED, pinned_messages
from threadstore.storage.thread import Thread
from threadstore.validation import MAX_INT64

type MetadataKey = tuple[str, str]
"""A namespace and a key."""
type MetadataChanges = Mapping[MetadataKey, Callable[[Any], Any]]
"""For each entry, a function from its current value to its new value. None means no entry."""
type EntryKeys = tuple[MetadataKey, MetadataKey]
"""The keys of a compactor's checkpoints and of a model's calibration."""
type UpdatedEntries = dict[MetadataKey, VersionedValue]
type _PageCursors = dict[tuple[int, int], tuple[int, str]]
"""The stop index and last message id of the previous page, by incarnation and last rewrite."""

MAX_LEADING_SYSTEM_MESSAGES = 64
"""Further system messages count as ordinary messages. Without a limit, PostgreSQL plans a table scan."""
_FORWARD_SCAN_BIAS = 4
"""A forward scan is preferred even if it skips this many more rows than a backward scan."""


class TranscriptRow(NamedTuple):
    """The columns of the rows that this module returns.

    The driver's rows are returned unconverted, to add no cost per row. Unpack them, or use the getters below.
    """

    id: str
    version: str
    tokens: int | None
    pinned: bool
    body: str


get_row_id = itemgetter(TranscriptRow._fields.index("id"))
get_row_version = itemgetter(TranscriptRow._fields.index("version"))
get_row_body = itemgetter(TranscriptRow._fields.index("body"))


def count_body_bytes(rows: Rows) -> int:
    """Return the approximate size of the messages in `rows`, at one byte per character."""
    # A corrupt body may be a number. It is reported, with its id, when it is decoded.
    return sum([len(body) for body in map(get_row_body, rows) if type(body) is str])


def remove_attachments(rows: Rows) -> list[Sequence[Any]]:
    """Return `rows` with references in place of their attachments, for a pass that needs only structure."""
    reduced_rows = list(rows)
    for offset in find_split_rows(rows, -1):
        row = TranscriptRow._make(rows[offset])
        # Without its version, the token count of a reference is not cached as that of the media.
        reduced_rows[offset] = row._replace(version="", body=get_reference_body(row.body))
    return reduced_rows


class ThreadDelta(NamedTuple):
    """The rows appended since an earlier header, with the metadata that every request checks."""

    header: ThreadHeader
    rows: Rows
    checkpoints_version: str | None
    calibration: Any


class PrefetchedValues(NamedTuple):
    """What the first statement of a snapshot read, so that later reads need no round trip."""

    entries: Mapping[MetadataKey, VersionedValue] = {}
    may_have_system_rows: bool = True
    may_have_pins: bool = True


_NOTHING_PREFETCHED = PrefetchedValues()


class ThreadRewritten(Exception):
    """The thread changed, other than by appends, since the read that the caller depends on."""


class ContentDestroyed(Conflict):
    """A message was erased, or the thread deleted, since the read that the caller depends on."""

    def __init__(self, thread_id: str) -> None:
        super().__init__(
            f"Thread {thread_id!r} was deleted, or one of its messages erased, while its view was being "
            "built. Load its messages again and repeat the call."
        )


_ROW_COLUMNS = [messages.c[name] for name in TranscriptRow._fields]
_SELECT_ROWS = select(*_ROW_COLUMNS).where(match_thread(messages))
_other_messages = messages.alias("other")
_SELECT_BACKWARD = (
    _SELECT_ROWS.order_by(messages.c.position.desc())
    .limit(build_opaque_limit("count"))
    .offset(bind_parameter("skip", BigInteger))
)
_CURSOR_POSITION = (
    select(_other_messages.c.position)
    .where(match_thread(_other_messages), _other_messages.c.id == bind_parameter("id"))
    .scalar_subquery()
)
_SELECT_FORWARD = (
    _SELECT_ROWS.where(messages.c.position > func.coalesce(_CURSOR_POSITION, literal_column(str(-MAX_INT64))))
    .order_by(messages.c.position)
    .limit(build_opaque_limit("count"))
    .offset(bind_parameter("skip", BigInteger))
)
_FIRST_NON_SYSTEM_POSITION = (
    select(_other_messages.c.position)
    .where(match_thread(_other_messages), _other_messages.c.role != "system")
    .order_by(_other_messages.c.position)
    .limit(literal_column("1"))
    .scalar_subquery()
)
_SELECT_LEADING_SYSTEM_ROWS = (
    _SELECT_ROWS.where(
        messages.c.position < func.coalesce(_FIRST_NON_SYSTEM_POSITION, literal_column(str(MAX_INT64)))
    )
    .order_by(messages.c.position)
    .limit(literal_column(str(MAX_LEADING_SYSTEM_MESSAGES)))
)
SELECT_PINNED_VERSIONS = SELECT_PINNED.with_only_columns(pinned_messages.c.version)
_SELECT_PINNED_INDEXES = SELECT_PINNED_VERSIONS.with_only_columns(
    select(func.count())
    .where(match_thread(_other_messages), _other_messages.c.position < pinned_messages.c.position)
    .scalar_subquery()
)

ENTRY_COLUMNS = [
    build_entry_subquery("version", "checkpoints"),
    build_entry_subquery("value", "calibration"),
]
_SELECT_HEADER_AND_PRUNE_COUNT = select(*HEADER_COLUMNS, threads.c.prune_count).where(match_thread(threads))
# The limit keeps this an index lookup. In a direct join, a table that was analyzed while small is scanned.
_header = _SELECT_HEADER_AND_PRUNE_COUNT.limit(literal_column("1")).subquery("header")
# A turn whose previous view is cached runs only this statement, which returns only the new rows.
SELECT_DELTA = mark_short_read(
    select(_header, *ENTRY_COLUMNS, *_ROW_COLUMNS)
    .outerjoin_from(
        _header,
        messages,
        and_(
            match_thread(messages),
            messages.c.position > bind_parameter("after"),
            _header.c.rewritten == bind_parameter("rewritten"),
        ),
    )
    .order_by(messages.c.position)
)
_FIRST_ROLE = (
    select(messages.c.role)
    .where(match_thread(messages))
    .order_by(messages.c.position)
    .limit(literal_column("1"))
    .scalar_subquery()
)
_SELECT_HEADER_WITH_PREFETCH = _SELECT_HEADER_AND_PRUNE_COUNT.add_columns(
    literal_column("'system'") == _FIRST_ROLE,
    SELECT_PINNED_VERSIONS.limit(literal_column("1")).scalar_subquery().is_not(None),
    build_entry_subquery("value", "checkpoints"),
    *ENTRY_COLUMNS,
    build_entry_subquery("version", "calibration"),
)
_PRUNE_COUNT_OFFSET = len(HEADER_COLUMNS)
_DELTA_ENTRIES_OFFSET = _PRUNE_COUNT_OFFSET + 1
_DELTA_ROW_OFFSET = _DELTA_ENTRIES_OFFSET + len(ENTRY_COLUMNS)


def build_entry_parameters(checkpoints_key: MetadataKey, calibration_key: MetadataKey) -> dict[str, str]:
    parameters = {}
    parameters["checkpoints_namespace"], parameters["checkpoints_key"] = checkpoints_key
    parameters["calibration_namespace"], parameters["calibration_key"] = calibration_key
    return parameters


def _parse_prefetched(row: Sequence[Any], entry_keys: EntryKeys) -> PrefetchedValues:
    """Parse a row of `_SELECT_HEADER_WITH_PREFETCH`."""
    has_system_rows, has_pins, *columns = row[_DELTA_ENTRIES_OFFSET:]
    entries = {
        metadata_key: VersionedValue(decode_or_none(text), version)
        for metadata_key, text, version in zip(entry_keys, columns[::2], columns[1::2], strict=True)
    }
    return PrefetchedValues(entries, bool(has_system_rows), bool(has_pins))


def has_only_appends(since: ThreadHeader, header: ThreadHeader) -> bool:
    return (header.incarnation, header.rewritten) == (since.incarnation, since.rewritten)


async def apply_changes(
    transaction: Transaction, thread_key: ThreadKey, changes: MetadataChanges
) -> UpdatedEntries:
    """Apply `changes` and return the resulting entries. The caller must hold the thread's lock."""
    updated = {}
    for metadata_key, change in changes.items():
        current = updated[metadata_key] = await read_entry(transaction, thread_key, *metadata_key)
        value = change(current.value)
        if value is None:
            await delete_entry(transaction, thread_key, *metadata_key)
            updated[metadata_key] = VersionedValue()
        elif value != current.value:
            version = await write_entry(transaction, thread_key, *metadata_key, value)
            updated[metadata_key] = VersionedValue(value, version)
    return updated


class DatabaseSnapshot:
    """A stored thread within one transaction. Implements compaction's `TranscriptSnapshot`."""

    def __init__(
        self,
        transaction: Transaction,
        thread_key: ThreadKey,
        header: ThreadHeader,
        cursors: _PageCursors,
        prefetched: PrefetchedValues = _NOTHING_PREFETCHED,
    ) -> None:
        self.header = header
        self.metadata_keys = MetadataKeyReader(transaction, thread_key)
        self._transaction = transaction
        self._thread_key = thread_key
        self._cursors = cursors
        self._prefetched = prefetched

    async def read_entry(self, metadata_key: MetadataKey) -> VersionedValue:
        if metadata_key in self._prefetched.entries:
            return self._prefetched.entries[metadata_key]
        return await read_entry(self._transaction, self._thread_key, *metadata_key)

    async def read_system_rows(self) -> Rows:
        if not self._prefetched.may_have_system_rows:
            return []
        return await fetch_with_media(self._transaction, _SELECT_LEADING_SYSTEM_ROWS, self._thread_key, -1)

    async def restore_media(self, rows: Rows) -> Rows:
        return await restore_media(self._transaction, self._thread_key, rows, -1)

    async def read_rows(self, start: int, stop: int) -> Rows:
        if start >= stop:
            return []
        # OFFSET takes linear time, so count from the end, or from the previous page if that is nearer.
        generation = (self.header.incarnation, self.header.rewritten)
        message_count = self.header.message_count
        cursor_index, cursor_id = self._cursors.get(generation, (0, ""))
        if start < cursor_index:
            cursor_index, cursor_id = 0, ""
        if start - cursor_index <= message_count - stop + _FORWARD_SCAN_BIAS:
            # Request one row past the end, to detect a thread with more rows than its header counts.
            row_count = stop - start + (stop == message_count)
            parameters = {"id": cursor_id, "count": row_count, "skip": start - cursor_index}
            rows = await self._transaction.fetch_rows(_SELECT_FORWARD, {**self._thread_key, **parameters})
        else:
            parameters = {"count": stop - start, "skip": message_count - stop}
            rows = await self._transaction.fetch_rows(_SELECT_BACKWARD, {**self._thread_key, **parameters})
            rows = rows[::-1]
        if len(rows) != stop - start:
            scope = f" for messages[{start}:{stop}]"
            raise build_count_mismatch_error(self._thread_key["thread_id"], message_count, len(rows), scope)
        self._cursors[generation] = (stop, get_row_id(rows[-1]))
        return rows

    async def is_on_any_branch(self, covered: CoveredRange) -> bool:
        """Return True if some path has the `covered` messages. This reads every version in the thread."""
        return bool(await read_valid_ranges(self._transaction, self._thread_key, [covered]))

    async def read_pinned_versions(self) -> list[str]:
        if not self._prefetched.may_have_pins:
            return []
        rows = await self._transaction.run_statement(SELECT_PINNED_VERSIONS, self._thread_key)
        return [version for (version,) in rows]

    async def read_pinned_indexes(self) -> list[int]:
        rows = await self._transaction.run_statement(_SELECT_PINNED_INDEXES, self._thread_key)
        return [index for (index,) in rows]


class ThreadSource:
    """A stored thread, for the duration of one request. Implements compaction's `TranscriptSource`."""

    has_atomic_updates = True
    is_thread_scoped = True
    can_reload = True
    branch_leaf_id: str | None = None

    def __init__(self, thread: Thread) -> None:
        require_unbound(thread._database, "compaction")
        self.thread_id: str | None = thread.id
        self.address: Any = thread._address
        self._address = thread._address
        self.content_token = acquire_token(thread._address)
        self._database = thread._database
        self._thread_key = thread._key
        self.usage_scope: tuple[Database, ThreadKey] | None = thread._database, thread._key
        self._thread_cache = thread._cache
        self._cursors: _PageCursors = {}
        self._prune_counts: set[int] = set()
        """The values that this request has read. Two of them imply a prune during the request."""

    def build_metadata_key(self, namespace: str, name: str) -> MetadataKey:
        return namespace, name

    async def read_snapshot[T](
        self,
        read: Callable[[Any], Coroutine[Any, Any, T]],
        since: ThreadHeader | None = None,
        entry_keys: EntryKeys | None = None,
    ) -> T:
        async def read_in_transaction(transaction: Transaction) -> T:
            if entry_keys is None:
                header, prefetched = await self._read_header(transaction), _NOTHING_PREFETCHED
            else:
                parameters = {**self._thread_key, **build_entry_parameters(*entry_keys)}
                rows = await transaction.fetch_rows(_SELECT_HEADER_WITH_PREFETCH, parameters)
                header = self._observe_header(rows)
                prefetched = _parse_prefetched(rows[0], entry_keys) if rows else _NOTHING_PREFETCHED
            transcript = DatabaseSnapshot(transaction, self._thread_key, header, self._cursors, prefetched)
            return await read(await self._create_snapshot(transaction, transcript, since))

        return await self._database.read(read_in_transaction)

    async def read_delta(
        self,
        since: ThreadHeader,
        checkpoints_key: MetadataKey,
        calibration_key: MetadataKey,
        since_leaf_id: str | None = None,
    ) -> ThreadDelta | None:
        parameters = self._build_delta_parameters(since, checkpoints_key, calibration_key)
        return self._parse_delta(since, await fetch_with_media(self._database, SELECT_DELTA, parameters, -1))

    async def require_intact(self, since: ThreadHeader) -> None:
        header = await self._read_header(self._database)
        # A prune destroys only messages that a rewrite has taken out of the transcript.
        may_be_pruned = len(self._prune_counts) > 1 and header.rewritten != since.rewritten
        if may_be_pruned or (header.incarnation, header.erased) != (since.incarnation, since.erased):
            raise ContentDestroyed(self._thread_key["thread_id"])

    async def update_metadata(
        self,
        since: ThreadHeader,
        changes: MetadataChanges,
        is_still_valid: Callable[[DatabaseSnapshot], Coroutine[Any, Any, bool]] | None = None,
    ) -> UpdatedEntries | None:
        async def write_changes(transaction: Transaction) -> UpdatedEntries | None:
            header = await lock_header(transaction, self._thread_key)
            if header is MISSING_HEADER or header.incarnation != since.incarnation:
                return None
            if is_still_valid and not await self._has_only_appends(transaction, since, header):
                snapshot = DatabaseSnapshot(transaction, self._thread_key, header, {})
                if not await is_still_valid(snapshot):
                    return None
            return await apply_changes(transaction, self._thread_key, changes)

        return await self._database.write(write_changes)

    def _build_delta_parameters(
        self, since: ThreadHeader, checkpoints_key: MetadataKey, calibration_key: MetadataKey
    ) -> dict[str, Any]:
        return {
            **self._thread_key,
            "after": since.last_position,
            "rewritten": since.rewritten,
            **build_entry_parameters(checkpoints_key, calibration_key),
        }

    def _parse_delta(self, since: ThreadHeader, rows: Rows) -> ThreadDelta | None:
        header = self._observe_header(rows)
        if not rows or not has_only_appends(since, header):
            return None
        checkpoints_version, calibration, first_id = rows[0][_DELTA_ENTRIES_OFFSET : _DELTA_ROW_OFFSET + 1]
        # With no new message, the outer join returns one row whose message columns are NULL.
        new_rows = [] if first_id is None else [row[_DELTA_ROW_OFFSET:] for row in rows]
        return ThreadDelta(header, new_rows, checkpoints_version, decode_or_none(calibration))

    async def _create_snapshot(
        self, transaction: Transaction, transcript: DatabaseSnapshot, since: ThreadHeader | None
    ) -> Any:
        if since is not None and not has_only_appends(since, transcript.header):
            raise ThreadRewritten
        return transcript

    async def _has_only_appends(
        self, transaction: Transaction, since: ThreadHeader, header: ThreadHeader
    ) -> bool:
        return has_only_appends(since, header)

    async def _read_header(self, reader: Reader) -> ThreadHeader:
        return self._observe_header(
            await reader.run_statement(_SELECT_HEADER_AND_PRUNE_COUNT, self._thread_key)
        )

    def _observe_header(self, rows: Rows) -> ThreadHeader:
        """Return the header that starts the first of `rows`, after updating the caches with it."""
        header = ThreadHeader._make(rows[0][:_PRUNE_COUNT_OFFSET]) if rows else MISSING_HEADER
        prune_count = (rows[0][_PRUNE_COUNT_OFFSET] or 0) if rows else 0
        self._prune_counts.add(prune_count)
        observe_thread(self._address, header.incarnation, header.erased, prune_count)
        self._thread_cache.set_header(self._address, header)
        return header
