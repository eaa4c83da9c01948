"""The thread header: the columns of a thread's row that hold its revision, totals and prefix hash.

The row's lock serializes the writes to a thread. `ThreadCache` keeps recently seen headers in memory.
"""

import secrets
from typing import NamedTuple, TypedDict

from sqlalchemy import select, update
from sqlalchemy.dialects.postgresql import insert

from threadstore.cache import LRUCache
from threadstore.database.expressions import ChangeStamp
from threadstore.database.protocol import Reader, Rows, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import threads
from threadstore.errors import Conflict, CorruptData
from threadstore.messages.serialization import format_prefix_hash
from threadstore.storage.revision_tokens import matches_revision
from threadstore.timestamps import get_current_microseconds

type ThreadAddress = tuple[str, str, str]
"""The database name, the owner and the thread id, which identify a thread within a process."""

_MAX_CACHED_HEADERS = 4096
_MAX_CACHED_IDS = 100_000


class ThreadKey(TypedDict):
    """The first two columns of every primary key, as statement parameters."""

    owner: str
    thread_id: str


class ThreadHeader(NamedTuple):
    """The state of a thread at one revision. The field names are column names."""

    incarnation: int
    """A random number that distinguishes this thread from a deleted one with the same id."""
    revision: int
    rewritten: int
    """The latest revision that was not an append, or 0."""
    message_count: int
    tokens: int
    prefix_hash: str
    last_position: int
    """The highest position ever used."""
    created_at: int
    updated_at: int
    erased: int = 0
    """The latest revision that erased a message, or 0."""
    branched: int = 0
    """The latest revision that wrote a branch or node row, or 0."""

    @property
    def prefix(self) -> int:
        """`prefix_hash` as an integer."""
        try:
            return int(self.prefix_hash, 16)
        except ValueError:
            raise CorruptData(
                f"A thread's prefix_hash is corrupt: {self.prefix_hash!r:.40} is not hexadecimal. "
                "Run `threadstore verify --repair`."
            ) from None

    def apply_changes(
        self,
        *,
        message_delta: int,
        token_delta: int,
        prefix: int,
        updated_at: int,
        last_position: int | None = None,
        is_rewrite: bool = False,
        is_branched: bool = False,
    ) -> ThreadHeader:
        """Return the header of the next revision.

        `message_delta` and `token_delta` are added to the totals. `prefix` is the prefix hash of the whole
        new transcript. `last_position` is the highest position written, and the header's never decreases.
        `is_rewrite` is true for every write other than an append, and `is_branched` for one that writes
        branch or node rows.
        """
        revision = self.revision + 1
        if last_position is None or last_position < self.last_position:
            last_position = self.last_position
        return ThreadHeader(
            incarnation=self.incarnation,
            revision=revision,
            rewritten=revision if is_rewrite else self.rewritten,
            message_count=self.message_count + message_delta,
            tokens=self.tokens + token_delta,
            prefix_hash=format_prefix_hash(prefix),
            last_position=last_position,
            created_at=self.created_at,
            updated_at=updated_at,
            erased=self.erased,
            branched=revision if is_branched else self.branched,
        )


MISSING_HEADER = ThreadHeader(0, 0, 0, 0, 0, format_prefix_hash(0), 0, 0, 0)
"""The header of a thread that does not exist. Compare with `is`."""

HEADER_COLUMNS = [threads.c[name] for name in ThreadHeader._fields]
ORIGIN_COLUMNS = [
    select(threads.c[name]).where(match_thread(threads)).scalar_subquery()
    for name in ("incarnation", "revision")
]
"""Selected with each message, so that reading part of a thread takes one statement."""

# SQLite rewrites the entry of each index that has an assigned column, even if its value is unchanged.
_MUTABLE_FIELDS = [name for name in ThreadHeader._fields if name not in ("incarnation", "created_at")]
UPDATE_HEADER = (
    update(threads)
    .where(match_thread(threads))
    .values({name: bind_parameter(name) for name in _MUTABLE_FIELDS})
    .values(change_stamp=ChangeStamp())
)
_SELECT_HEADER = select(*HEADER_COLUMNS).where(match_thread(threads))
# FOR NO KEY UPDATE does not wait for a transaction that has inserted a row with a foreign key to the thread.
_LOCK_HEADER = _SELECT_HEADER.with_for_update(key_share=True)
_TRY_LOCK_HEADER = _SELECT_HEADER.with_for_update(key_share=True, skip_locked=True)
_INSERT_HEADER = (
    insert(threads)
    .values({name: bind_parameter(name) for name in ("owner", "thread_id", *ThreadHeader._fields)})
    .on_conflict_do_nothing()
    .returning(threads.c.revision)
)
_SELECT_PRUNED_REVISION = select(threads.c.pruned).where(match_thread(threads))


