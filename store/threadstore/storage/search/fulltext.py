"""The database's own full-text index, which finds the segments that contain a term's code.

Each segment is one document of that index. SQLite uses a contentless FTS5 table, which this module maintains.
PostgreSQL uses a GIN expression index, which the server maintains.
"""

import secrets
from collections.abc import Sequence
from typing import Any, Protocol

from sqlalchemy import (
    BigInteger,
    Select,
    Text,
    cast,
    column,
    func,
    insert,
    literal_column,
    or_,
    select,
    table,
)
from sqlalchemy.dialects.postgresql import TSQUERY

from threadstore.database.protocol import Database, Rows, Transaction
from threadstore.database.statements import Params, bind_parameter, build_opaque_limit
from threadstore.database.tables import FULLTEXT_INDEX
from threadstore.database.tables.search import search_segments
from threadstore.storage.search.segments import CODE_BYTES

SEGMENT_KEY_COLUMNS = (
    search_segments.c.first_position,
    search_segments.c.number,
    search_segments.c.owner,
    search_segments.c.thread_id,
    search_segments.c.document,
)


# The operations on the columns keep the planner from using a b-tree in place of the full-text index.
_EMPTY_TEXT, _ZERO = literal_column("''", Text), literal_column("0", BigInteger)
SEGMENT_FILTERS = (
    search_segments.c.first_position + _ZERO <= bind_parameter("last", BigInteger),
    search_segments.c.max_created_at + _ZERO >= bind_parameter("since", BigInteger),
    search_segments.c.min_created_at + _ZERO < bind_parameter("until", BigInteger),
)


def _limit_to_scope(query: Select[Any]) -> Select[Any]:
    """Add the conditions of `SearchRequest.params`. A scope's code may equal another's, or a word's."""
    parameters = {name: bind_parameter(name, Text) for name in ("owner", "thread_id")}
    scope = [
        or_(value.is_(None), search_segments.c[name] + _EMPTY_TEXT == value)
        for name, value in parameters.items()
    ]
    return query.where(*scope, *SEGMENT_FILTERS).limit(build_opaque_limit("limit"))


class FullTextIndex(Protocol):
    """The operations that differ between the two databases. `codes` is always a `Segment.codes` value."""

    async def find_segments(self, transaction: Transaction, codes: Sequence[bytes], params: Params) -> Rows:
        """Return the `SEGMENT_KEY_COLUMNS` of up to `params["limit"]` segments that contain all `codes`.

        `params` has those of a `SearchRequest`. Call it within `prefer_indexes`.
        """

    async def add_documents(self, transaction: Transaction, segment_codes: Sequence[bytes]) -> Sequence[int]:
        """Index segments that are about to be inserted, and return the `document` value for each."""

    async def remove_documents(self, transaction: Transaction, documents: Rows) -> None:
        """Remove deleted segments, given as `(document, codes)` rows."""

    async def has_document(self, transaction: Transaction, document: int, codes: bytes) -> bool:
        """Return True if a sample of `codes` finds `document`."""

    async def rebuild(self, transaction: Transaction) -> None:
        """Recreate the index from the stored segments."""

    async def scrub(self, database: Database) -> None:
        """Remove the codes of deleted documents from the index's storage, as far as a client can."""


# SQLite

