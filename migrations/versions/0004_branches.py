"""Branches, the parents of drafts and tombstones, deletion markers, and the deleted ancestors of forks."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

IDENTIFIER = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
KEY = ("owner", "thread_id", "id")


def _build_columns(column_type: sa.types.TypeEngine[Any], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def upgrade() -> None:
    op.add_column(
        "threadstore_threads",
        sa.Column("branched", sa.BigInteger, nullable=False, server_default=sa.text("0")),
    )
    op.add_column("threadstore_threads", sa.Column("search_position", sa.BigInteger))
    op.add_column("threadstore_threads", sa.Column("search_branch_position", sa.BigInteger))
    op.add_column("threadstore_threads", sa.Column("prune_count", sa.BigInteger))
    op.add_column("threadstore_drafts", sa.Column("parent_id", IDENTIFIER))
    op.add_column("threadstore_drafts", sa.Column("former_parents", sa.Text))
    op.add_column("threadstore_tombstones", sa.Column("parent_id", IDENTIFIER))
    op.add_column("threadstore_tombstones", sa.Column("fingerprint", sa.Text))
    op.add_column("threadstore_tombstones", sa.Column("locations", sa.Text))
    op.create_table(
        "threadstore_branches",
        *_build_columns(IDENTIFIER, *KEY, "parent_id"),
        *_build_columns(sa.BigInteger(), "ordinal", "sequence"),
        *_build_columns(sa.Text(), "version"),
        *_build_columns(sa.BigInteger(), "revision", "updated_at", "last_active"),
        *_build_columns(sa.Boolean(), "explicit"),
        *_build_columns(sa.BigInteger(), "hidden_by"),
        sa.Column("former_parents", sa.Text),
        *_build_columns(sa.Text(), "role"),
        *_build_columns(sa.BigInteger(), "tokens"),
        *_build_columns(sa.Boolean(), "pinned"),
        *_build_columns(sa.BigInteger(), "created_at"),
        sa.Column("fields", sa.Text),
        *_build_columns(sa.Text(), "body"),
        sa.PrimaryKeyConstraint(*KEY, name="threadstore_branches_pk"),
    )
    op.create_index(
        "threadstore_branches_parent",
        "threadstore_branches",
        ["owner", "thread_id", "parent_id", "last_active", "ordinal"],
        postgresql_where=sa.text("parent_id IS NOT NULL"),
    )
    op.create_index(
        "threadstore_branches_sequence",
        "threadstore_branches",
        ["owner", "thread_id", "sequence"],
        postgresql_where=sa.text("sequence IS NOT NULL"),
    )
    op.create_table(
        "threadstore_deleted_ancestors",
        *_build_columns(IDENTIFIER, "owner", "thread_id", "ancestor_id"),
        *_build_columns(sa.BigInteger(), "forked_at"),
        sa.PrimaryKeyConstraint("owner", "thread_id", "ancestor_id", name="threadstore_deleted_ancestors_pk"),
    )
    op.create_index(
        "threadstore_deleted_ancestors_id", "threadstore_deleted_ancestors", ["owner", "ancestor_id"]
    )
    op.create_table(
        "threadstore_deleted_threads",
        *_build_columns(IDENTIFIER, "owner", "thread_id"),
        *_build_columns(sa.BigInteger(), "deleted_at"),
        sa.PrimaryKeyConstraint("owner", "thread_id", name="threadstore_deleted_threads_pk"),
    )
    op.create_index("threadstore_deleted_threads_expiry", "threadstore_deleted_threads", ["deleted_at"])
    op.create_table(
        "threadstore_nodes",
        *_build_columns(IDENTIFIER, *KEY),
        *_build_columns(sa.BigInteger(), "ordinal"),
        *_build_columns(sa.Boolean(), "explicit"),
        sa.PrimaryKeyConstraint(*KEY, name="threadstore_nodes_pk"),
    )


def _restore_history_rows() -> None:
    """Give each history row a body and a cause that revision 0003 can read, or delete it."""
    history = "threadstore_superseded"

    def match_columns(table: str, *names: str) -> str:
        return " AND ".join(f"source.{name} = {table}.{name}" for name in ("owner", "thread_id", *names))

    bodies = ", ".join(
        f"(SELECT body FROM {table} AS source WHERE {match_columns(history, 'id', 'version')} "
        "AND source.body <> '' LIMIT 1)"
        for table in ("threadstore_messages", "threadstore_branches", history)
    )
    op.execute(f"UPDATE {history} SET body = coalesce({bodies}, '') WHERE body = ''")
    op.execute(f"DELETE FROM {history} WHERE cause IN ('inactive', 'replaced')")
    op.execute(f"UPDATE {history} SET cause = 'deleted' WHERE cause = 'deactivated'")
    # Revision 0003 can mark only a thread's oldest revisions as pruned.
    pruned_rows = (
        f"FROM {history} AS source WHERE {match_columns('threadstore_threads')} "
        "AND source.body = '' AND source.superseded_by > threadstore_threads.pruned"
    )
    op.execute(
        f"UPDATE threadstore_threads SET pruned = (SELECT max(superseded_by) {pruned_rows}) "
        f"WHERE EXISTS (SELECT 1 {pruned_rows})"
    )
    op.execute(f"DELETE FROM {history} WHERE body = ''")


def _mark_branch_segments_stale() -> None:
    """Make revision 0003 count the search segments of inactive messages, and delete them in a search."""
    segments = (
        "FROM threadstore_search_blocks AS segment WHERE segment.owner = {0}.owner "
        f"AND segment.thread_id = {{0}}.thread_id AND segment.first_position >= {2**62}"
    )
    entry_count = "coalesce(sum(length(segment.entries)), 0) / 15"  # An entry has 15 bytes.
    op.execute(
        "UPDATE threadstore_search_progress SET entries = entries + "
        f"(SELECT {entry_count} {segments.format('threadstore_search_progress')})"
    )
    op.execute(
        "UPDATE threadstore_threads SET search_revision = -1 "
        f"WHERE EXISTS (SELECT 1 {segments.format('threadstore_threads')})"
    )


def downgrade() -> None:
    _mark_branch_segments_stale()
    _restore_history_rows()
    op.drop_table("threadstore_nodes")
    op.drop_table("threadstore_deleted_threads")
    op.drop_table("threadstore_deleted_ancestors")
    op.drop_table("threadstore_branches")
    op.drop_column("threadstore_tombstones", "locations")
    op.drop_column("threadstore_tombstones", "fingerprint")
    op.drop_column("threadstore_tombstones", "parent_id")
    op.drop_column("threadstore_drafts", "former_parents")
    op.drop_column("threadstore_drafts", "parent_id")
    for name in ("prune_count", "search_branch_position", "search_position", "branched"):
        op.drop_column("threadstore_threads", name)
