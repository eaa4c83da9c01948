"""The parents that inactive messages and drafts lost to a removal, so that `restore` can move them back."""

from collections import defaultdict
from collections.abc import Container

import msgspec
from sqlalchemy import Table, Text, func, literal_column, select, update

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, drafts
from threadstore.errors import build_corruption_error
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.id_lookups import IdStatement

type _FormerParent = tuple[int, str]
"""The revision that removed a parent, and the parent's id."""

_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(tuple[int, str])

_TABLES = (branches, drafts)
_APPEND_FORMER_PARENT = {
    table: update(table)
    .where(match_thread(table), table.c.parent_id == bind_parameter("id"))
    .values(
        former_parents=func.coalesce(table.c.former_parents, literal_column("''")).concat(
            bind_parameter("line", Text)
        )
    )
    for table in _TABLES
}
_SELECT_REATTACHED_ROWS = {
    table: select(table.c.id, table.c.parent_id, table.c.former_parents).where(
        match_thread(table), table.c.former_parents.is_not(None)
    )
    for table in _TABLES
}
_SET_PARENT = {
    table: IdStatement(
        table,
        update(table).values({name: bind_parameter(name) for name in ("parent_id", "former_parents")}).where,
    )
    for table in _TABLES
}


async def record_former_parent(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str
) -> None:
    """Record in each inactive child and draft of `message_id` that `header.revision` removes its parent."""
    line = _encoder.encode_lines([(header.revision, message_id)]).decode()
    for table in _TABLES if header.branched else (drafts,):
        await transaction.run_statement(
            _APPEND_FORMER_PARENT[table], {**thread_key, "id": message_id, "line": line}
        )


async def restore_former_parents(
    transaction: Transaction,
    thread_key: ThreadKey,
    table: Table,
    transcript_ids: Container[str],
    revision: int,
) -> bool:
    """Move each row of `table` to the first parent in `transcript_ids` that it lost after `revision`.

    Returns True if any message moved.
    """
    ids_by_values: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for row_id, parent_id, lines in await transaction.fetch_rows(_SELECT_REATTACHED_ROWS[table], thread_key):
        former_parents = decode_former_parents(thread_key, row_id, lines)
        for index, (removal_revision, former_id) in enumerate(former_parents):
            if removal_revision > revision and former_id in transcript_ids:
                if former_id != parent_id:
                    earlier_lines = _encoder.encode_lines(former_parents[:index]).decode() or None
                    ids_by_values[former_id, earlier_lines].append(row_id)
                break
    for (former_id, earlier_lines), ids in ids_by_values.items():
        await _SET_PARENT[table].run_for_ids(
            transaction, thread_key, ids, parent_id=former_id, former_parents=earlier_lines
        )
    return bool(ids_by_values)


def decode_former_parents(thread_key: ThreadKey, message_id: str, lines: str) -> list[_FormerParent]:
    try:
        return _decoder.decode_lines(lines)
    except (msgspec.DecodeError, TypeError) as error:
        detail = f"the former_parents of message {message_id!r} cannot be decoded"
        raise build_corruption_error(thread_key["thread_id"], detail) from error