_fts = table(
    FULLTEXT_INDEX,
    column(FULLTEXT_INDEX, Text),
    column("codes", Text),
    column("rowid", BigInteger),
    column("rank", BigInteger),
)
_INSERT_DOCUMENT = insert(_fts).values(rowid=bind_parameter("document"), codes=bind_parameter("codes"))
_DELETE_DOCUMENT = insert(_fts).values(
    {FULLTEXT_INDEX: "delete", "rowid": bind_parameter("document"), "codes": bind_parameter("codes")}
)
_DELETE_ALL_DOCUMENTS = insert(_fts).values({FULLTEXT_INDEX: "delete-all"})
_MERGE_PAGES = insert(_fts).values({FULLTEXT_INDEX: "merge", "rank": bind_parameter("page_count")})
_SELECT_TOTAL_CHANGES = select(func.total_changes())
_PAGES_PER_MERGE = 200
_MATCH_DOCUMENTS = select(_fts.c.rowid).where(_fts.c[FULLTEXT_INDEX].match(bind_parameter("query")))
_MATCH_ONE_DOCUMENT = _MATCH_DOCUMENTS.where(_fts.c.rowid == bind_parameter("document"))
_MATCH_FTS_SEGMENTS = _limit_to_scope(
    _MATCH_DOCUMENTS.with_only_columns(*SEGMENT_KEY_COLUMNS).where(
        search_segments.c.document == _fts.c.rowid + _ZERO
    )
)
_SELECT_LAST_DOCUMENT = select(func.max(search_segments.c.document))
_SELECT_NEXT_DOCUMENTS = (
    select(search_segments.c.document, search_segments.c.codes)
    .where(search_segments.c.document > bind_parameter("after"))
    .order_by(search_segments.c.document)
    .limit(literal_column("100"))
)
# A marker document that exists while FTS5 retains data of deleted text. The term is stored, and is not
# hexadecimal, so it cannot equal a code.
_SCRUB_MARKER_TERM = "remains"
_SCRUB_MARKER = {"document": 0, "codes": _SCRUB_MARKER_TERM, "query": _SCRUB_MARKER_TERM}
_COUNT_FTS_POSTINGS = (
    select(func.total(column("doc")))
    .select_from(table(f"{FULLTEXT_INDEX}_terms"))
    .where(column("term") != _SCRUB_MARKER_TERM)
)
_SUM_CODE_BYTES = select(func.total(func.length(search_segments.c.codes)))
_SAMPLED_CODE_COUNT = 4


def _format_codes(codes: bytes) -> str:
    return codes.hex(" ", CODE_BYTES)


