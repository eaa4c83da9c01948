"""The table of token usage, whose rows outlive their thread."""

from sqlalchemy import BigInteger, Index, Table, Text, text
from sqlmodel import Field

from threadstore.database.tables.base import IDENTIFIER, ThreadScopedModel


class UsageModel(ThreadScopedModel, table=True):
    """The token counts of one model call. `thread_id` is empty for a call that belongs to no thread."""

    __tablename__ = "threadstore_usage"
    __table_args__ = (Index("threadstore_usage_time", "owner", "created_at"),)

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    """Generated before the write, so that a repeated write or import counts the call once."""
    created_at: int = Field(sa_type=BigInteger)
    model: str | None = Field(sa_type=Text)
    purpose: str = Field(sa_type=Text)
    input_tokens: int = Field(sa_type=BigInteger)
    cached_input_tokens: int = Field(sa_type=BigInteger)
    output_tokens: int = Field(sa_type=BigInteger)
    estimated_input_tokens: int = Field(sa_type=BigInteger, sa_column_kwargs={"server_default": text("0")})
    """An estimate of the input that the provider did not report. `input_tokens` excludes it."""
    estimated_output_tokens: int = Field(sa_type=BigInteger, sa_column_kwargs={"server_default": text("0")})
    """An estimate of the output that the provider did not report. `output_tokens` excludes it."""


usage_table: Table = ThreadScopedModel.metadata.tables["threadstore_usage"]
