"""SQL constructs for both dialects, and the cache that compiles each statement once per database.

Statements are module constants built with SQLAlchemy Core. The drivers run the compiled SQL directly.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

from sqlalchemy import (
    BigInteger,
    BindParameter,
    ClauseElement,
    ColumnElement,
    FromClause,
    and_,
    bindparam,
    literal_column,
    select,
)
from sqlalchemy.engine import Dialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from threadstore.validation import MAX_INT64

type Params = Mapping[str, Any]

_PARAMETER_PREFIX = "p_"  # SQLAlchemy reserves column names as parameter names in INSERT and UPDATE.

SHORT_READS: set[ClauseElement] = set()
"""The statements that were passed to `mark_short_read`."""

UNLIMITED: ColumnElement[int] = select(literal_column(str(MAX_INT64), BigInteger)).scalar_subquery()
"""A LIMIT for a whole thread, which makes PostgreSQL read it in index order instead of sorting it on disk."""


def mark_short_read[S: ClauseElement](statement: S) -> S:
    """Mark `statement` as short enough to run on SQLite's writer connection, where it delays writes."""
    SHORT_READS.add(statement)
    return statement


def bind_parameter(name: str, type_: Any = None) -> BindParameter[Any]:
    """Return a placeholder for `params[name]`."""
    return bindparam(_PARAMETER_PREFIX + name, type_=type_, required=False)


def build_opaque_limit(name: str) -> ColumnElement[int]:
    """Return a LIMIT of `params[name]` whose value is hidden from the query planner.

    When PostgreSQL estimates fewer rows than a visible limit, it reads and sorts all of them.
    """
    return select(bind_parameter(name, BigInteger)).scalar_subquery()


def match_thread(table: FromClause) -> ColumnElement[bool]:
    """Return a condition that selects the rows of `params["owner"]` and `params["thread_id"]`."""
    return and_(table.c.owner == bind_parameter("owner"), table.c.thread_id == bind_parameter("thread_id"))


class InList(FunctionElement[bool]):
    """`InList(column, bind_parameter(name))` is an IN condition that takes its list as one parameter."""

    # It declares no `type`: for a Boolean, SQLAlchemy would append `= 1`, which stops SQLite using an index.
    inherit_cache = True


@compiles(InList, "sqlite")
def _compile_in_list_for_sqlite(element: InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


@compiles(InList, "postgresql")
def _compile_in_list_for_postgresql(element: InList, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY({values})"


class UnnestList(FunctionElement[Any]):
    """`UnnestList(bind_parameter(name)).table_valued("value", name="value")` has one row per string."""

    inherit_cache = True


@compiles(UnnestList, "sqlite")
def _compile_unnest_for_sqlite(element: UnnestList, compiler: SQLCompiler, **options: Any) -> str:
    return f"json_each({compiler.process(element.clauses, **options)})"


@compiles(UnnestList, "postgresql")
def _compile_unnest_for_postgresql(element: UnnestList, compiler: SQLCompiler, **options: Any) -> str:
    return f"unnest({compiler.process(element.clauses, **options)}::text[])"


class CompiledStatement:
    """The SQL text of a statement, and the mapping from named parameters to its positional arguments."""

    def __init__(self, statement: ClauseElement, dialect: Dialect, schema: str | None) -> None:
        options: dict[str, Any] = (
            {"schema_translate_map": {None: schema}, "render_schema_translate": True} if schema else {}
        )
        compiled = statement.compile(dialect=dialect, **options)
        assert isinstance(compiled, SQLCompiler)
        self.sql = compiled.string
        # Each placeholder is either (parameter name, None) or (None, constant).
        self._placeholders = [
            (name.removeprefix(_PARAMETER_PREFIX), None)
            if name.startswith(_PARAMETER_PREFIX)
            else (None, compiled.params[name])
            for name in compiled.positiontup or ()
        ]
        names = [name for name, _ in self._placeholders]
        self._argument_getter = itemgetter(*names) if len(names) > 1 and None not in names else None

    def build_arguments(self, params: Params) -> Sequence[Any]:
        if self._argument_getter is not None:
            return cast(tuple[Any, ...], self._argument_getter(params))
        return [constant if name is None else params[name] for name, constant in self._placeholders]


class StatementCache(dict[ClauseElement, CompiledStatement]):
    """Compiles each statement on first use. Statements are module constants, so the size is bounded."""

    def __init__(self, dialect: Dialect, schema: str | None = None) -> None:
        self.dialect = dialect
        self.schema = schema

    def __missing__(self, statement: ClauseElement) -> CompiledStatement:
        compiled = self[statement] = CompiledStatement(statement, self.dialect, self.schema)
        return compiled
