"""Delete a thread, and clear deleted text from the database's files.

Other writes keep what they replace. Only this module, `erasure` and `retention` destroy stored messages.
"""

from datetime import timedelta

from sqlalchemy import delete, literal_column, select
from sqlalchemy.dialects.postgresql import insert
from xxhash import xxh3_128_hexdigest

from threadstore.database import tables
from threadstore.database.protocol import Database, Reader, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables.attachments import attachments_table
from threadstore.storage import search
from threadstore.storage.erasure.cross_thread import read_quoted_messages
from threadstore.storage.erasure.erase import redact_other_threads
from threadstore.storage.erasure.lineage import detach_thread
from threadstore.storage.headers import MISSING_HEADER, ThreadKey, lock_header
from threadstore.storage.openings import read_opening_keys
from threadstore.storage.runs.cleanup import delete_runs
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import MAX_INT64

_MARKER_LIFETIME_MICROSECONDS = timedelta(days=365) // timedelta(microseconds=1)
_MAX_EXPIRED_MARKERS_PER_DELETE = 8
"""Above 1, so that deletions remove expired markers faster than they add markers."""

_DELETE_THREAD_ROWS = [
    delete(table).where(match_thread(table))
    for table in (
        tables.messages,
        tables.branches,
        tables.nodes,
        tables.superseded,
        tables.drafts,
        attachments_table,
        tables.tombstones,
        tables.metadata,
        tables.threads,
    )
]

_markers = tables.deleted_threads
_UPSERT_MARKER = (
    insert(_markers)
    .values({column: bind_parameter(column.name) for column in _markers.c})
    .on_conflict_do_update(
        index_elements=_markers.primary_key, set_={"deleted_at": bind_parameter("deleted_at")}
    )
)
_SELECT_MARKER = select(_markers.c.deleted_at).where(match_thread(_markers))
_LOCK_MARKER = _SELECT_MARKER.with_for_update(read=True, key_share=True)
# This covers every owner, because an owner that has only markers is not listed, and so is never pruned.
_LOCK_EXPIRED_MARKERS = (
    select(_markers.c.owner, _markers.c.thread_id)
    .where(_markers.c.deleted_at < bind_parameter("cutoff"))
    .order_by(_markers.c.deleted_at)
    .limit(literal_column(str(_MAX_EXPIRED_MARKERS_PER_DELETE)))
    .with_for_update(skip_locked=True)
)
_DELETE_MARKER = delete(_markers).where(match_thread(_markers))
_DELETE_OWNER_MARKERS = delete(_markers).where(_markers.c.owner == bind_parameter("owner"))


async def delete_thread(
    transaction: Transaction, thread_key: ThreadKey, database_kind: str, cutoff: int = MAX_INT64
) -> bool:
    """Delete a thread if its last write was before `cutoff`. Return True if it was deleted."""
    header = await lock_header(transaction, thread_key)
    if header is MISSING_HEADER or header.updated_at >= cutoff:
        return False
    await detach_thread(transaction, thread_key)
    opening_keys = await read_opening_keys(transaction, thread_key, header)
    quoted_messages = await read_quoted_messages(transaction, thread_key)
    await delete_runs(transaction, thread_key)
    for statement in _DELETE_THREAD_ROWS:
        await transaction.run_statement(statement, thread_key)
    for marker_key in (thread_key, *opening_keys):
        await _write_marker(transaction, marker_key)
    await redact_other_threads(transaction, database_kind, thread_key["owner"], quoted_messages)
    # This is last because it blocks the owner's other searches and deletes until the commit.
    await search.delete_thread_index(transaction, database_kind, thread_key)
    return True


def _build_marker_key(thread_key: ThreadKey) -> ThreadKey:
    return ThreadKey(
        owner=thread_key["owner"], thread_id=xxh3_128_hexdigest(thread_key["thread_id"].encode())
    )


async def _write_marker(transaction: Transaction, thread_key: ThreadKey) -> None:
    """Record the deletion: nothing else distinguishes a stale client's history from a new conversation."""
    now = get_current_microseconds()
    await transaction.run_statement(_UPSERT_MARKER, {**_build_marker_key(thread_key), "deleted_at": now})
    cutoff = now - _MARKER_LIFETIME_MICROSECONDS
    for owner, id_hash in await transaction.run_statement(_LOCK_EXPIRED_MARKERS, {"cutoff": cutoff}):
        await transaction.run_statement(_DELETE_MARKER, ThreadKey(owner=owner, thread_id=id_hash))


async def has_deletion_marker(reader: Reader, thread_key: ThreadKey) -> bool:
    rows = await reader.run_statement(_SELECT_MARKER, _build_marker_key(thread_key))
    cutoff = get_current_microseconds() - _MARKER_LIFETIME_MICROSECONDS
    return any(deleted_at >= cutoff for (deleted_at,) in rows)


async def lock_deletion_marker(transaction: Transaction, thread_key: ThreadKey) -> bool:
    """Return True if the thread has a marker, which `delete_all` then cannot delete until the commit."""
    return bool(await transaction.run_statement(_LOCK_MARKER, _build_marker_key(thread_key)))


async def delete_owner_markers(database: Database, owner: str) -> None:
    await database.write(
        lambda transaction: transaction.run_statement(_DELETE_OWNER_MARKERS, {"owner": owner})
    )


async def scrub_database(database: Database) -> None:
    """Clear the copies of deleted text that remain in the full-text index and the database's files."""
    await search.scrub_index(database)
    await database.scrub()
