"""Buffer an imported thread until all of it is validated: in memory if it is small, otherwise on disk."""

import marshal
import os
import reprlib
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from xxhash import xxh3_64_hexdigest

from threadstore.errors import InvalidMessage
from threadstore.messages.diff import POSITION_GAP
from threadstore.messages.models import Message, generate_id, validate_message
from threadstore.messages.serialization import Json, compute_prefix_hash, decode_json
from threadstore.storage.attachments import MediaBody, mark_long_body
from threadstore.storage.headers import ThreadKey
from threadstore.storage.listing import MAX_TITLE_LENGTH
from threadstore.storage.writes import MessageRow, build_message_row
from threadstore.timestamps import get_current_microseconds
from threadstore.validation import validate_identifier

type RowValues = tuple[Any, ...]
"""The values of a table row in column order, without the thread key columns."""

type MessageCallback = Callable[[], None]
"""Called once for each message that is read."""

KEY_COLUMN_COUNT = 2
"""Every table starts with the thread key columns, `owner` and `thread_id`."""

ROW_OVERHEAD_BYTES = 300
"""The estimated memory use of a row, excluding its text."""

SPOOL_CHUNK_BYTES = 2**20
_MAX_IDS_IN_MEMORY = 5000
_KNOWN_ROLE_NAMES = ("system", "developer", "user", "assistant", "tool")
_EMPTY_KEY = ThreadKey(owner="", thread_id="")


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Prefix the message of any `InvalidMessage` raised in the block with `location`."""
    try:
        yield
    except InvalidMessage as error:
        raise InvalidMessage(f"{location}: {error}") from None


class RowSpool:
    """An append-only sequence of rows that spills to a temporary file every `SPOOL_CHUNK_BYTES`."""

    def __init__(self) -> None:
        self.row_count = 0
        self.size_bytes = 0
        self._buffered_rows: list[RowValues] = []
        self._spilled_bytes = 0
        self._chunk_sizes: list[int] = []
        self._file: IO[bytes] | None = None

    def append(self, row: RowValues, text_bytes: int) -> None:
        self._buffered_rows.append(row)
        self.row_count += 1
        self.size_bytes += text_bytes + ROW_OVERHEAD_BYTES
        if self.size_bytes - self._spilled_bytes > SPOOL_CHUNK_BYTES:
            self._spill_rows()

    def __iter__(self) -> Iterator[RowValues]:
        offset = 0
        for chunk_size in self._chunk_sizes:
            assert self._file is not None
            self._file.seek(offset)
            offset += chunk_size
            yield from marshal.loads(self._file.read(chunk_size))
        yield from self._buffered_rows

    def _spill_rows(self) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.seek(0, os.SEEK_END)
        self._chunk_sizes.append(self._file.write(marshal.dumps(self._buffered_rows)))
        self._buffered_rows, self._spilled_bytes = [], self.size_bytes


class SpooledIdSet:
    """A set of ids that overflows into a temporary SQLite database after `_MAX_IDS_IN_MEMORY`."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._connection: sqlite3.Connection | None = None

    def add(self, id: str) -> bool:
        """Add `id`, and return True if it was not in the set."""
        if id in self._ids:
            return False
        if len(self._ids) < _MAX_IDS_IN_MEMORY:
            self._ids.add(id)
            return True
        if self._connection is None:
            self._connection = sqlite3.connect("", check_same_thread=False)
            weakref.finalize(self, self._connection.close)
            self._connection.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
        return bool(self._connection.execute("INSERT OR IGNORE INTO ids VALUES (?)", (id,)).rowcount)


