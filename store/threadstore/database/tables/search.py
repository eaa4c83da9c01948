"""The tables of the search index, which is derived from the messages."""

from typing import Any

from sqlalchemy import REAL, BigInteger, Index, LargeBinary, Table, Text, text
from sqlalchemy.dialects.postgresql import ARRAY
from sqlmodel import Field

from threadstore.database.tables.base import IDENTIFIER, ThreadScopedModel

# Neither type needs an extension, so the schema is the same with and without one.
_VECTOR: Any = LargeBinary().with_variant(ARRAY(REAL), "postgresql")
IS_THREAD_PROGRESS = text("length(thread_id) > 0")
"""The planner cannot infer this from a thread's id, so lookups by thread never use the model index."""
HAS_CREATION_TIME = text("max_created_at >= min_created_at")
"""Always true. Only statements that include it can use the recency index, so lookups by thread never do."""
HAS_VECTOR = text("chunk_index >= 0")
"""Always true. Only statements that include it can use the version index, so lookups by id never do."""


class SearchProgressModel(ThreadScopedModel, table=True):
    """The state of a thread's search index. The row with an empty `thread_id` holds the owner's total."""

    __tablename__ = "threadstore_search_progress"
    __table_args__ = (
        Index(
            "threadstore_search_progress_model",
            *("embedded_model", "owner"),
            sqlite_where=IS_THREAD_PROGRESS,
            postgresql_where=IS_THREAD_PROGRESS,
        ),
    )

    stamp: int = Field(sa_type=BigInteger)
    """A random number that is replaced whenever the thread's segments change."""
    entries: int = Field(sa_type=BigInteger)
    counted: int = Field(sa_type=BigInteger)
    """The number of entries that the owner's total includes for this thread.

    An erase leaves the total for the next search to update, because the erase goes on to lock forks.
    """
    embedded_model: int = Field(sa_type=BigInteger, sa_column_kwargs={"server_default": text("0")})
    """The number of the model that has embedded every message since `stamp` was set, or 0."""


class SearchSegmentModel(ThreadScopedModel, table=True):
    """A segment of the search index. A range of adjacent messages has one, or several if they are long."""

    __tablename__ = "threadstore_search_blocks"
    __table_args__ = (
        Index(
            "threadstore_search_blocks_document",
            *("document", "owner", "thread_id", "first_position", "number"),
            *("min_created_at", "max_created_at"),
        ),
        Index(
            "threadstore_search_blocks_recency",
            *("owner", "max_created_at", "thread_id", "first_position", "number"),
            sqlite_where=HAS_CREATION_TIME,
            postgresql_where=HAS_CREATION_TIME,
        ),
    )

    first_position: int = Field(primary_key=True, sa_type=BigInteger)
    number: int = Field(primary_key=True, sa_type=BigInteger)
    """The index of the segment within its range."""
    last_position: int = Field(sa_type=BigInteger)
    digest: int = Field(sa_type=BigInteger)
    """A hash of the positions, versions, ids and times of the messages in the range."""
    min_created_at: int = Field(sa_type=BigInteger)
    """The earliest `created_at` in the range."""
    max_created_at: int = Field(sa_type=BigInteger)
    """The latest `created_at` in the range."""
    checksum: int = Field(sa_type=BigInteger)
    """A hash of the four binary columns."""
    document: int = Field(sa_type=BigInteger)
    """The FTS5 rowid on SQLite, and a random number on PostgreSQL."""
    codes: bytes = Field(sa_type=LargeBinary)
    postings: bytes = Field(sa_type=LargeBinary)
    groups: bytes = Field(sa_type=LargeBinary)
    entries: bytes = Field(sa_type=LargeBinary)


class SearchVectorModel(ThreadScopedModel, table=True):
    """The embedding of one chunk of a message's text."""

    __tablename__ = "threadstore_search_vectors"
    __table_args__ = (
        Index(
            "threadstore_search_vectors_version",
            *("version", "owner"),
            sqlite_where=HAS_VECTOR,
            postgresql_where=HAS_VECTOR,
        ),
    )

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    version: str = Field(primary_key=True, sa_type=IDENTIFIER)
    """The version that was embedded. Its vectors outlive an edit, for a fork or a restore to use."""
    chunk_index: int = Field(primary_key=True, sa_type=BigInteger)
    """The index of the chunk within the message."""
    model: int = Field(sa_type=BigInteger)
    """The number of the model that computed the vector."""
    vector: bytes = Field(sa_type=_VECTOR)
    """An array of 32-bit floats."""


class SearchProbeModel(ThreadScopedModel, table=True):
    """The model that embeds messages. The one row has an empty `owner` and `thread_id`."""

    __tablename__ = "threadstore_search_probe"

    model: int = Field(sa_type=BigInteger)
    """The model's number, which increases whenever a store is opened with another model."""
    output: str = Field(sa_type=Text)
    """The model's vector for a fixed text, as JSON, which identifies the model."""


search_progress: Table = ThreadScopedModel.metadata.tables["threadstore_search_progress"]
search_segments: Table = ThreadScopedModel.metadata.tables["threadstore_search_blocks"]
search_vectors: Table = ThreadScopedModel.metadata.tables["threadstore_search_vectors"]
search_probe: Table = ThreadScopedModel.metadata.tables["threadstore_search_probe"]
