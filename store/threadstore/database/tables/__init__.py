"""The table definitions, from which migrations are drafted and statements are built.

Timestamps are microseconds since the Unix epoch.
"""

from sqlalchemy import BigInteger, Index, Table, Text, text
from sqlmodel import Field

# Importing a module adds its tables to `SCHEMA`.
from threadstore.database.tables import attachments, runs, search, usage  # noqa: F401
from threadstore.database.tables.base import IDENTIFIER, ThreadScopedModel

TABLE_PREFIX = "threadstore_"
SEARCH_TABLE_PREFIX = "threadstore_search_"
"""The search tables are derived from the messages, so a repair can rebuild them."""
VERSION_TABLE = "threadstore_version"
FULLTEXT_INDEX = "threadstore_search_fts"
"""An FTS5 table on SQLite, and a GIN index on PostgreSQL. Only a migration declares it."""
DERIVED_COLUMNS = (
    "search_revision",
    "search_position",
    "search_branch_position",
    "prune_count",
    "change_stamp",
)
"""The derived columns outside the search tables. An export omits them, and a downgrade may drop them."""
ROOT_ID = ""
"""The `parent_id` of a message that has no parent."""


LISTED = text("message_count >= 0")
"""Always true. Only statements that include it can use the activity index, so lookups by id never do."""
LISTED_BY_CREATION = text("incarnation_id >= 0")
"""`LISTED` for the creation index. Without statistics, PostgreSQL would confuse the two indexes."""
_IS_FORK = text("forked_from IS NOT NULL")
# Two partial indexes, so that on SQLite an append writes to neither until its thread has been searched.
NEVER_INDEXED = text("search_revision IS NULL")
INDEX_OUTDATED = text("search_revision <> revision")


class ThreadModel(ThreadScopedModel, table=True):
    """The header of a thread, which a write locks before it changes the thread's other rows."""

    __tablename__ = "threadstore_threads"
    __table_args__ = (
        Index("threadstore_threads_stamp", "change_stamp"),
        Index(
            "threadstore_threads_activity",
            *("owner", "updated_at", "thread_id"),
            sqlite_where=LISTED,
            postgresql_where=LISTED,
        ),
        Index(
            "threadstore_threads_creation",
            *("owner", "created_at", "thread_id"),
            sqlite_where=LISTED_BY_CREATION,
            postgresql_where=LISTED_BY_CREATION,
        ),
        Index(
            "threadstore_threads_forks",
            "owner",
            "forked_from",
            sqlite_where=_IS_FORK,
            postgresql_where=_IS_FORK,
        ),
        *(
            Index(f"threadstore_search_{name}", "owner", sqlite_where=where, postgresql_where=where)
            for name, where in (("unindexed", NEVER_INDEXED), ("outdated", INDEX_OUTDATED))
        ),
    )

    # The column has another name in SQL, so that a running 0.1.0 process cannot use an upgraded database.
    incarnation: int = Field(
        sa_type=BigInteger, sa_column_kwargs={"name": "incarnation_id", "key": "incarnation"}
    )
    """A random number that distinguishes this thread from a deleted thread with the same id."""
    revision: int = Field(sa_type=BigInteger)
    rewritten: int = Field(sa_type=BigInteger)
    """The last revision that did more than append."""
    message_count: int = Field(sa_type=BigInteger)
    tokens: int = Field(sa_type=BigInteger)
    prefix_hash: str = Field(sa_type=Text)
    last_position: int = Field(sa_type=BigInteger)
    """The highest position ever used."""
    created_at: int = Field(sa_type=BigInteger)
    updated_at: int = Field(sa_type=BigInteger)
    erased: int = Field(sa_type=BigInteger, sa_column_kwargs={"server_default": text("0")})
    """The last revision that wrote a tombstone. While it is 0, writes skip the tombstone lookup."""
    pruned: int = Field(sa_type=BigInteger, sa_column_kwargs={"server_default": text("0")})
    """The earliest revision that can still be loaded."""
    forked_from: str | None = Field(sa_type=IDENTIFIER)
    """The id of the nearest ancestor thread that still exists."""
    title: str | None = Field(sa_type=Text)
    fields: str | None = Field(sa_type=Text)
    search_revision: int | None = Field(sa_type=BigInteger)
    """The revision for which the search index is complete, or -1 while segments are missing."""
    branched: int = Field(sa_type=BigInteger, sa_column_kwargs={"server_default": text("0")})
    """The last revision that wrote a branch or node row. While it is 0, writes skip those tables."""
    search_position: int | None = Field(sa_type=BigInteger)
    """A lower bound on the positions that were rewritten since the last indexing, or None if unknown."""
    search_branch_position: int | None = Field(sa_type=BigInteger)
    """The lowest `sequence` of a branch row that changed since the last indexing, or None if none did."""
    prune_count: int | None = Field(sa_type=BigInteger)
    """How often rows were pruned. A prune creates no revision, so other processes' caches compare this."""
    change_stamp: int | None = Field(sa_type=BigInteger)
    """The `ChangeStamp` of the last write, by which watchers find it."""


