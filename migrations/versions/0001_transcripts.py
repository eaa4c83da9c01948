"""Threads, messages, their history, drafts and metadata."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _create(table: str, key: dict[str, Any], **columns: Any) -> None:
    key = {"owner": NAME, "thread_id": NAME, **key}
    op.create_table(
        table,
        *(sa.Column(name, kind, nullable=name == "fields") for name, kind in (key | columns).items()),
        sa.PrimaryKeyConstraint(*key, name=f"{table}_pk"),
    )


def upgrade() -> None:
    number, text = sa.BigInteger, sa.Text
    content = {"tokens": number, "pinned": sa.Boolean, "created_at": number, "fields": text, "body": text}
    _create(
        "threadstore_threads",
        {},
        incarnation=number,
        revision=number,
        rewritten=number,
        message_count=number,
        tokens=number,
        prefix_hash=text,
        last_position=number,
        created_at=number,
        updated_at=number,
    )
    _create(
        "threadstore_messages",
        {"position": number},
        id=NAME,
        version=text,
        revision=number,
        role=text,
        **content,
    )
    op.create_index(
        "threadstore_messages_id", "threadstore_messages", ["owner", "thread_id", "id"], unique=True
    )
    op.create_index(
        "threadstore_messages_pinned",
        "threadstore_messages",
        ["owner", "thread_id", "position"],
        sqlite_where=sa.text("pinned = 1"),
        postgresql_where=sa.text("pinned"),
    )
    _create(
        "threadstore_superseded",
        {"id": NAME, "revision": number},
        superseded_by=number,
        superseded_at=number,
        cause=text,
        position=number,
        version=text,
        role=text,
        **content,
    )
    _create("threadstore_drafts", {"id": NAME}, version=text, created_at=number, fields=text, body=text)
    _create("threadstore_metadata", {"namespace": NAME, "key": NAME}, version=text, value=text)


def downgrade() -> None:
    for table in ("metadata", "drafts", "superseded", "messages", "threads"):
        op.drop_table(f"threadstore_{table}")
