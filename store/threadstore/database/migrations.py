"""Schema revisions: checking the revision of a database, and running Alembic to change or inspect it.

Alembic is slow to import, so opening a database that is already at the head revision does not use it.
"""

import asyncio
import io
import logging
import reprlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection, column, inspect, literal_column, select, table, text
lazy from alembic import command
lazy from alembic.autogenerate import compare_metadata
lazy from alembic.config import Config
lazy from alembic.migration import MigrationContext
lazy from alembic.script import ScriptDirectory

from threadstore.database.protocol import PENDING_VACUUM_TABLE, Settings
from threadstore.database.tables import (
    DERIVED_COLUMNS,
    FULLTEXT_INDEX,
    SCHEMA,
    SEARCH_TABLE_PREFIX,
    TABLE_PREFIX,
    VERSION_TABLE,
)
from threadstore.database.tables.runs import changes
from threadstore.database.url import DatabaseKind
from threadstore.errors import Conflict, InvalidArgument, NotFound, SchemaMismatch, Unavailable

type _Direction = Literal["upgrade", "downgrade"]


def _find_migrations_directory() -> Path:
    package_directory = Path(__file__).parents[1]
    if (package_directory / "migrations").is_dir():
        return package_directory / "migrations"
    # An editable install leaves the migrations at the root of the checkout.
    return package_directory.parents[1] / "migrations"


_MIGRATIONS_DIRECTORY = _find_migrations_directory()
REVISIONS = sorted(path.name[:4] for path in (_MIGRATIONS_DIRECTORY / "versions").glob("[0-9]*.py"))
HEAD_REVISION = REVISIONS[-1]
BASE_REVISION = "base"
"""The revision of a database that has no threadstore tables."""
_REVISION_ORDER = [BASE_REVISION, *REVISIONS]
_RENAMED_COLUMNS = ("incarnation_id",)
"""A downgrade keeps the values of these columns, under their earlier names."""

MIGRATION_LOCK = threading.Lock()
"""Alembic keeps its context in module globals, so concurrent migrations in one process corrupt each other."""
# `generate_sql` blocks its event loop, which the migration that holds the lock may need in order to finish.
_GENERATE_SQL_TIMEOUT_SECONDS = 5.0


# Revision checks


def validate_target_revision(revision: str, name: str) -> str:
    """Return `revision` with "head" resolved. `name` is the parameter that an error reports."""
    if revision != "head" and revision not in _REVISION_ORDER:
        raise InvalidArgument(
            f"{name}={reprlib.repr(revision)} is not a schema revision. "
            f"Use {', '.join(_REVISION_ORDER)} or head."
        )
    return HEAD_REVISION if revision == "head" else revision


