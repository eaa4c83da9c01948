"""The base of every table definition."""

from typing import Any

from sqlalchemy import MetaData, Text
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

# Identifiers compare as bytes on both databases, which is also faster than a locale's collation.
IDENTIFIER: Any = Text().with_variant(Text(collation="C"), "postgresql")


class ThreadScopedModel(
    SQLModel, registry=registry(metadata=MetaData(naming_convention={"pk": "%(table_name)s_pk"}))
):
    """The base model. Its own registry keeps these tables out of the host's `SQLModel.metadata`."""

    owner: str = Field(primary_key=True, sa_type=IDENTIFIER)
    thread_id: str = Field(primary_key=True, sa_type=IDENTIFIER)
