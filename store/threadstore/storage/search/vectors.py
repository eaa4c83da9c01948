"""Store embeddings, and find the nearest ones with sqlite-vec or pgvector.

Only the comparison needs an extension. Any process can therefore delete vectors, as erasure requires.
"""

import json
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakSet

from sqlalchemy import (
    BigInteger,
    Select,
    Table,
    Text,
    and_,
    cast,
    delete,
    exists,
    func,
    literal_column,
    select,
    text,
    union_all,
)
from sqlalchemy.types import UserDefinedType

from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, messages
from threadstore.database.tables.search import search_vectors
from threadstore.errors import Unavailable
from threadstore.storage.headers import ThreadKey
from threadstore.storage.paths import IS_VISIBLE
from threadstore.storage.search.batches import Entry
from threadstore.storage.search.ranges import BRANCH_POSITION
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.segments import MESSAGE_ROLES
lazy from threadstore.database.sqlite_worker import SQLiteTransaction

NEIGHBOR_COUNT = 100

_vectors = search_vectors.c
_SELECT_PGVECTOR_TYPE = text("SELECT to_regtype('vector')::text")
_CREATE_PGVECTOR = text("CREATE EXTENSION IF NOT EXISTS vector")
_connections_with_extension: WeakSet[object] = WeakSet()


class Neighbor(NamedTuple):
    entry: Entry
    relevance: float
    """The similarity to the query: 1 for the nearest entry, and near 0 for the farthest that is returned."""


class _PgVector(UserDefinedType[Any]):
    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "vector"


def match_vectors_of(table: Table) -> Any:
    """Return a condition that pairs the rows of a table of messages with the vectors of their version."""
    # The concatenation keeps the planner from joining by version, which many rows may share.
    return and_(
        *(_vectors[name] == table.c[name] for name in ("owner", "thread_id", "id")),
        _vectors.version + literal_column("''") == table.c.version,
    )


_DELETE_THREAD_VECTORS = delete(search_vectors).where(match_thread(search_vectors))
_DELETE_STALE_VECTORS = _DELETE_THREAD_VECTORS.where(
    *(~exists().where(match_vectors_of(table)) for table in (messages, branches))
)


async def delete_thread_vectors(transaction: Transaction, key: ThreadKey) -> None:
    await transaction.run_statement(_DELETE_THREAD_VECTORS, key)


async def delete_stale_vectors(transaction: Transaction, key: ThreadKey) -> None:
    """Delete the vectors of the versions that are neither in the transcript nor on a branch."""
    await transaction.run_statement(_DELETE_STALE_VECTORS, key)


def encode_vector(kind: str, vector: array[float]) -> bytes | list[float]:
    """Return the value of the `vector` column on a `Database.kind`."""
    return vector.tobytes() if kind == "sqlite" else vector.tolist()


# The extensions


async def require_extension(database: Database) -> None:
    """Check that the database can compare vectors. On PostgreSQL, create the extension if necessary.

    Raises:
        Unavailable: The extension is not installed.
    """
    if database.kind == "sqlite":
        await database.read(_load_sqlite_vec)
        return
    reason = "The type `vector` is not in the search_path."
    [(type_name,)] = await database.run_statement(_SELECT_PGVECTOR_TYPE, {})
    if type_name is None:
        try:
            await database.write(lambda transaction: transaction.run_statement(_CREATE_PGVECTOR, {}))
        except Unavailable as error:  # Another process may have created it concurrently.
            reason = str(error)
        [(type_name,)] = await database.run_statement(_SELECT_PGVECTOR_TYPE, {})
    if type_name is None:
        raise Unavailable(
            "Store(embed=) needs the pgvector extension. Install it on the PostgreSQL server, and run "
            f"`CREATE EXTENSION vector` in the database. {reason}"
        )