def read_revision(connection: Connection) -> str | None:
    """Return the schema revision of the database, or None if it has no threadstore tables."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(text(f"SELECT max(version_num) FROM {VERSION_TABLE}"))
    return revision


def needs_upgrade(database_name: str, revision: str | None, settings: Settings) -> bool:
    """Return True if a database at `revision` must be upgraded before a store can use it.

    Raises:
        NotFound: The database has no threadstore tables, and `settings.create` is False.
        SchemaMismatch: `revision` is from a later release, or is outdated and `settings.upgrade` is False.
    """
    if revision is None and not settings.create:
        raise NotFound(f"The database {database_name} has no threadstore tables.")
    _require_known_revision(database_name, revision)
    if revision != HEAD_REVISION and not settings.upgrade:
        raise SchemaMismatch(_describe_outdated_schema(database_name, revision))
    return revision != HEAD_REVISION


def _require_known_revision(database_name: str, revision: str | None) -> None:
    if revision is not None and revision not in REVISIONS:
        raise SchemaMismatch(
            f"The database {database_name} has schema revision {revision!r}, and this release of threadstore "
            f"supports revisions up to {HEAD_REVISION!r}. Upgrade threadstore. The database was not changed."
        )


def _describe_outdated_schema(database_name: str, revision: str | None) -> str:
    contents = "no threadstore tables" if revision is None else f"schema revision {revision!r}"
    return (
        f"The database {database_name} has {contents}, and this release of threadstore needs revision "
        f"{HEAD_REVISION!r}. Run `threadstore db upgrade --db URL`."
    )


# Running Alembic


@contextmanager
def hold_migration_lock(timeout: float) -> Iterator[None]:
    """Hold `MIGRATION_LOCK`, blocking the calling thread for up to `timeout` seconds to acquire it."""
    if not MIGRATION_LOCK.acquire(timeout=timeout):
        raise _build_lock_timeout_error(timeout)
    try:
        yield
    finally:
        MIGRATION_LOCK.release()


@asynccontextmanager
async def hold_migration_lock_async(timeout: float) -> AsyncIterator[None]:
    """Hold `MIGRATION_LOCK`, polling for up to `timeout` seconds so as not to block the event loop."""
    deadline = time.monotonic() + timeout
    while not MIGRATION_LOCK.acquire(blocking=False):
        if time.monotonic() >= deadline:
            raise _build_lock_timeout_error(timeout)
        await asyncio.sleep(0.01)
    try:
        yield
    finally:
        MIGRATION_LOCK.release()


def _build_lock_timeout_error(timeout: float) -> Unavailable:
    return Unavailable(
        f"This process is running another migration, which did not finish within {timeout} seconds. "
        "Try again when it has finished."
    )


@contextmanager
def _suppress_alembic_logging() -> Iterator[None]:
    """Hide Alembic's progress messages, which would look like the host application's own migrations."""
    logger = logging.getLogger("alembic")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def build_alembic_config(output: io.StringIO | None = None, **attributes: Any) -> Config:
    """Return an Alembic configuration that passes `attributes` to migrations/env.py."""
    config = Config(attributes=attributes, output_buffer=output)
    config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
    return config


def _run_alembic(
    direction: _Direction, target: str, output: io.StringIO | None = None, **attributes: Any
) -> None:
    """Migrate to `target`, or write the SQL to `output` if it is given."""
    with _suppress_alembic_logging():
        config = build_alembic_config(output, drop_version_table=target.endswith(BASE_REVISION), **attributes)
        run_command = command.upgrade if direction == "upgrade" else command.downgrade
        run_command(config, target, sql=output is not None)


def get_revision_titles() -> dict[str, str]:
    with _suppress_alembic_logging():
        scripts = ScriptDirectory.from_config(build_alembic_config())
        return {revision: scripts.get_revision(revision).doc for revision in REVISIONS}


def generate_sql(kind: DatabaseKind, schema: str | None, start: str, target: str) -> str:
    """Return the SQL that migrates from revision `start` to revision `target`, without connecting."""
    output = io.StringIO()
    if start != target:
        is_upgrade = _REVISION_ORDER.index(start) < _REVISION_ORDER.index(target)
        with hold_migration_lock(_GENERATE_SQL_TIMEOUT_SECONDS):
            _run_alembic(
                "upgrade" if is_upgrade else "downgrade",
                f"{start}:{target}",
                output,
                dialect=kind,
                schema=schema,
                create_schema=start == BASE_REVISION,
            )
    return output.getvalue()


# Upgrades and downgrades


def upgrade(
    connection: Connection,
    database_name: str,
    schema: str | None = None,
    target: str = HEAD_REVISION,
    progress: Callable[[str, int, int], object] | None = None,
) -> None:
    if not _needs_migration(connection, database_name, "upgrade", target):
        return
    # Even with IF NOT EXISTS, CREATE SCHEMA requires a privilege that the schema's owner may lack.
    if schema is not None and not inspect(connection).has_schema(schema):
        connection.exec_driver_sql(f'CREATE SCHEMA "{schema}"')
    start = read_revision(connection) or BASE_REVISION
    revisions = _REVISION_ORDER[_REVISION_ORDER.index(start) + 1 : _REVISION_ORDER.index(target) + 1]
    steps = enumerate(revisions, 1)

    def report_next_step(**_: Any) -> None:
        for step_number, revision in islice(steps, 1):
            if start != BASE_REVISION:
                logging.getLogger("threadstore").info(
                    "Upgrading %s to revision %s (%d of %d).",
                    database_name,
                    revision,
                    step_number,
                    len(revisions),
                )
            if progress:
                progress(revision, step_number, len(revisions))

    report_next_step()
    _run_alembic("upgrade", target, connection=connection, on_version_apply=report_next_step)


def downgrade(connection: Connection, database_name: str, target: str, destroy: bool) -> None:
    if not _needs_migration(connection, database_name, "downgrade", target):
        return
    if not destroy and (lost_objects := _find_downgrade_data_loss(connection, target)):
        raise Conflict(
            f"Downgrading {database_name} to {target} would destroy the data in {', '.join(lost_objects)}."
        )
    _run_alembic("downgrade", target, connection=connection)


def _needs_migration(connection: Connection, database_name: str, direction: _Direction, target: str) -> bool:
    """Return False if the database is at `target`, and raise if `target` is in the other direction."""
    revision = read_revision(connection)
    _require_known_revision(database_name, revision)
    revision = revision or BASE_REVISION
    step_count = _REVISION_ORDER.index(target) - _REVISION_ORDER.index(revision)
    if step_count and (step_count > 0) != (direction == "upgrade"):
        raise InvalidArgument(
            f"The database {database_name} is at revision {revision}, so it cannot {direction} to {target}."
        )
    return step_count != 0


def _find_downgrade_data_loss(connection: Connection, target: str) -> list[str]:
    """Return the tables and columns whose data a downgrade to `target` would drop.

    The downgrade runs in a savepoint that is rolled back, so that no revision has to declare what it drops.
    """
    tables_before = _read_column_defaults(connection)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"LOCK TABLE {', '.join(tables_before)}")
    with connection.begin_nested() as savepoint:
        _run_alembic("downgrade", target, connection=connection)
        tables_after = _read_column_defaults(connection)
        savepoint.rollback()

    def has_rows(table_name: str, *conditions: Any) -> bool:
        query: Any = select(literal_column("1")).select_from(table(table_name)).where(*conditions).limit(1)
        return connection.scalar(query) is not None

    lost_tables = [name for name in tables_before if name not in tables_after and has_rows(name)]
    lost_columns = [
        f"{table_name}.{column_name}"
        for table_name, remaining_columns in tables_after.items()
        for column_name, default in tables_before.get(table_name, {}).items()
        if column_name not in (*remaining_columns, *DERIVED_COLUMNS, *_RENAMED_COLUMNS)
        and has_rows(table_name, column(column_name).is_distinct_from(text(default or "NULL")))
    ]
    return lost_tables + lost_columns


def _read_column_defaults(connection: Connection) -> dict[str, dict[str, str | None]]:
    """Return the default of each column, for each threadstore table that cannot be rebuilt."""
    inspector = inspect(connection)
    return {
        name: {reflected["name"]: reflected["default"] for reflected in inspector.get_columns(name)}
        for name in sorted(inspector.get_table_names())
        if name.startswith(TABLE_PREFIX)
        and not name.startswith((SEARCH_TABLE_PREFIX, VERSION_TABLE, PENDING_VACUUM_TABLE, changes.name))
    }


# Comparing a database with the models


def is_modeled_object(name: str | None, object_type: str, _parent_names: Any) -> bool:
    """Filter out the host application's tables, and the objects that only a migration declares."""
    name = name or ""
    return not name.startswith((FULLTEXT_INDEX, PENDING_VACUUM_TABLE)) and (
        object_type != "table" or name.startswith(TABLE_PREFIX)
    )