class MessageModel(ThreadScopedModel, table=True):
    """The current version of a message."""

    __tablename__ = "threadstore_messages"
    __table_args__ = (
        # The condition is always true. It stops PostgreSQL, when it has no statistics, from reading
        # a whole thread through this index to find a position.
        Index(
            "threadstore_messages_id",
            *("owner", "thread_id", "id"),
            unique=True,
            postgresql_where=text("id IS NOT NULL"),
        ),
        Index(
            "threadstore_messages_pinned",
            *("owner", "thread_id", "position"),
            sqlite_where=text("pinned = 1"),
            postgresql_where=text("pinned"),
        ),
    )

    position: int = Field(primary_key=True, sa_type=BigInteger)
    id: str = Field(sa_type=IDENTIFIER)
    version: str = Field(sa_type=Text)
    revision: int = Field(sa_type=BigInteger)
    """The revision that wrote this row."""
    role: str = Field(sa_type=Text)
    tokens: int = Field(sa_type=BigInteger)
    pinned: bool
    created_at: int = Field(sa_type=BigInteger)
    fields: str | None = Field(sa_type=Text)
    # Last, so that SQLite reads the other columns without traversing a large body's overflow pages.
    body: str = Field(sa_type=Text)


class BranchModel(ThreadScopedModel, table=True):
    """An inactive message: one that is in the thread's tree, but not in its transcript."""

    __tablename__ = "threadstore_branches"
    __table_args__ = (
        # The conditions are always true. They stop PostgreSQL from using these indexes to find an id.
        Index(
            "threadstore_branches_sequence",
            *("owner", "thread_id", "sequence"),
            postgresql_where=text("sequence IS NOT NULL"),
        ),
        Index(
            "threadstore_branches_parent",
            *("owner", "thread_id", "parent_id", "last_active", "ordinal"),
            postgresql_where=text("parent_id IS NOT NULL"),
        ),
    )

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    parent_id: str = Field(sa_type=IDENTIFIER)
    """The id of an active or inactive message, or `ROOT_ID`."""
    ordinal: int = Field(sa_type=BigInteger)
    """The sort key among siblings: the position that was allocated when the message was first stored."""
    sequence: int = Field(sa_type=BigInteger)
    """The order in which the thread's branch rows were written, from 0. The search index is sorted by it."""
    version: str = Field(sa_type=Text)
    revision: int = Field(sa_type=BigInteger)
    """The revision that wrote this row, at the time `updated_at`."""
    updated_at: int = Field(sa_type=BigInteger)
    last_active: int = Field(sa_type=BigInteger)
    """The revision that moved the message out of the transcript, or 0 if it was never in it."""
    explicit: bool
    """False if only `save` or `restore` has displaced the message."""
    hidden_by: int = Field(sa_type=BigInteger)
    """The revision of the rewind that removed an ancestor, or 0 if the message is visible."""
    former_parents: str | None = Field(sa_type=Text)
    """One JSON line `[revision, id]` for each parent that was removed, oldest first, for `restore`."""
    role: str = Field(sa_type=Text)
    tokens: int = Field(sa_type=BigInteger)
    pinned: bool
    created_at: int = Field(sa_type=BigInteger)
    fields: str | None = Field(sa_type=Text)
    body: str = Field(sa_type=Text)


class NodeModel(ThreadScopedModel, table=True):
    """`ordinal` and `explicit` of a message with no branch row. The defaults are its position and False."""

    __tablename__ = "threadstore_nodes"

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    ordinal: int = Field(sa_type=BigInteger)
    explicit: bool


