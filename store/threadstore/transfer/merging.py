"""Merge a batch of imported items into the store: detect conflicts, and insert the new rows in bulk."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import batched, islice
from operator import itemgetter
from typing import Literal, NamedTuple

from sqlalchemy import BigInteger, Table, literal_column, select, union_all

from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, UnnestList, bind_parameter, match_thread
from threadstore.database.tables import branches, messages, metadata, superseded, threads
from threadstore.messages.diff import POSITION_GAP
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash
from threadstore.storage.attachments import insert_message_rows, mark_long_body
from threadstore.storage.changes.log import read_change_stamp
from threadstore.storage.headers import (
    MISSING_HEADER,
    ThreadHeader,
    ThreadKey,
    build_initial_header,
    lock_header,
    read_header,
    try_lock_header,
)
from threadstore.storage.metadata import read_entry
from threadstore.storage.usage import insert_usage
from threadstore.storage.writes import commit_changes
from threadstore.timestamps import get_current_microseconds
from threadstore.transfer.archive import ArchivedMetadata, ArchivedThread, ArchivedUsage
from threadstore.transfer.erasures import MissedErasures
from threadstore.transfer.readers import ImportItem
from threadstore.transfer.records import CHILD_RECORD_TYPES, THREAD_RECORD
from threadstore.transfer.staging import (
    KEY_COLUMN_COUNT,
    ROW_OVERHEAD_BYTES,
    SPOOL_CHUNK_BYTES,
    RowValues,
    StagedConversation,
)
from threadstore.transfer.tree_merging import insert_branches, merge_tree
from threadstore.validation import MAX_INT64

type KeyedItem = tuple[ThreadKey, ImportItem]

_MAX_BUFFERED_BYTES = 2 * SPOOL_CHUNK_BYTES

# One index lookup per id. With an IN list and no statistics, PostgreSQL would scan all the owner's threads.
_REQUESTED_ID = UnnestList(bind_parameter("ids")).table_valued("value", name="value").c.value
_SELECT_PREFIX_HASHES = select(
    _REQUESTED_ID,
    select(threads.c.prefix_hash)
    .where(threads.c.owner == bind_parameter("owner"), threads.c.thread_id == _REQUESTED_ID)
    .scalar_subquery(),
)
_SELECT_VERSIONS = (
    select(messages.c.position, messages.c.version)
    .where(match_thread(messages), messages.c.position > bind_parameter("after", BigInteger))
    .order_by(messages.c.position)
    .limit(literal_column("5000"))
)
_SELECT_VERSIONS_BY_ID = union_all(
    *(
        select(table.c.id, table.c.version).where(
            match_thread(table), InList(table.c.id, bind_parameter("ids"))
        )
        for table in (messages, branches, superseded)
    )
)
_ID_BATCH_SIZE = 5000


class MergeResult(NamedTuple):
    status: Literal["created", "extended", "unchanged", "conflict", "metadata", "locked"]
    """`metadata` is an owner's entry or usage, added or already stored. `locked` must be retried."""
    message_count: int = 0
    """The number of messages added."""
    reason: str = ""
    """The description of a conflict."""
    inactive_count: int = 0
    erased_count: int = 0


