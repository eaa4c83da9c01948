"""Titles, the list of threads, forks, retention and tombstones."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
THREADS = "threadstore_threads"


def _index(name: str, columns: list[str], where: str) -> None:
    op.create_index(name, THREADS, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _rebuild_id_index(where: sa.TextClause | None) -> None:
    if op.get_bind().dialect.name == "postgresql":
        name, columns = "threadstore_messages_id", ["owner", "thread_id", "id"]
        op.drop_index(name)
        op.create_index(name, "threadstore_messages", columns, unique=True, postgresql_where=where)


def upgrade() -> None:
    _rebuild_id_index(sa.text("id IS NOT NULL"))
    for name in ("erased", "pruned"):
        op.add_column(THREADS, sa.Column(name, sa.BigInteger, nullable=False, server_default=sa.text("0")))
    op.add_column(THREADS, sa.Column("forked_from", NAME))
    op.add_column(THREADS, sa.Column("title", sa.Text))
    op.add_column(THREADS, sa.Column("fields", sa.Text))
    _index("threadstore_threads_activity", ["owner", "updated_at", "thread_id"], "message_count >= 0")
    _index("threadstore_threads_forks", ["owner", "forked_from"], "forked_from IS NOT NULL")
    key = ("owner", "thread_id", "id", "version")
    op.create_table(
        "threadstore_tombstones",
        *(sa.Column(name, NAME, nullable=False) for name in key),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("position", "revision", "erased_at")),
        sa.Column("follows", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint(*key, name="threadstore_tombstones_pk"),
    )


def downgrade() -> None:
    _rebuild_id_index(None)
    op.drop_table("threadstore_tombstones")
    op.drop_index("threadstore_threads_forks")
    op.drop_index("threadstore_threads_activity")
    for name in ("fields", "title", "forked_from", "pruned", "erased"):
        op.drop_column(THREADS, name)
