"""The table of attachments: the large media that message rows refer to."""

from sqlalchemy import LargeBinary, Table, Text
from sqlmodel import Field

from threadstore.database.tables.base import IDENTIFIER, ThreadScopedModel


class AttachmentModel(ThreadScopedModel, table=True):
    """One media file, shared by every message row of the thread that contains it."""

    __tablename__ = "threadstore_attachments"

    id: str = Field(primary_key=True, sa_type=IDENTIFIER)
    """The SHA-256 of `data`, in hex."""
    media_type: str = Field(sa_type=Text)
    """The type that the first message with this data declared. It is untrusted."""
    data: bytes = Field(sa_type=LargeBinary)


attachments_table: Table = ThreadScopedModel.metadata.tables["threadstore_attachments"]
