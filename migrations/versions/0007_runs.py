"""Runs, their events, and the change stamps that watchers poll."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

IDENTIFIER = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
THREAD_KEY = ("owner", "thread_id")


def _build_columns(column_type: sa.types.TypeEngine[Any], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def _create_partial_index(
    table: str, suffix: str, required_column: str, *columns: str, unique: bool = False
) -> None:
    where = sa.text(f"{required_column} IS NOT NULL")
    op.create_index(
        f"{table}_{suffix}", table, columns, unique=unique, sqlite_where=where, postgresql_where=where
    )


def upgrade() -> None:
    op.add_column("threadstore_threads", sa.Column("change_stamp", sa.BigInteger))
    op.create_index("threadstore_threads_stamp", "threadstore_threads", ["change_stamp"])

    runs = "threadstore_runs"
    op.create_table(
        runs,
        *_build_columns(IDENTIFIER, *THREAD_KEY, "id"),
        *_build_columns(sa.BigInteger(), "number"),
        *_build_columns(IDENTIFIER, "token"),
        sa.Column("idempotency_key", IDENTIFIER),
        *_build_columns(sa.Text(), "status"),
        *_build_columns(IDENTIFIER, "parent_id"),
        *_build_columns(sa.Text(), "input_ids"),
        *_build_columns(IDENTIFIER, "leaf_id"),
        *_build_columns(sa.BigInteger(), "created_at"),
        sa.Column("finished_at", sa.BigInteger),
        sa.Column("lease_expires_at", sa.BigInteger),
        *_build_columns(sa.Boolean(), "cancel_requested", "erased"),
        *_build_columns(sa.BigInteger(), "commit_number", "event_count"),
        sa.Column("events_expire_at", sa.BigInteger),
        *(sa.Column(name, sa.Text) for name in ("error_type", "error_message", "fields", "partial_reply")),
        sa.PrimaryKeyConstraint(*THREAD_KEY, "id", name="threadstore_runs_pk"),
    )
    op.create_index("threadstore_runs_token", runs, ["token"], unique=True)
    _create_partial_index(runs, "number", "number", *THREAD_KEY, "number")
    _create_partial_index(runs, "active", "lease_expires_at", *THREAD_KEY, "status")
    _create_partial_index(runs, "key", "idempotency_key", *THREAD_KEY, "idempotency_key", unique=True)
    _create_partial_index(runs, "lease", "lease_expires_at", "lease_expires_at")
    _create_partial_index(runs, "expiry", "events_expire_at", "events_expire_at")

    op.create_table(
        "threadstore_run_events",
        *_build_columns(IDENTIFIER, *THREAD_KEY, "token"),
        *_build_columns(sa.BigInteger(), "end_sequence"),
        *_build_columns(sa.Text(), "data"),
        sa.PrimaryKeyConstraint(*THREAD_KEY, "token", "end_sequence", name="threadstore_run_events_pk"),
    )

    op.create_table(
        "threadstore_changes",
        *_build_columns(IDENTIFIER, *THREAD_KEY, "kind"),
        sa.Column("change_stamp", sa.BigInteger),
        sa.Column("expires_at", sa.BigInteger),
        sa.PrimaryKeyConstraint(*THREAD_KEY, "kind", name="threadstore_changes_pk"),
    )
    op.create_index("threadstore_changes_stamp", "threadstore_changes", ["change_stamp"])
    _create_partial_index("threadstore_changes", "expiry", "expires_at", "expires_at")


def downgrade() -> None:
    op.drop_table("threadstore_changes")
    op.drop_table("threadstore_run_events")
    op.drop_table("threadstore_runs")
    op.drop_index("threadstore_threads_stamp", "threadstore_threads")
    op.drop_column("threadstore_threads", "change_stamp")