class StagedConversation:
    """A conversation from an external source, as validated message rows with their totals."""

    def __init__(self, location: str, on_message: MessageCallback) -> None:
        self.location = location
        """The file and line, or the database row, where the conversation starts."""
        self.id = ""
        self.title: str | None = None
        self.fields: str | None = None
        self.error: str | None = None
        """The first reason why the conversation cannot be imported, with its location."""
        self.format_error: str | None = None
        """The location and description of the first message that is in no known format."""
        self.is_tree = False
        """True if the source gives each message an id and a parent."""
        self.token_count = 0
        self.prefix_hash = 0
        self.created_us = self.updated_us = self._import_time_us = get_current_microseconds()
        self.rows = RowSpool()
        self.inactive_rows = RowSpool()
        """The rows of other branches, each preceded by its parent's id."""
        self._message_ids = SpooledIdSet()
        self._on_message = on_message

    @property
    def message_count(self) -> int:
        return self.rows.row_count

    @property
    def last_position(self) -> int:
        return POSITION_GAP * (self.rows.row_count + self.inactive_rows.row_count)

    def set_error(self, error: str) -> None:
        self.error = self.error or error

    def set_id(self, id: Any) -> None:
        """Validate and set the thread id. An integer is converted to a string, and None to a content hash."""
        if id is None:
            # Unlike a line number, a content hash is stable when the file is reformatted or extended.
            id = f"conversation-{xxh3_64_hexdigest(str(self.prefix_hash).encode())}"
        try:
            self.id = validate_identifier(
                str(id) if type(id) is int else id, "A conversation's id", InvalidMessage
            )
        except InvalidMessage as error:
            self.set_error(f"{self.location}: {error}")

    def set_title(self, title: Any) -> None:
        """Set the title, sanitized and truncated for storage. A `title` that is not a string is ignored."""
        if isinstance(title, str):
            self.title = title.replace("\0", "").encode(errors="replace").decode()[:MAX_TITLE_LENGTH] or None

    def set_times(self, created_us: int | None, updated_us: int | None) -> None:
        """Widen the time span of the messages that were added to the conversation's own times."""
        self.created_us = min(self.created_us, created_us or self.created_us)
        self.updated_us = max(self.updated_us if self.last_position else self.created_us, updated_us or 0)

    def add_message(self, message: Any, location: str) -> None:
        """Validate and append `message`, or set `error`. `location` is its position in the source."""
        if self.error is not None:
            return
        try:
            self._append_active_row(self._build_row(message, location))
        except InvalidMessage as error:
            self.set_error(f"{location}: {error}")

    def add_tree_message(self, message: Message, parent_id: str, *, is_active: bool) -> None:
        """Add the next message of a tree in preorder, so that positions give the order of siblings."""
        self.is_tree = True
        row = self._build_row(message, self.location)
        if row.id != message.id:
            raise InvalidMessage(f"the message id {message.id!r:.80} is repeated.")
        if is_active:
            self._append_active_row(row)
        else:
            self.inactive_rows.append((parent_id, *row[KEY_COLUMN_COUNT:]), _measure_row(row))

    def _build_row(self, message: Any, location: str) -> MessageRow:
        index = self.last_position // POSITION_GAP
        if not isinstance(message, dict | Message):
            raise InvalidMessage(
                f"Message {index} is not a JSON object: its type is {type(message).__name__}."
            )
        validated = validate_message(message, f"Message {index}")
        # Logs can repeat an id. The payload keeps the duplicate, and the envelope gets a generated id.
        id = validated.id if validated.id and self._message_ids.add(validated.id) else generate_id()
        position = POSITION_GAP * (index + 1)
        row = build_message_row(_EMPTY_KEY, validated, id, position, 1, self._import_time_us)
        if row.role == "unknown" and self.format_error is None:
            description = _describe_unknown_message(validated.data)
            self.format_error = f"{location}: Message {index} is in no known format: {description}."
        self._on_message()
        self.created_us = min(self.created_us, row.created_at)
        self.updated_us = max(self.updated_us, row.created_at) if index else row.created_at
        # `marshal` accepts no subclass of str.
        return row._replace(body=str(row.body)) if type(row.body) is MediaBody else row

    def _append_active_row(self, row: MessageRow) -> None:
        self.prefix_hash += compute_prefix_hash((row.version,), self.rows.row_count)
        self.token_count += row.tokens
        self.rows.append(row[KEY_COLUMN_COUNT:], _measure_row(row))

    def iterate_rows(self) -> Iterator[MessageRow]:
        """Yield the transcript's rows with named fields. `owner` and `thread_id` are empty."""
        return (MessageRow("", "", *row) for row in self.rows)

    def iterate_inactive_rows(self) -> Iterator[tuple[str, MessageRow]]:
        """Yield the parent id and the row of each inactive message, in preorder."""
        return (
            (parent_id, MessageRow._make(("", "", *row, mark_long_body(body))))
            for parent_id, *row, body in self.inactive_rows
        )

    def iterate_messages(self) -> Iterator[Message]:
        return map(self.decode_row, self.iterate_rows())

    def decode_row(self, row: MessageRow) -> Message:
        """Return the message of `row`. Only a message with a timestamp in the source has a creation time."""
        fields = decode_json(row.fields) if row.fields else {}
        created_us = None if row.created_at == self._import_time_us else row.created_at
        return Message(decode_json(row.body), row.id, row.pinned, fields, row.version, created_us)


def _measure_row(row: MessageRow) -> int:
    return len(row.body) + len(row.fields or "")


def _describe_unknown_message(data: Json) -> str:
    """Name the value that most likely kept every format from recognizing `data`."""
    if "role" in data and data["role"] not in _KNOWN_ROLE_NAMES:
        return f"its role is {reprlib.repr(data['role'])}"
    if "role" not in data and "type" in data:
        return f"its type is {reprlib.repr(data['type'])}"
    return f"it is {reprlib.repr(data)}"