class SupersededModel(ThreadScopedModel, table=True):
    """A message row as it was from `revision` until `superseded_by`."""

    __tablename__ = "threadstore_superseded"

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    revision: int = Field(primary_key=True, sa_type=BigInteger)
    superseded_by: int = Field(sa_type=BigInteger)
    superseded_at: int = Field(sa_type=BigInteger)
    cause: str = Field(sa_type=Text)
    """`updated`, `moved`, `deleted`, `deactivated`, or `shifted` to free a position for an adjacent message.

    Two causes mark a row that was in no transcript: `inactive` records that a message was stored on an
    inactive branch, and `replaced` holds the earlier content of an inactive message.
    """
    position: int = Field(sa_type=BigInteger)
    version: str = Field(sa_type=Text)
    """Empty if the message's branch was pruned."""
    role: str = Field(sa_type=Text)
    tokens: int = Field(sa_type=BigInteger)
    pinned: bool
    created_at: int = Field(sa_type=BigInteger)
    fields: str | None = Field(sa_type=Text)
    body: str = Field(sa_type=Text)
    """Empty if another row with this id and version has the body."""


class DraftModel(ThreadScopedModel, table=True):
    """An unfinished message, which is not part of the transcript."""

    __tablename__ = "threadstore_drafts"

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    version: str = Field(sa_type=Text)
    created_at: int = Field(sa_type=BigInteger)
    fields: str | None = Field(sa_type=Text)
    body: str = Field(sa_type=Text)
    parent_id: str | None = Field(sa_type=IDENTIFIER)
    """The message that the draft continues. None in a row from before schema revision 0004."""
    former_parents: str | None = Field(sa_type=Text)
    """The parents that the draft lost to a removal, encoded as in the branches table."""


class TombstoneModel(ThreadScopedModel, table=True):
    """One version of an erased message, without its text."""

    __tablename__ = "threadstore_tombstones"

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    version: str = Field(primary_key=True, sa_type=IDENTIFIER)
    position: int = Field(sa_type=BigInteger)
    revision: int = Field(sa_type=BigInteger)
    """0 for an earlier copy of the message, under another id. Only that id is then rejected."""
    erased_at: int = Field(sa_type=BigInteger)
    follows: str = Field(sa_type=Text)
    """The version of the preceding message, or empty if there was none."""
    parent_id: str | None = Field(sa_type=IDENTIFIER)
    """The nearest ancestor that was not erased. None in a row from before schema revision 0004."""
    fingerprint: str | None = Field(sa_type=Text)
    """A hash that also matches a reformatted copy. None in a row from before schema revision 0004."""
    locations: str | None = Field(sa_type=Text)
    """One line `depth,first,previous` for each `Location` that the message had before it was erased."""


class DeletedAncestorModel(ThreadScopedModel, table=True):
    """A deleted thread from which this thread was forked, so that an erase there still reaches it."""

    __tablename__ = "threadstore_deleted_ancestors"
    __table_args__ = (Index("threadstore_deleted_ancestors_id", "owner", "ancestor_id"),)

    ancestor_id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    forked_at: int = Field(sa_type=BigInteger)


class DeletedThreadModel(ThreadScopedModel, table=True):
    """The expiring marker of a deletion. `thread_id` is a hash, because an id can contain personal data."""

    __tablename__ = "threadstore_deleted_threads"
    __table_args__ = (Index("threadstore_deleted_threads_expiry", "deleted_at"),)

    deleted_at: int = Field(sa_type=BigInteger)


class MetadataModel(ThreadScopedModel, table=True):
    """One metadata entry. `thread_id` is empty for an entry that belongs to no thread."""

    __tablename__ = "threadstore_metadata"

    namespace: str = Field(primary_key=True, sa_type=IDENTIFIER)
    key: str = Field(primary_key=True, sa_type=IDENTIFIER)
    version: str = Field(sa_type=Text)
    value: str = Field(sa_type=Text)


SCHEMA = ThreadScopedModel.metadata
threads: Table = SCHEMA.tables["threadstore_threads"]
messages: Table = SCHEMA.tables["threadstore_messages"]
branches: Table = SCHEMA.tables["threadstore_branches"]
nodes: Table = SCHEMA.tables["threadstore_nodes"]
superseded: Table = SCHEMA.tables["threadstore_superseded"]
drafts: Table = SCHEMA.tables["threadstore_drafts"]
tombstones: Table = SCHEMA.tables["threadstore_tombstones"]
deleted_ancestors: Table = SCHEMA.tables["threadstore_deleted_ancestors"]
deleted_threads: Table = SCHEMA.tables["threadstore_deleted_threads"]
metadata: Table = SCHEMA.tables["threadstore_metadata"]
