"""The tables of runs, their events, and the changes that watchers poll."""

from sqlalchemy import BigInteger, Index, Table, Text, text
from sqlmodel import Field

from threadstore.database.tables.base import IDENTIFIER, ThreadScopedModel


def _build_partial_index(name: str, required_column: str, *columns: str, unique: bool = False) -> Index:
    where = text(f"{required_column} IS NOT NULL")
    return Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


class RunModel(ThreadScopedModel, table=True):
    """One attempt to answer. A change of its status requires the thread's lock."""

    __tablename__ = "threadstore_runs"
    __table_args__ = (
        Index("threadstore_runs_token", "token", unique=True),
        _build_partial_index("threadstore_runs_number", "number", "owner", "thread_id", "number"),
        _build_partial_index("threadstore_runs_active", "lease_expires_at", "owner", "thread_id", "status"),
        _build_partial_index(
            "threadstore_runs_key", "idempotency_key", "owner", "thread_id", "idempotency_key", unique=True
        ),
        _build_partial_index("threadstore_runs_lease", "lease_expires_at", "lease_expires_at"),
        _build_partial_index("threadstore_runs_expiry", "events_expire_at", "events_expire_at"),
    )

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    number: int = Field(sa_type=BigInteger)
    """The order in which the thread's runs were created, from 1."""
    token: str = Field(sa_type=IDENTIFIER)
    """The fencing token. Unlike `id`, it is not reused when a thread is deleted and created again."""
    idempotency_key: str | None = Field(sa_type=IDENTIFIER)
    status: str = Field(sa_type=Text)
    parent_id: str = Field(sa_type=IDENTIFIER)
    """The message that precedes the input, or `ROOT_ID`."""
    input_ids: str = Field(sa_type=Text)
    """A JSON list."""
    leaf_id: str = Field(sa_type=IDENTIFIER)
    """The last message of the run's path, or `ROOT_ID`."""
    created_at: int = Field(sa_type=BigInteger)
    finished_at: int | None = Field(sa_type=BigInteger)
    lease_expires_at: int | None = Field(sa_type=BigInteger)
    """By the database's clock. None once the run has ended."""
    cancel_requested: bool
    erased: bool
    """True if a message of the thread was erased after the run was created, so it may store nothing more."""
    commit_number: int = Field(sa_type=BigInteger)
    """The number of the handler's latest write, by which a retry detects that it has committed."""
    event_count: int = Field(sa_type=BigInteger)
    """The number of events. It is set when the run ends."""
    events_expire_at: int | None = Field(sa_type=BigInteger)
    """By the database's clock. None unless the run has ended and still has events."""
    error_type: str | None = Field(sa_type=Text)
    error_message: str | None = Field(sa_type=Text)
    fields: str | None = Field(sa_type=Text)
    partial_reply: str | None = Field(sa_type=Text)
    """The latest sample of the unfinished reply, which becomes messages if the run is abandoned. A second
    line of JSON, if any, is the usage of its model call so far."""


class RunEventsModel(ThreadScopedModel, table=True):
    """Consecutive events of a run."""

    __tablename__ = "threadstore_run_events"

    token: str = Field(primary_key=True, sa_type=IDENTIFIER)
    end_sequence: int = Field(primary_key=True, sa_type=BigInteger)
    """The sequence number that follows the last event of this row."""
    data: str = Field(sa_type=Text)
    """One line of JSON for each event."""


class ChangeModel(ThreadScopedModel, table=True):
    """The latest change of one kind to a thread. A transcript write stamps the thread's own row instead."""

    __tablename__ = "threadstore_changes"
    __table_args__ = (
        Index("threadstore_changes_stamp", "change_stamp"),
        _build_partial_index("threadstore_changes_expiry", "expires_at", "expires_at"),
    )

    kind: str = Field(primary_key=True, sa_type=IDENTIFIER)
    """A `ChangeKind`, or `watch` for the one row which records that some process is watching."""
    change_stamp: int | None = Field(sa_type=BigInteger)
    expires_at: int | None = Field(sa_type=BigInteger)
    """By the database's clock. None for a row that lasts as long as its thread."""


runs: Table = ThreadScopedModel.metadata.tables["threadstore_runs"]
run_events: Table = ThreadScopedModel.metadata.tables["threadstore_run_events"]
changes: Table = ThreadScopedModel.metadata.tables["threadstore_changes"]