async def _load_sqlite_vec(transaction: Transaction) -> None:
    """Load the extension into the connection of a SQLite transaction, unless it is already loaded."""
    assert isinstance(transaction, SQLiteTransaction)
    connection = transaction.connection
    if connection in _connections_with_extension:
        return
    try:
        import sqlite_vec  # type: ignore[import-untyped]
    except ImportError:
        raise Unavailable(
            "Store(embed=) needs the sqlite-vec extension. Run: pip install 'threadstore[sqlite-vec]'"
        ) from None
    if not hasattr(connection, "enable_load_extension"):
        raise Unavailable("Store(embed=) needs sqlite-vec, and this build of Python cannot load extensions.")
    connection.enable_load_extension(True)
    try:
        sqlite_vec.load(connection)
    finally:
        connection.enable_load_extension(False)
    _connections_with_extension.add(connection)


# Nearest neighbors


@cache
def _build_neighbors_query(kind: str, scope_columns: tuple[str, ...], include_branches: bool) -> Select[Any]:
    """Return a query that compares every vector in the scope, so that its result is exact."""
    query_vector = bind_parameter("vector", Text)
    if kind == "sqlite":
        distance: Any = func.vec_distance_cosine(_vectors.vector, bind_parameter("vector"))
    else:
        query_value = select(cast(query_vector, _PgVector())).scalar_subquery()
        distance = func.cosine_distance(cast(_vectors.vector, _PgVector()), query_value)

    def select_distances(table: Table, position: Any, *conditions: Any) -> Select[Any]:
        columns = (_vectors.owner, _vectors.thread_id, position.label("position"), _vectors.chunk_index)
        # The distance from a zero vector is NULL on SQLite, and NaN on PostgreSQL, where that sorts last.
        return select(*columns, _vectors.version, func.coalesce(distance, 2).label("distance")).where(
            *(_vectors[name] == bind_parameter(name) for name in scope_columns),
            match_vectors_of(table),
            _vectors.model == bind_parameter("model"),
            InList(table.c.role, bind_parameter("roles")),
            table.c.created_at >= bind_parameter("since", BigInteger),
            table.c.created_at < bind_parameter("until", BigInteger),
            *conditions,
        )

    queries = [select_distances(messages, messages.c.position)]
    if include_branches:
        queries.append(select_distances(branches, BRANCH_POSITION, IS_VISIBLE))
    rows = union_all(*queries).subquery().c
    # Equal messages are one neighbor, or a system prompt that every thread has could be all of them.
    copy_number = func.row_number().over(
        partition_by=(rows.version, rows.chunk_index), order_by=(rows.position, rows.owner, rows.thread_id)
    )
    numbered = select(*rows, copy_number.label("copy_number")).subquery().c
    return (
        select(numbered.owner, numbered.thread_id, numbered.position, numbered.chunk_index, numbered.distance)
        .where(numbered.copy_number == literal_column("1"))
        .order_by(numbered.distance, numbered.version, numbered.chunk_index)
        .limit(literal_column(str(NEIGHBOR_COUNT + 1)))
    )


async def find_neighbors(
    database: Database, request: SearchRequest, model: int, vector: array[float]
) -> Sequence[Neighbor]:
    """Return up to `NEIGHBOR_COUNT` entries that are similar to `vector`, the nearest first."""
    scope_columns = tuple(name for name in ("owner", "thread_id") if request.params[name] is not None)
    statement = _build_neighbors_query(database.kind, scope_columns, request.include_branches)
    roles = MESSAGE_ROLES if request.tool is None else ("user", "assistant", "tool")
    params = request.params | {
        "model": model,
        "vector": vector.tobytes() if database.kind == "sqlite" else json.dumps(vector.tolist()),
        "roles": list(filter(request.accepts_role, roles)),
    }

    async def read_distances(transaction: Transaction) -> Sequence[Any]:
        if database.kind == "sqlite":
            await _load_sqlite_vec(transaction)
        return await transaction.run_statement(statement, params)

    # The extensions round differently.
    similarities = [
        (Entry(*location), round(1 - distance, 4))
        for *location, distance in await database.read(read_distances)
        if distance < 1
    ]
    floor = similarities[-1][1] if len(similarities) > NEIGHBOR_COUNT else 0
    return [
        Neighbor(entry, (similarity - floor) / (similarities[0][1] - floor))
        for entry, similarity in similarities
        if similarity > floor
    ]
