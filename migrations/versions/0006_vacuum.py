"""The record of a pending vacuum, and a renamed column that stops running 0.1.0 processes."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    # 0.1.0 checks the revision only at startup. Its writes would ignore branches, and its erasure would miss
    # them. It selects this column whenever it reads or writes messages, so each such call now fails.
    op.alter_column("threadstore_threads", "incarnation", new_column_name="incarnation_id")
    if op.get_bind().dialect.name == "sqlite":
        op.create_table("threadstore_pending_vacuum", sa.Column("request_id", sa.Integer, primary_key=True))


def downgrade() -> None:
    op.alter_column("threadstore_threads", "incarnation_id", new_column_name="incarnation")
    if op.get_bind().dialect.name == "sqlite":
        op.drop_table("threadstore_pending_vacuum")
