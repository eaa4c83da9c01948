"""Keep PostgreSQL's planner on the indexes that the search statements rely on."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import ColumnElement, Table, Text, func, select, true
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import bind_parameter

_SETTINGS = ("enable_seqscan", "enable_hashjoin", "enable_mergejoin")
_SELECT_SETTINGS = select(*map(func.current_setting, _SETTINGS))
_SET_LOCALLY = select(*(func.set_config(name, bind_parameter(name, Text), true()) for name in _SETTINGS))


@asynccontextmanager
async def prefer_indexes(database: Database, transaction: Transaction) -> AsyncIterator[None]:
    """Disable the plans that read a whole table, for the statements in the block.

    The planner underestimates the cost of the GIN index's expression, overestimates the number of outdated
    threads, and has no statistics for rows that were just imported.
    """
    if database.kind == "sqlite":
        yield
        return
    # The setting ends with the transaction, but an application's transaction goes on. An error undoes it.
    previous_rows = await transaction.run_statement(_SELECT_SETTINGS, {}) if database.is_bound else ()
    await transaction.run_statement(_SET_LOCALLY, dict.fromkeys(_SETTINGS, "off"))
    yield
    for values in previous_rows:
        await transaction.run_statement(_SET_LOCALLY, dict(zip(_SETTINGS, values, strict=True)))


class _InThreadList(FunctionElement[bool]):
    inherit_cache = True


def match_listed_threads(table: Table) -> ColumnElement[bool]:
    """Return a condition that selects the rows of `params["owner"]` and `params["thread_ids"]`."""
    return _InThreadList(
        table.c.owner, table.c.thread_id, bind_parameter("owner"), bind_parameter("thread_ids")
    )


@compiles(_InThreadList, "sqlite")
def _compile_thread_list_for_sqlite(element: _InThreadList, compiler: SQLCompiler, **options: Any) -> str:
    owner_column, id_column, owner, ids = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{owner_column} = {owner} AND {id_column} IN (SELECT value FROM json_each({ids}))"


@compiles(_InThreadList, "postgresql")
def _compile_thread_list_for_postgresql(element: _InThreadList, compiler: SQLCompiler, **options: Any) -> str:
    owner_column, id_column, owner, ids = (compiler.process(clause, **options) for clause in element.clauses)
    # With a constant owner, the planner reads all of that owner's rows whenever it expects few of them.
    listed_keys = f"SELECT {owner}::text || left(listed, 0), listed FROM unnest({ids}::text[]) AS listed"
    return f"({owner_column}, {id_column}) IN ({listed_keys})"
