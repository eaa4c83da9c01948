"""A search index with roles, tools, times and titles, and the tables for embeddings.

The index has another format, so both directions empty it. It is derived, and is built again.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0008"
down_revision = "0007"

IDENTIFIER = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
BLOCKS = "threadstore_search_blocks"
PROGRESS = "threadstore_search_progress"
VECTORS = "threadstore_search_vectors"
PROBE = "threadstore_search_probe"
SEGMENT_KEY = ["thread_id", "first_position", "number"]
TIME_COLUMNS = ["min_created_at", "max_created_at"]


def _empty_index() -> None:
    if op.get_bind().dialect.name == "sqlite":
        op.execute("INSERT INTO threadstore_search_fts (threadstore_search_fts) VALUES ('delete-all')")
        op.execute(f"DELETE FROM {BLOCKS}")
        op.execute(f"DELETE FROM {PROGRESS}")
    else:
        op.execute(f"TRUNCATE {BLOCKS}, {PROGRESS}")
    op.execute("UPDATE threadstore_threads SET search_revision = NULL WHERE search_revision IS NOT NULL")
    op.drop_index(f"{BLOCKS}_document")


def _create_table(name: str, key: dict[str, Any], values: dict[str, Any]) -> None:
    key = {"owner": IDENTIFIER, "thread_id": IDENTIFIER, **key}
    op.create_table(
        name,
        *(sa.Column(column, column_type, nullable=False) for column, column_type in (key | values).items()),
        sa.PrimaryKeyConstraint(*key, name=f"{name}_pk"),
    )


def _create_partial_index(table: str, suffix: str, columns: list[str], condition: str) -> None:
    where = sa.text(condition)
    op.create_index(f"{table}_{suffix}", table, columns, sqlite_where=where, postgresql_where=where)


def upgrade() -> None:
    _empty_index()
    for name in TIME_COLUMNS:
        op.add_column(BLOCKS, sa.Column(name, sa.BigInteger, nullable=False))
    op.create_index(f"{BLOCKS}_document", BLOCKS, ["document", "owner", *SEGMENT_KEY, *TIME_COLUMNS])
    _create_partial_index(
        BLOCKS, "recency", ["owner", "max_created_at", *SEGMENT_KEY], "max_created_at >= min_created_at"
    )
    op.add_column(
        PROGRESS, sa.Column("embedded_model", sa.BigInteger, nullable=False, server_default=sa.text("0"))
    )
    _create_partial_index(PROGRESS, "model", ["embedded_model", "owner"], "length(thread_id) > 0")
    vector_type = sa.LargeBinary().with_variant(ARRAY(sa.REAL), "postgresql")
    _create_table(
        VECTORS,
        {"id": IDENTIFIER, "version": IDENTIFIER, "chunk_index": sa.BigInteger},
        {"model": sa.BigInteger, "vector": vector_type},
    )
    _create_partial_index(VECTORS, "version", ["version", "owner"], "chunk_index >= 0")
    _create_table(PROBE, {}, {"model": sa.BigInteger, "output": sa.Text})


def downgrade() -> None:
    _empty_index()
    op.drop_table(PROBE)
    op.drop_table(VECTORS)
    op.drop_index(f"{PROGRESS}_model")
    op.drop_column(PROGRESS, "embedded_model")
    op.drop_index(f"{BLOCKS}_recency")
    for name in TIME_COLUMNS:
        op.drop_column(BLOCKS, name)
    op.create_index(f"{BLOCKS}_document", BLOCKS, ["document", "owner", *SEGMENT_KEY])
