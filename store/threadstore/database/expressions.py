"""SQL expressions that each dialect spells differently: the clock, change stamps and JSON parameters."""

from typing import Any

from sqlalchemy import BigInteger, Text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

# The clock has a resolution of one millisecond, and the Unix epoch is Julian day 2440587.5.
_SQLITE_TIME = "(CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
_SQLITE_NEXT_STAMPS = ", ".join(
    f"(SELECT coalesce(max(change_stamp), 0) + 1 FROM {table})"
    for table in ("threadstore_threads", "threadstore_changes")
)


class _DialectExpression(FunctionElement[Any]):
    """An expression without arguments, whose SQL is `sql_by_dialect[name]`."""

    inherit_cache = True
    sql_by_dialect: dict[str, str]


@compiles(_DialectExpression)
def _compile_dialect_expression(element: _DialectExpression, compiler: SQLCompiler, **_: Any) -> str:
    return element.sql_by_dialect[compiler.dialect.name]


class DatabaseTime(_DialectExpression):
    """The database's clock at the start of the statement, in microseconds since the Unix epoch."""

    inherit_cache = True
    type = BigInteger()
    sql_by_dialect = {  # noqa: RUF012
        "sqlite": _SQLITE_TIME,
        "postgresql": "CAST(extract(epoch FROM statement_timestamp()) * 1000000 AS BIGINT)",
    }


class ChangeStamp(_DialectExpression):
    """A number by which `ChangeSnapshot` tells whether the current write had committed.

    On SQLite it is a counter. The clock is its lower bound, so that deleting rows does not make it repeat.
    """

    inherit_cache = True
    type = BigInteger()
    sql_by_dialect = {  # noqa: RUF012
        "sqlite": f"max({_SQLITE_TIME}, {_SQLITE_NEXT_STAMPS})",
        "postgresql": "txid_current()",
    }


class ChangeSnapshot(_DialectExpression):
    """The stamps that the statement cannot see, as `lowest:next:pending,pending,...`."""

    inherit_cache = True
    type = Text()
    sql_by_dialect = {  # noqa: RUF012
        "sqlite": f"(SELECT stamp || ':' || stamp || ':' FROM (SELECT max({_SQLITE_NEXT_STAMPS}) AS stamp))",
        "postgresql": "CAST(txid_current_snapshot() AS TEXT)",
    }


class NextChangeStamp(_DialectExpression):
    """An upper bound on the stamps that the statement can see. Only a restored dump has higher ones."""

    inherit_cache = True
    type = BigInteger()
    sql_by_dialect = {  # noqa: RUF012
        "sqlite": f"max({_SQLITE_NEXT_STAMPS})",
        "postgresql": "txid_snapshot_xmax(txid_current_snapshot())",
    }


class JsonEntries(FunctionElement[Any]):
    """`JsonEntries(parameter).table_valued("key", "value")` has one row per entry of a JSON object.

    A key may repeat.
    """

    inherit_cache = True


@compiles(JsonEntries)
def _compile_json_entries(element: JsonEntries, compiler: SQLCompiler, **options: Any) -> str:
    function = "json_each" if compiler.dialect.name == "sqlite" else "json_each_text"
    return f"{function}({compiler.process(element.clauses, **options)})"