def find_schema_differences(connection: Connection, database_name: str) -> list[str]:
    """Return one sentence for each difference between the database and the models."""
    revision = read_revision(connection)
    _require_known_revision(database_name, revision)
    if revision != HEAD_REVISION:
        return [_describe_outdated_schema(database_name, revision)]
    with _suppress_alembic_logging():
        options = {"version_table": VERSION_TABLE, "include_name": is_modeled_object}
        diffs = compare_metadata(MigrationContext.configure(connection, opts=options), SCHEMA)
    differences = [_describe_change(*diff[0] if isinstance(diff, list) else diff) for diff in diffs]
    if not _has_fulltext_index(connection):
        differences.append(f"The index {FULLTEXT_INDEX} is missing.")
    if connection.dialect.name == "sqlite" and not inspect(connection).has_table(PENDING_VACUUM_TABLE):
        differences.append(f"The table {PENDING_VACUUM_TABLE} is missing.")
    return differences


def _has_fulltext_index(connection: Connection) -> bool:
    if connection.dialect.name == "postgresql":
        query = "SELECT to_regclass(:name)::text"
    else:
        query = "SELECT name FROM sqlite_master WHERE name = :name"
    return connection.scalar(text(query), {"name": FULLTEXT_INDEX}) is not None


def _describe_change(operation: str, *details: Any) -> str:
    """Describe one of Alembic's diff tuples, such as `("add_column", schema, table_name, column)`."""
    action, _, subject = operation.partition("_")
    if action == "modify":
        _, table_name, column_name, *_ = details
        return f"The column {table_name}.{column_name} differs in its {subject} setting."
    if subject == "column":
        _, table_name, changed_column = details
        name = f"{table_name}.{changed_column.name}"
    else:
        name = details[0].name
    return f"The {subject} {name} is {'missing' if action == 'add' else 'unexpected'}."
