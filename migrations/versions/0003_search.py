"""The search index. It starts empty, and the first search fills it."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
THREADS = "threadstore_threads"
BEHIND = {
    "threadstore_search_unindexed": sa.text("search_revision IS NULL"),
    "threadstore_search_outdated": sa.text("search_revision <> revision"),
}
BLOCKS = "threadstore_search_blocks"
VECTOR = r"array_to_tsvector(string_to_array(rtrim(regexp_replace(encode(codes, 'hex'), '.{6}', '\& ', 'g')), ' '))"  # noqa: E501


def _create(table: str, key: list[str], numbers: list[str], blobs: list[str]) -> None:
    columns: dict[str, Any] = {"owner": NAME, "thread_id": NAME}
    columns |= dict.fromkeys(key + numbers, sa.BigInteger) | dict.fromkeys(blobs, sa.LargeBinary)
    op.create_table(
        table,
        *(sa.Column(name, kind, nullable=False) for name, kind in columns.items()),
        sa.PrimaryKeyConstraint("owner", "thread_id", *key, name=f"{table}_pk"),
    )


def upgrade() -> None:
    op.add_column(THREADS, sa.Column("search_revision", sa.BigInteger))
    for name, where in BEHIND.items():
        op.create_index(name, THREADS, ["owner"], sqlite_where=where, postgresql_where=where)
    _create("threadstore_search_progress", [], ["stamp", "entries", "counted"], [])
    _create(
        BLOCKS,
        ["first_position", "number"],
        ["last_position", "digest", "checksum", "document"],
        ["codes", "postings", "groups", "entries"],
    )
    op.create_index(
        f"{BLOCKS}_document", BLOCKS, ["document", "owner", "thread_id", "first_position", "number"]
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute(
            "CREATE VIRTUAL TABLE threadstore_search_fts "
            "USING fts5(codes, content='', detail=none, columnsize=0, tokenize=ascii)"
        )
        op.execute(
            "CREATE VIRTUAL TABLE threadstore_search_fts_terms USING fts5vocab(threadstore_search_fts, row)"
        )
    else:
        op.create_index(
            "threadstore_search_fts",
            BLOCKS,
            [sa.text(VECTOR)],
            postgresql_using="gin",
            # Every lookup reads the whole pending list, which is 4 MB by default.
            postgresql_with={"gin_pending_list_limit": 512},
        )


def downgrade() -> None:
    if op.get_bind().dialect.name == "sqlite":
        op.drop_table("threadstore_search_fts_terms")
        op.drop_table("threadstore_search_fts")
    op.drop_table(BLOCKS)
    op.drop_table("threadstore_search_progress")
    for name in BEHIND:
        op.drop_index(name)
    op.drop_column(THREADS, "search_revision")
