"""The `db` commands, which create, migrate and check the database schema, and vacuum the database."""

from typing import Annotated

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    YesOption,
    exit_with_error,
    require_confirmation,
    wrap_async_command,
)
from threadstore.cli.output import print_json, print_line, print_result, print_table
lazy from threadstore import Conflict, InvalidArgument, Store, schema

SchemaOption = Annotated[str | None, typer.Option("--schema", metavar="NAME", help="A PostgreSQL schema.")]
TimeoutOption = Annotated[float, typer.Option(metavar="SECONDS", help="The timeout for acquiring a lock.")]
SqlOption = Annotated[bool, typer.Option("--sql", help="Print the SQL statements, without connecting.")]
StartRevisionOption = Annotated[
    str | None, typer.Option("--from", metavar="REVISION", help="With --sql: the revision to start from.")
]


async def upgrade_schema(
    target_revision: Annotated[
        str, typer.Argument(metavar="[REVISION]", help="The target revision, by default the newest.")
    ] = "head",
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    schema_name: SchemaOption = None,
    as_sql: SqlOption = False,
    start_revision: StartRevisionOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Create the tables, or upgrade them to a later revision."""
    if as_sql:
        _print_sql(database_url, schema_name, start_revision or "base", target_revision, is_upgrade=True)
        return
    _reject_start_revision(start_revision)
    revision = await schema.upgrade(
        database_url, target_revision, schema=schema_name, timeout=timeout, progress=_print_progress
    )
    print_line(f"The schema is at revision {revision}.")


async def downgrade_schema(
    target_revision: Annotated[
        str, typer.Argument(metavar="REVISION", help="The target revision, or base to drop all tables.")
    ],
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    schema_name: SchemaOption = None,
    as_sql: SqlOption = False,
    start_revision: StartRevisionOption = None,
    timeout: TimeoutOption = 30,
    assume_yes: YesOption = False,
) -> None:
    """Downgrade to an earlier revision. Prompts for confirmation if that deletes data."""
    if as_sql:
        _print_sql(database_url, schema_name, start_revision or "head", target_revision, is_upgrade=False)
        return
    _reject_start_revision(start_revision)
    try:
        revision = await schema.downgrade(
            database_url, target_revision, destroy=assume_yes, schema=schema_name, timeout=timeout
        )
    except Conflict as data_loss:
        require_confirmation(f"{data_loss} Continue?", assume_yes)
        revision = await schema.downgrade(
            database_url, target_revision, destroy=True, schema=schema_name, timeout=timeout
        )
    print_line(f"The schema is at revision {revision}.")


async def show_current_revision(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    schema_name: SchemaOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the database's schema revision."""
    revision = await schema.current(database_url, schema=schema_name) or "base"
    *_, head_revision = schema.history()
    summary = f"{revision} (head)" if revision == head_revision else revision
    print_result({"current": revision, "head": head_revision}, summary, as_json=as_json)


async def list_schema_revisions(as_json: JsonOption = False) -> None:
    """List the schema revisions of this release."""
    if as_json:
        print_json(schema.history())
    else:
        print_table(["Revision", "Adds"], schema.history().items())


async def check_schema(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL, schema_name: SchemaOption = None
) -> None:
    """Exit with status 1 if the schema differs from this release's."""
    if differences := await schema.check(database_url, schema=schema_name):
        exit_with_error(*differences)
    print_line("The schema is up to date.")


async def vacuum_database(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    schema_name: SchemaOption = None,
    only_if_pending: Annotated[
        bool, typer.Option("--if-pending", help="Do nothing unless data was destroyed since the last vacuum.")
    ] = False,
    timeout: TimeoutOption = 30,
) -> None:
    """Remove the last fragments of destroyed text. On SQLite, this rewrites the file and blocks writes."""
    async with Store(database_url, create=False, upgrade=False, schema=schema_name, timeout=timeout) as store:
        has_run = await store.vacuum(only_if_pending=only_if_pending)
    print_line("Vacuumed the database." if has_run else "No vacuum is pending.")


def _print_sql(
    database_url: str, schema_name: str | None, start_revision: str, target_revision: str, *, is_upgrade: bool
) -> None:
    statements = schema.sql(database_url, start_revision, target_revision, schema=schema_name)
    revisions = ["base", *schema.history(), "head"]
    if statements and (revisions.index(start_revision) < revisions.index(target_revision)) != is_upgrade:
        raise InvalidArgument(
            f"Migrating from revision {start_revision} to {target_revision} requires "
            f"`threadstore db {'downgrade' if is_upgrade else 'upgrade'}`."
        )
    print_line(statements.rstrip())


def _print_progress(revision: str, step_number: int, step_count: int) -> None:
    typer.echo(f"[{step_number}/{step_count}] Applying {revision}: {schema.history()[revision]}", err=True)


def _reject_start_revision(start_revision: str | None) -> None:
    if start_revision is not None:
        raise InvalidArgument(
            f"--from {start_revision!r} requires --sql. Without --sql, the migration starts at the "
            "database's current revision."
        )


app = typer.Typer(help="Create, migrate, check and vacuum the database.", no_args_is_help=True)
app.command("upgrade")(wrap_async_command(upgrade_schema))
app.command("downgrade")(wrap_async_command(downgrade_schema))
app.command("current")(wrap_async_command(show_current_revision))
app.command("history")(wrap_async_command(list_schema_revisions))
app.command("check")(wrap_async_command(check_schema))
app.command("vacuum")(wrap_async_command(vacuum_database))
