"""The token usage of model calls."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

IDENTIFIER = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "threadstore_usage",
        sa.Column("owner", IDENTIFIER, nullable=False),
        sa.Column("thread_id", IDENTIFIER, nullable=False),
        sa.Column("id", IDENTIFIER, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("model", sa.Text),
        sa.Column("purpose", sa.Text, nullable=False),
        sa.Column("input_tokens", sa.BigInteger, nullable=False),
        sa.Column("cached_input_tokens", sa.BigInteger, nullable=False),
        sa.Column("output_tokens", sa.BigInteger, nullable=False),
        sa.Column("estimated_input_tokens", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.Column("estimated_output_tokens", sa.BigInteger, nullable=False, server_default=sa.text("0")),
        sa.PrimaryKeyConstraint("owner", "thread_id", "id", name="threadstore_usage_pk"),
    )
    op.create_index("threadstore_usage_time", "threadstore_usage", ["owner", "created_at"])


def downgrade() -> None:
    op.drop_table("threadstore_usage")