class _InsertBuffer:
    """Collects rows across threads, so that a batch needs only a few statements per table."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._rows_by_table: dict[Table, list[RowValues]] = defaultdict(list)
        self._size_bytes = 0
        self.branched_threads: list[tuple[ThreadKey, ThreadHeader, StagedConversation]] = []
        """The created threads whose inactive messages are inserted after the last flush."""

    async def add_rows(self, table: Table, key: ThreadKey, rows: Iterable[RowValues]) -> None:
        key_values = (key["owner"], key["thread_id"])
        for row in rows:
            self._rows_by_table[table].append(key_values + row)
            # A table's last columns are its body or value, and its fields.
            self._size_bytes += ROW_OVERHEAD_BYTES + sum(
                [len(text) for text in row[-2:] if type(text) is str]
            )
            if self._size_bytes > _MAX_BUFFERED_BYTES:
                await self.flush()

    async def flush(self) -> None:
        # Thread rows are inserted first, because they are the locks that other writers wait for.
        if thread_rows := self._rows_by_table.pop(threads, None):
            # Two imports that create the same threads in different orders would deadlock.
            thread_rows.sort(key=itemgetter(slice(KEY_COLUMN_COUNT)))
            stamp = await read_change_stamp(self._transaction)
            index = threads.c.keys().index("change_stamp")
            stamped_rows = [(*row[:index], stamp, *row[index + 1 :]) for row in thread_rows]
            await self._transaction.insert(threads, stamped_rows)
        for table in list(self._rows_by_table):
            rows = self._rows_by_table.pop(table)
            if table in (messages, branches, superseded):
                await insert_message_rows(
                    self._transaction, table, [(*row[:-1], mark_long_body(row[-1])) for row in rows]
                )
            else:
                await self._transaction.insert(table, rows)
        self._size_bytes = 0


async def merge_batch(
    transaction: Transaction, database_kind: str, items: list[KeyedItem], erasures: MissedErasures
) -> list[MergeResult]:
    """Merge `items` into the store, and return one result per item.

    Only a batch of one item waits for a thread's lock. A larger batch reports the thread as `locked`,
    because waiting while holding other threads' locks could deadlock with an erase.
    """
    stored_hashes = await _read_prefix_hashes(transaction, [key for key, _ in items])
    inserts = _InsertBuffer(transaction)
    can_wait = len(items) == 1
    acquire_header = lock_header if can_wait else try_lock_header
    results = []
    for key, item in items:
        stored_hash = stored_hashes[key["owner"], key["thread_id"]]
        if isinstance(item, ArchivedMetadata):
            result = await _merge_metadata(transaction, inserts, item)
        elif isinstance(item, ArchivedUsage):
            await insert_usage(transaction, key, item.record)
            result = MergeResult("metadata")
        elif (
            isinstance(item, StagedConversation)
            and stored_hash == format_prefix_hash(item.prefix_hash)
            and not item.inactive_rows.row_count
        ):
            result = MergeResult("unchanged")
        elif stored_hash is None:
            is_ready = await _lock_parent(transaction, item, can_wait=can_wait)
            result = await _create_thread(inserts, key, item) if is_ready else MergeResult("locked")
        elif (header := await acquire_header(transaction, key)) is MISSING_HEADER:
            # The thread was deleted after its hash was read, or try_lock_header found it locked.
            result = await _create_thread(inserts, key, item) if can_wait else MergeResult("locked")
        elif isinstance(item, ArchivedThread):
            result = await _compare_archived_thread(transaction, header, item)
        elif item.is_tree:
            result = await _extend_tree(transaction, key, header, item)
        else:
            result = await _extend_thread(transaction, inserts, key, header, item)
        results.append(result)
    await inserts.flush()
    for branched_thread in inserts.branched_threads:
        await insert_branches(transaction, *branched_thread)
    created_threads = {
        index: item
        for index, (_, item) in enumerate(items)
        if isinstance(item, ArchivedThread) and results[index].status == "created"
    }
    erased_counts = await erasures.apply(transaction, database_kind, list(created_threads.values()))
    for index, erased_count in zip(created_threads, erased_counts, strict=True):
        results[index] = results[index]._replace(erased_count=erased_count)
    return results


async def _lock_parent(transaction: Transaction, item: ImportItem, *, can_wait: bool) -> bool:
    """Lock the stored parent of a fork, if there is one. Return False if another writer has its lock.

    A concurrent erase then either commits its tombstones first, or finds the fork.
    """
    if not isinstance(item, ArchivedThread) or item.parent_id is None:
        return True
    key = ThreadKey(owner=item.key["owner"], thread_id=item.parent_id)
    if can_wait:
        await lock_header(transaction, key)
        return True
    is_acquired = await try_lock_header(transaction, key) is not MISSING_HEADER
    return is_acquired or await read_header(transaction, key) is MISSING_HEADER


async def _read_prefix_hashes(
    transaction: Transaction, keys: list[ThreadKey]
) -> dict[tuple[str, str], str | None]:
    """Return the stored prefix hash by (owner, thread id). A thread that does not exist maps to None."""
    ids_by_owner = defaultdict(list)
    for key in keys:
        ids_by_owner[key["owner"]].append(key["thread_id"])
    return {
        (owner, thread_id): prefix_hash
        for owner, ids in ids_by_owner.items()
        for thread_id, prefix_hash in await transaction.run_statement(
            _SELECT_PREFIX_HASHES, {"owner": owner, "ids": ids}
        )
    }


async def _merge_metadata(
    transaction: Transaction, inserts: _InsertBuffer, entry: ArchivedMetadata
) -> MergeResult:
    stored = await read_entry(transaction, entry.key, entry.namespace, entry.entry_key)
    if stored.version is None:
        row = (entry.namespace, entry.entry_key, entry.version, entry.value)
        await inserts.add_rows(metadata, entry.key, [row])
    elif stored.version != entry.version:
        subject = f"metadata ({entry.namespace!r}, {entry.entry_key!r})"
        return _build_conflict(entry.location, entry.key, "another value", subject)
    return MergeResult("metadata")


async def _create_thread(
    inserts: _InsertBuffer, key: ThreadKey, item: StagedConversation | ArchivedThread
) -> MergeResult:
    if isinstance(item, ArchivedThread):
        # The archive omits the search index state. NULL means not indexed.
        values = dict(zip(THREAD_RECORD.column_names, item.row, strict=True))
        await inserts.add_rows(threads, key, [tuple(map(values.get, threads.c.keys()[KEY_COLUMN_COUNT:]))])
        for record_type, rows in item.child_rows.items():
            await inserts.add_rows(record_type.table, key, rows)
        branch_rows = item.child_rows.get(CHILD_RECORD_TYPES["branch"])
        inactive_count = branch_rows.row_count if branch_rows else 0
        return MergeResult("created", item.header.message_count, inactive_count=inactive_count)
    header = build_initial_header(item.created_us)
    if item.message_count:
        header = header.apply_changes(
            message_delta=item.message_count,
            token_delta=item.token_count,
            prefix=item.prefix_hash,
            last_position=item.last_position,
            updated_at=item.updated_us,
        )
    if item.inactive_rows.row_count:
        header = header.apply_changes(
            message_delta=0,
            token_delta=0,
            prefix=item.prefix_hash,
            last_position=item.last_position,
            updated_at=item.updated_us,
            is_branched=True,
        )
        inserts.branched_threads.append((key, header, item))
    values = {**header._asdict(), "pruned": 0, "title": item.title, "fields": item.fields}
    await inserts.add_rows(threads, key, [tuple(map(values.get, threads.c.keys()[KEY_COLUMN_COUNT:]))])
    await inserts.add_rows(messages, key, item.rows)
    return MergeResult("created", item.message_count, inactive_count=item.inactive_rows.row_count)


async def _compare_archived_thread(
    transaction: Transaction, header: ThreadHeader, thread: ArchivedThread
) -> MergeResult:
    """Return `unchanged` if the stored thread equals or continues `thread`, and otherwise `conflict`."""
    archived = thread.header
    if not await _has_prefix(transaction, thread.key, header, archived.message_count, archived.prefix):
        return _build_conflict(thread.location, thread.key, "other messages")
    if header.created_at != archived.created_at or header.revision < archived.revision:
        return _build_conflict(thread.location, thread.key, "these messages with another history")
    inactive_versions = ((row["id"], row["version"]) for row in thread.iterate_rows(branches))
    for versions in batched(inactive_versions, _ID_BATCH_SIZE, strict=False):
        params = {**thread.key, "ids": [message_id for message_id, _ in versions]}
        stored_rows = await transaction.run_statement(_SELECT_VERSIONS_BY_ID, params)
        if not set(versions) <= set(map(tuple, stored_rows)):
            return _build_conflict(thread.location, thread.key, "these messages with other branches")
    return MergeResult("unchanged")


async def _extend_tree(
    transaction: Transaction, key: ThreadKey, header: ThreadHeader, conversation: StagedConversation
) -> MergeResult:
    added = await merge_tree(transaction, key, header, conversation)
    if added is None:
        return _build_conflict(conversation.location, key, "other messages")
    return MergeResult("extended" if any(added) else "unchanged", added.active, inactive_count=added.inactive)


async def _extend_thread(
    transaction: Transaction,
    inserts: _InsertBuffer,
    key: ThreadKey,
    header: ThreadHeader,
    conversation: StagedConversation,
) -> MergeResult:
    """Append the rest of `conversation` if the stored thread is a prefix of it that has only had appends."""
    if await _has_prefix(transaction, key, header, conversation.message_count, conversation.prefix_hash):
        return MergeResult("unchanged")
    rows = conversation.iterate_rows()
    overlap_hash = compute_prefix_hash(row.version for row in islice(rows, header.message_count))
    added_count = conversation.message_count - header.message_count
    # After a rewrite or an erase, the missing messages may have been removed deliberately. In a thread with
    # branches, they may be inactive.
    is_append_only = not (header.rewritten or header.erased or header.branched)
    if overlap_hash != header.prefix or added_count <= 0 or not is_append_only:
        return _build_conflict(conversation.location, key, "other messages")
    added_tokens, position = 0, header.last_position
    for row in rows:
        added_tokens += row.tokens
        position += POSITION_GAP
        new_row = row._replace(position=position, revision=header.revision + 1)
        await inserts.add_rows(messages, key, [new_row[KEY_COLUMN_COUNT:]])
    new_header = header.apply_changes(
        message_delta=added_count,
        token_delta=added_tokens,
        prefix=conversation.prefix_hash,
        last_position=position,
        updated_at=get_current_microseconds(),
    )
    await commit_changes(transaction, key, new_header, [])
    return MergeResult("extended", added_count)


async def _has_prefix(
    transaction: Transaction, key: ThreadKey, header: ThreadHeader, message_count: int, prefix_hash: int
) -> bool:
    """Return True if the first `message_count` stored messages have the hash `prefix_hash`."""
    if message_count >= header.message_count:
        return message_count == header.message_count and format_prefix_hash(prefix_hash) == header.prefix_hash
    stored_hash, row_count, last_position = 0, 0, -MAX_INT64
    while row_count < message_count:
        rows = await transaction.run_statement(_SELECT_VERSIONS, {**key, "after": last_position})
        if not rows:
            break
        versions = (version for _, version in rows[: message_count - row_count])
        stored_hash += compute_prefix_hash(versions, row_count)
        row_count += len(rows)
        last_position, _ = rows[-1]
    return format_prefix_hash(stored_hash) == format_prefix_hash(prefix_hash)


def _build_conflict(
    location: str, key: ThreadKey, stored_content: str, subject: str | None = None
) -> MergeResult:
    """Describe the conflict of `subject`, by default the thread `key`. `import --json` prints the text."""
    subject = subject or f"thread {key['thread_id']!r}"
    owner_suffix = f" of {key['owner']!r}" if key["owner"] else ""
    return MergeResult(
        "conflict",
        reason=f"{location}: {subject}{owner_suffix} already holds {stored_content}, so it was left alone. "
        "Delete it first, or import under another owner.",
    )
