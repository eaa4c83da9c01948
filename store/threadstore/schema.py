"""Manage a database's schema without opening a store. `threadstore db` does the same from a shell."""

import os
from collections.abc import Callable
from typing import Any

from sqlalchemy import Column, Connection, MetaData, Table

from threadstore.database import migrations
from threadstore.database.protocol import Settings, create_database
from threadstore.database.tables import TABLE_PREFIX, threads
from threadstore.database.url import parse_database_url

__all__ = [
    "build_threads_table",
    "check",
    "current",
    "downgrade",
    "history",
    "include_name",
    "sql",
    "upgrade",
]

type Url = str | os.PathLike[str]

_PUBLIC_THREAD_COLUMNS = (
    *("owner", "thread_id", "title", "fields", "revision", "message_count", "tokens"),
    *("created_at", "updated_at", "forked_from"),
)


async def current(url: Url, *, schema: str | None = None, timeout: float = 30) -> str | None:
    """Return the database's schema revision, or None if it has no threadstore tables.

    Args:
        url: A database URL, or the path of a SQLite file.
        schema: The PostgreSQL schema that holds the tables.
        timeout: The number of seconds to wait for the database.

    Raises:
        InvalidArgument: `url`, `schema` or `timeout` is invalid.
        NotFound: The SQLite file does not exist.
        Unavailable: The database cannot be reached or read.
    """
    return await _inspect_schema(
        url, schema, timeout, lambda connection, _: migrations.read_revision(connection)
    )


async def check(url: Url, *, schema: str | None = None, timeout: float = 30) -> list[str]:
    """Return the differences between the database and the schema that this release uses.

    Args:
        url: A database URL, or the path of a SQLite file.
        schema: The PostgreSQL schema that holds the tables.
        timeout: The number of seconds to wait for the database.

    Returns:
        One sentence per difference. The list is empty if the schemas match.

    Raises:
        InvalidArgument: `url`, `schema` or `timeout` is invalid.
        NotFound: The SQLite file does not exist.
        SchemaMismatch: The database has a revision from a later release.
        Unavailable: The database cannot be reached or read.
    """
    return await _inspect_schema(url, schema, timeout, migrations.find_schema_differences)


async def upgrade(
    url: Url,
    to: str = "head",
    *,
    schema: str | None = None,
    timeout: float = 30,
    progress: Callable[[str, int, int], object] | None = None,
) -> str:
    """Create or upgrade the schema in one transaction, and return the resulting revision.

    Args:
        url: A database URL, or the path of a SQLite file, which is created if it does not exist.
        to: The target revision, or `"head"` for the latest.
        schema: The PostgreSQL schema that holds the tables, which is created if it does not exist.
        timeout: The number of seconds to wait for a connection or a lock. The migration has no time limit.
        progress: Called before each revision is applied, with that revision, its number from 1, and the
            number of revisions to apply. On SQLite it runs on another thread.

    Raises:
        InvalidArgument: An argument is invalid, or `to` is earlier than the database's revision.
        SchemaMismatch: The database has a revision from a later release.
        Unavailable: The database cannot be reached or written, or a lock was not acquired in time.
    """
    target = migrations.validate_target_revision(to, "to")
    location = parse_database_url(url, schema)
    await create_database(location, Settings(timeout=timeout)).migrate(
        lambda connection: migrations.upgrade(connection, location.name, location.schema, target, progress)
    )
    return target


async def downgrade(
    url: Url, to: str, *, destroy: bool = False, schema: str | None = None, timeout: float = 30
) -> str:
    """Downgrade the schema to a revision, or to `"base"` for no tables. Losing data requires `destroy`.

    Args:
        url: A database URL, or the path of a SQLite file.
        to: The target revision.
        destroy: Proceed even if the downgrade drops tables or columns that contain data.
        schema: The PostgreSQL schema that holds the tables.
        timeout: The number of seconds to wait for a connection or a lock. The migration has no time limit.

    Returns:
        The resulting revision.

    Raises:
        Conflict: The downgrade would lose data, and `destroy` is False.
        InvalidArgument: An argument is invalid, or `to` is later than the database's revision.
        NotFound: The SQLite file does not exist.
        SchemaMismatch: The database has a revision from a later release.
        Unavailable: The database cannot be reached or written, or a lock was not acquired in time.
    """
    target = migrations.validate_target_revision(to, "to")
    location = parse_database_url(url, schema)
    await create_database(location, Settings(timeout=timeout, create=False)).migrate(
        lambda connection: migrations.downgrade(connection, location.name, target, destroy)
    )
    return target


def sql(url: Url, start: str = "base", to: str = "head", *, schema: str | None = None) -> str:
    """Return the SQL that upgrades or downgrades from one revision to another, without connecting.

    Args:
        url: A database URL or file path, which selects the SQL dialect.
        start: The revision that the database has.
        to: The target revision.
        schema: The PostgreSQL schema that holds the tables.

    Raises:
        InvalidArgument: An argument is invalid.
        Unavailable: This process is running another migration.
    """
    location = parse_database_url(url, schema)
    return migrations.generate_sql(
        location.kind,
        location.schema,
        start=migrations.validate_target_revision(start, "start"),
        target=migrations.validate_target_revision(to, "to"),
    )


def history() -> dict[str, str]:
    """Return each schema revision with a description of what it adds, oldest first."""
    return migrations.get_revision_titles()


def build_threads_table(schema: str | None = None) -> Table:
    """Return a SQLAlchemy table of the threads, for your own joins and foreign keys. Do not write to it.

    It has its own `MetaData`, so your `create_all` and Alembic do not create it.

    Args:
        schema: The PostgreSQL schema that holds the tables.

    Returns:
        A table with the primary key `(owner, thread_id)`, and the columns that are not bookkeeping.
    """
    columns = [
        Column(column.name, column.type, primary_key=column.primary_key, nullable=column.nullable)
        for column in threads.c[_PUBLIC_THREAD_COLUMNS]
    ]
    return Table(threads.name, MetaData(), *columns, schema=schema)


def include_name(name: str | None, type_: str, parent_names: Any) -> bool:
    """Exclude threadstore's tables from your own Alembic autogenerate. Pass it to `context.configure`.

    Args:
        name: The name of a database object.
        type_: The type of the object, such as `"table"`.
        parent_names: Alembic's names for the object's parents, which are not used.

    Returns:
        False for a threadstore table, and True for any other object.
    """
    return not (type_ == "table" and (name or "").startswith(TABLE_PREFIX))


async def _inspect_schema[T](
    url: Url, schema: str | None, timeout: float, function: Callable[[Connection, str], T]
) -> T:
    """Call `function(connection, database_name)` without creating the database or locking it."""
    database = create_database(parse_database_url(url, schema), Settings(timeout=timeout, create=False))
    return await database.migrate(lambda connection: function(connection, database.name), locked=False)
