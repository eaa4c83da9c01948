"""Attachments, and the index of threads by creation time. Existing rows keep their media inline."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

IDENTIFIER = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
LISTED_BY_CREATION = sa.text("incarnation_id >= 0")


def upgrade() -> None:
    op.create_table(
        "threadstore_attachments",
        sa.Column("owner", IDENTIFIER, nullable=False),
        sa.Column("thread_id", IDENTIFIER, nullable=False),
        sa.Column("id", IDENTIFIER, nullable=False),
        sa.Column("media_type", sa.Text, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("owner", "thread_id", "id", name="threadstore_attachments_pk"),
    )
    op.create_index(
        "threadstore_threads_creation",
        "threadstore_threads",
        ["owner", "created_at", "thread_id"],
        sqlite_where=LISTED_BY_CREATION,
        postgresql_where=LISTED_BY_CREATION,
    )


def downgrade() -> None:
    op.drop_index("threadstore_threads_creation", "threadstore_threads")
    op.drop_table("threadstore_attachments")
