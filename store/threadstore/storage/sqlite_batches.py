"""Load a long thread from SQLite with hundreds of messages aggregated into each result row.

The driver acquires the GIL for each row and column, which costs more than parsing them. SQLite aggregates a
batch without the GIL, so the caller's event loop parses one batch while the next is read.
"""

import asyncio
import sqlite3
from itertools import compress, repeat
from typing import NamedTuple

from sqlalchemy import LargeBinary, cast, func, literal_column, select

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import messages
from threadstore.messages.models import Message, Origin
from threadstore.messages.serialization import decode_json, decode_objects
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.validation import MAX_INT64

_MESSAGES_PER_BATCH = 400
_MAX_MEAN_TOKENS = 1000  # For longer messages, aggregation only adds a copy.


class _AggregatedRow(NamedTuple):
    """A row of `_SELECT_BATCH`. Bodies and fields are JSON Lines, and ids are a JSON array.

    The other lists are comma-separated. An aggregate of no rows is None.
    """

    last_position: int | None
    bodies: bytes | None
    fields: bytes | None
    ids: str
    versions: str
    creation_times: str | None
    positions: str | None
    pinned_positions: str | None
    positions_with_fields: str | None


_columns = (
    select(
        *(
            messages.c[name]
            for name in ("position", "id", "version", "pinned", "created_at", "fields", "body")
        )
    )
    .where(match_thread(messages), messages.c.position > bind_parameter("after"))
    .order_by(messages.c.position)
    .limit(literal_column(str(_MESSAGES_PER_BATCH)))
    .subquery()
    .c
)
_SELECT_BATCH = select(
    func.max(_columns.position),
    cast(func.group_concat(_columns.body, literal_column("char(10)")), LargeBinary),
    cast(func.group_concat(_columns.fields, literal_column("char(10)")), LargeBinary),
    func.json_group_array(_columns.id),
    func.group_concat(_columns.version),
    func.group_concat(_columns.created_at),
    func.group_concat(_columns.position),
    func.group_concat(_columns.position).filter(_columns.pinned),
    func.group_concat(_columns.position).filter(_columns.fields.is_not(None)),
)


def should_load_in_batches(header: ThreadHeader) -> bool:
    """Return True if the thread is long enough, and its messages short enough, for batches to be faster."""
    return (
        header.message_count > _MESSAGES_PER_BATCH and header.tokens < _MAX_MEAN_TOKENS * header.message_count
    )


class BatchLoader:
    """Reads batches on a connection's thread, and decodes them on the event loop that created the loader.

    A batch that cannot be read or decoded is left out of `messages`. The caller then reads the thread row by
    row, which either succeeds or names the corrupt row.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.messages: list[Message] = []

    async def read_batches(self, transaction: Transaction, thread_key: ThreadKey, origin: Origin) -> None:
        """Read the transcript. The event loop decodes every batch before it sees the transaction end."""
        params = {**thread_key, "after": -MAX_INT64}
        try:
            while True:
                [row] = await transaction.run_statement(_SELECT_BATCH, params)
                batch = _AggregatedRow._make(row)
                if batch.last_position is None:
                    return
                params["after"] = batch.last_position
                self._loop.call_soon_threadsafe(self._add_batch, batch, origin)
        except sqlite3.DataError, sqlite3.OperationalError:
            return  # The batch exceeds SQLite's maximum string length, or its text is corrupt.

    def _add_batch(self, batch: _AggregatedRow, origin: Origin) -> None:
        try:
            self.messages += _decode_batch(batch, origin)
        except ValueError, TypeError, RecursionError:
            return  # A row is corrupt, or contains a lone surrogate, bytes or an attachment.


def _decode_integers(text: str | None) -> list[int]:
    integers: list[int] = decode_json(f"[{text or ''}]")
    return integers


def _decode_batch(batch: _AggregatedRow, origin: Origin) -> list[Message]:
    positions = _decode_integers(batch.positions)
    bodies, versions = decode_objects(batch.bodies or b""), batch.versions.split(",")
    # SQLite does not guarantee the order in which it aggregates rows.
    if len(bodies) != len(positions) or positions != sorted(positions) or len(versions) != len(bodies):
        return []
    fields_by_position = dict(
        zip(_decode_integers(batch.positions_with_fields), decode_objects(batch.fields or b""), strict=True)
    )
    fields = [fields_by_position.get(position) or {} for position in positions]
    pinned_flags = map(set(_decode_integers(batch.pinned_positions)).__contains__, positions)
    ids, creation_times = decode_json(batch.ids), _decode_integers(batch.creation_times)
    decoded = list(map(Message, bodies, ids, pinned_flags, fields, versions, creation_times, repeat(origin)))
    if batch.fields:
        with_fields = compress(decoded, map(fields_by_position.__contains__, positions))
        for message, text in zip(with_fields, batch.fields.decode().split("\n"), strict=True):
            message.loaded_fields = text
    return decoded