def _decode_header(rows: Rows) -> ThreadHeader:
    return ThreadHeader._make(rows[0]) if rows else MISSING_HEADER


async def read_header(reader: Reader, thread_key: ThreadKey) -> ThreadHeader:
    return _decode_header(await reader.run_statement(_SELECT_HEADER, thread_key))


async def lock_header(
    transaction: Transaction, thread_key: ThreadKey, *, create: bool = False
) -> ThreadHeader:
    """Lock the thread's row until the transaction ends, and return its header. Every write starts here.

    For a missing thread, this creates the row if `create` is true, and otherwise locks nothing.
    """
    while True:
        header = _decode_header(await transaction.run_statement(_LOCK_HEADER, thread_key))
        if header is not MISSING_HEADER or not create:
            return header
        await create_header(transaction, thread_key)


async def try_lock_header(transaction: Transaction, thread_key: ThreadKey) -> ThreadHeader:
    """Lock the thread's row without waiting. Return `MISSING_HEADER` if it is missing or already locked.

    A transaction that holds other threads' locks uses this to avoid deadlock.
    """
    return _decode_header(await transaction.run_statement(_TRY_LOCK_HEADER, thread_key))


def build_initial_header(created_at: int) -> ThreadHeader:
    """Return the header of an empty thread at revision 0, with a new incarnation."""
    return MISSING_HEADER._replace(
        incarnation=secrets.randbits(52) + 1, created_at=created_at, updated_at=created_at
    )


async def create_header(transaction: Transaction, thread_key: ThreadKey) -> ThreadHeader | None:
    """Insert the thread's row and return its header, or None if the thread already exists."""
    header = build_initial_header(get_current_microseconds())
    inserted_rows = await transaction.run_statement(_INSERT_HEADER, {**thread_key, **header._asdict()})
    return header if inserted_rows else None


async def read_earliest_revision(transaction: Transaction, thread_key: ThreadKey) -> int:
    """Return the earliest revision that has not been pruned.

    This is not a header field: pruning creates no revision, so a cached header would write back an old value.
    """
    for (revision,) in await transaction.run_statement(_SELECT_PRUNED_REVISION, thread_key):
        return int(revision)
    return 0


def require_revision(thread_key: ThreadKey, header: ThreadHeader, expected_revision: int | None) -> None:
    """Raise `Conflict` if `expected_revision` is given and differs from the header's revision."""
    if expected_revision is not None and not matches_revision(
        expected_revision, header.revision, header.incarnation
    ):
        raise build_stale_write_error(thread_key, header, expected_revision)


def build_stale_write_error(
    thread_key: ThreadKey,
    header: ThreadHeader,
    base_revision: int,
    detail: str = "",
    *,
    operation: str = "write",
) -> Conflict:
    return Conflict(
        f"Thread {thread_key['thread_id']!r} is at revision {header.revision}, but this {operation} was "
        f"based on {base_revision}{f', and {detail}' if detail else ''}. "
        "Load it again and reapply the change."
    )


class SavedIds(NamedTuple):
    """A thread's header and message ids after its last save in this process."""

    header: ThreadHeader
    ids: tuple[str, ...]


class ThreadCache:
    """One store's cache of recently used threads. A write checks a cached value against the database."""

    def __init__(self, database_kind: str) -> None:
        # A cached header saves network round trips, and SQLite has none.
        self._headers: LRUCache[ThreadAddress, ThreadHeader] | None = (
            LRUCache(_MAX_CACHED_HEADERS) if database_kind == "postgresql" else None
        )
        self.saved_ids: LRUCache[ThreadAddress, SavedIds] = LRUCache(
            _MAX_CACHED_IDS, lambda saved: len(saved.ids) + 10
        )

    def get_header(self, address: ThreadAddress) -> ThreadHeader | None:
        return None if self._headers is None else self._headers.get(address)

    def set_header(self, address: ThreadAddress, header: ThreadHeader) -> None:
        if self._headers is not None:
            self._headers.put(address, header)
