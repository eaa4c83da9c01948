"""Statements over the rows of one thread that have one of a list of ids."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import ClauseElement, ColumnElement, Table

from threadstore.database.protocol import Reader, Rows
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.storage.headers import ThreadKey

_MAX_SINGLE_LOOKUPS = 32


class IdStatement:
    """A statement that runs once for each of a few ids, and once for all of many.

    Given a list of ids, PostgreSQL may read all of the thread's rows. Only a long list justifies that.

    Args:
        table: A table with an `id` column.
        build_statement: Returns the statement, given a condition on the rows of `table`.
    """

    def __init__(self, table: Table, build_statement: Callable[[ColumnElement[bool]], ClauseElement]) -> None:
        self._for_one_id = build_statement(match_thread(table) & (table.c.id == bind_parameter("id")))
        self._for_many_ids = build_statement(match_thread(table) & InList(table.c.id, bind_parameter("ids")))

    async def run_for_ids(
        self, reader: Reader, thread_key: ThreadKey, ids: Sequence[str], **params: Any
    ) -> Rows:
        """Run the statement for distinct `ids`, and return all of its rows, in no particular order."""
        run = reader.fetch_rows if getattr(self._for_one_id, "is_select", False) else reader.run_statement
        params.update(thread_key)
        if len(ids) > _MAX_SINGLE_LOOKUPS:
            return await run(self._for_many_ids, {**params, "ids": list(ids)})
        return [row for row_id in ids for row in await run(self._for_one_id, {**params, "id": row_id})]