class FTS5Index:
    """SQLite's `FullTextIndex`."""

    async def find_segments(self, transaction: Transaction, codes: Sequence[bytes], params: Params) -> Rows:
        query = " AND ".join(map(bytes.hex, codes))
        return await transaction.run_statement(_MATCH_FTS_SEGMENTS, {**params, "query": query})

    async def add_documents(self, transaction: Transaction, segment_codes: Sequence[bytes]) -> Sequence[int]:
        [(last_document,)] = await transaction.run_statement(_SELECT_LAST_DOCUMENT, {})
        first_document = (last_document or 0) + 1
        for document, codes in enumerate(segment_codes, first_document):
            await transaction.run_statement(
                _INSERT_DOCUMENT, {"document": document, "codes": _format_codes(codes)}
            )
        return range(first_document, first_document + len(segment_codes))

    async def remove_documents(self, transaction: Transaction, documents: Rows) -> None:
        for document, codes in documents:
            await transaction.run_statement(
                _DELETE_DOCUMENT, {"document": document, "codes": _format_codes(codes)}
            )
        if documents and not await transaction.run_statement(_MATCH_DOCUMENTS, _SCRUB_MARKER):
            await transaction.run_statement(_INSERT_DOCUMENT, _SCRUB_MARKER)

    async def has_document(self, transaction: Transaction, document: int, codes: bytes) -> bool:
        if not codes:
            return True
        tokens = _format_codes(codes).split()
        query = " ".join(tokens[:: -(len(tokens) // _SAMPLED_CODE_COUNT + 1)])
        return bool(
            await transaction.run_statement(_MATCH_ONE_DOCUMENT, {"query": query, "document": document})
        )

    async def rebuild(self, transaction: Transaction) -> None:
        # FTS5 can delete a document only given its exact codes, which corruption may have changed.
        await transaction.run_statement(_DELETE_ALL_DOCUMENTS, {})
        document = 0
        while rows := await transaction.run_statement(_SELECT_NEXT_DOCUMENTS, {"after": document}):
            for document, codes in rows:
                if type(codes) is bytes:
                    params = {"document": document, "codes": _format_codes(codes)}
                    await transaction.run_statement(_INSERT_DOCUMENT, params)

    async def scrub(self, database: Database) -> None:
        # FTS5 retains deleted terms until it merges its b-trees. Other writes commit between the steps.
        async def merge_pages(transaction: Transaction, page_count: int) -> bool:
            [(old_changes,)] = await transaction.run_statement(_SELECT_TOTAL_CHANGES, {})
            await transaction.run_statement(_MERGE_PAGES, {"page_count": page_count})
            [(new_changes,)] = await transaction.run_statement(_SELECT_TOTAL_CHANGES, {})
            return bool(new_changes - old_changes > 1)  # The command itself counts as one change.

        async def start_merge(transaction: Transaction) -> None:
            if await transaction.run_statement(_MATCH_DOCUMENTS, _SCRUB_MARKER):
                await transaction.run_statement(_DELETE_DOCUMENT, _SCRUB_MARKER)
                await merge_pages(transaction, -_PAGES_PER_MERGE)  # A negative count selects every b-tree.

        if await database.run_statement(_MATCH_DOCUMENTS, _SCRUB_MARKER):
            await database.write(start_merge)
            while await database.write(lambda transaction: merge_pages(transaction, _PAGES_PER_MERGE)):
                pass


async def is_fulltext_consistent(transaction: Transaction) -> bool:
    """Return True if a full scan of FTS5 finds as many codes as the segments contain. SQLite only."""
    [(posting_count,)] = await transaction.run_statement(_COUNT_FTS_POSTINGS, {})
    [(code_bytes,)] = await transaction.run_statement(_SUM_CODE_BYTES, {})
    return bool(posting_count * CODE_BYTES == code_bytes)


# PostgreSQL

# This must match the expression of the GIN index exactly.
_CODES_TSVECTOR = literal_column(
    "array_to_tsvector(string_to_array("
    r"rtrim(regexp_replace(encode(codes, 'hex'), '.{6}', '\& ', 'g')), ' '))",
    Text,
)
_MATCH_GIN_SEGMENTS = _limit_to_scope(
    select(*SEGMENT_KEY_COLUMNS).where(
        _CODES_TSVECTOR.bool_op("@@")(cast(bind_parameter("query", Text), TSQUERY))
    )
)


class GINIndex:
    """PostgreSQL's `FullTextIndex`. The server keeps it consistent with the rows, so it needs no upkeep."""

    async def find_segments(self, transaction: Transaction, codes: Sequence[bytes], params: Params) -> Rows:
        query = " & ".join(map(bytes.hex, codes))
        return await transaction.run_statement(_MATCH_GIN_SEGMENTS, {**params, "query": query})

    async def add_documents(self, transaction: Transaction, segment_codes: Sequence[bytes]) -> Sequence[int]:
        return [secrets.randbits(63) for _ in segment_codes]

    async def remove_documents(self, transaction: Transaction, documents: Rows) -> None:
        pass

    async def has_document(self, transaction: Transaction, document: int, codes: bytes) -> bool:
        return True

    async def rebuild(self, transaction: Transaction) -> None:
        pass

    async def scrub(self, database: Database) -> None:
        pass


_INDEXES: dict[str, FullTextIndex] = {"sqlite": FTS5Index(), "postgresql": GINIndex()}


def get_fulltext_index(kind: str) -> FullTextIndex:
    """Return the implementation for a `Database.kind`."""
    return _INDEXES[kind]


async def scrub_index(database: Database) -> None:
    """Remove the codes of deleted text, because the hash of a short secret can be reversed by brute force."""
    await get_fulltext_index(database.kind).scrub(database)
