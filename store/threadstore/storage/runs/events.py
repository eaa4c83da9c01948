"""The events of a run: their encoding, their buffer in memory, and their rows."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import BigInteger, and_, cast, func, literal_column, select, true

from threadstore.database.expressions import DatabaseTime, JsonEntries
from threadstore.database.protocol import Database
from threadstore.database.statements import bind_parameter
from threadstore.database.tables.runs import run_events, runs
from threadstore.errors import InvalidMessage
from threadstore.messages.models import validate_message
from threadstore.messages.serialization import compute_version, decode_json, encode_json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.runs.rows import ACTIVE_STATUSES, RunStatus
from threadstore.validation import MAX_INT64

MAX_EVENT_BYTES = 4 * 2**20
_ROW_CHARACTERS = 2**17
"""A row ends with the event that takes it past this size."""
_PAGE_ROW_COUNT = 32

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_NOT_DECODED = sentinel("_NOT_DECODED")


class RunEvent:
    """One event of a run, as `run.stream_events` yields it."""

    __slots__ = ("_data", "json", "sequence")

    def __init__(self, sequence: int, json: str) -> None:
        self.sequence = sequence
        """The index of the event in its run, from 0."""
        self.json = json
        """`data` as one line of JSON. Forwarding it needs no decoding."""
        self._data: Any = _NOT_DECODED

    @property
    def data(self) -> Any:
        """The value that was passed to `run.emit_event`. Each subscriber has its own copy."""
        if self._data is _NOT_DECODED:
            self._data = decode_json(self.json)
        return self._data

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RunEvent):
            return NotImplemented
        return (self.sequence, self.json) == (other.sequence, other.json)

    def __hash__(self) -> int:
        return hash((self.sequence, self.json))

    def __repr__(self) -> str:
        return f"RunEvent(sequence={self.sequence}, data={self.data!r})"


def encode_event(data: Any) -> str:
    """Return the JSON of a JSON value or a Pydantic model, or raise `InvalidMessage`."""
    encoded = None
    # msgspec alters the values that JSON lacks. A round trip detects them faster than validation does.
    with suppress(TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        candidate = _encode(data)
        if type(data) is str or _decode(candidate) == data:
            encoded = candidate
    if encoded is None and hasattr(data, "model_dump"):
        encoded = validate_message(data, "The event").body.encode()
    elif encoded is None:
        compute_version(data, "The event")
        encoded = encode_json(data).encode()
    if len(encoded) > MAX_EVENT_BYTES:
        raise InvalidMessage(
            f"The event's data is {len(encoded):,} bytes of JSON, and the limit is {MAX_EVENT_BYTES:,}. "
            "Split it into several events."
        )
    return encoded.decode()


class EventRange(NamedTuple):
    """The JSON of consecutive events, of which the first has the sequence number `start`."""

    start: int
    lines: list[str]

    @property
    def end(self) -> int:
        return self.start + len(self.lines)

    def build_rows(self, thread_key: ThreadKey, token: str, stored_count: int) -> list[tuple[Any, ...]]:
        """Return rows for the events from `stored_count` on, so that no retry stores an event twice."""
        rows = []
        start_index, size = max(0, stored_count - self.start), 0
        for end_index, line in enumerate(self.lines[start_index:], start_index + 1):
            size += len(line)
            if size >= _ROW_CHARACTERS or end_index == len(self.lines):
                data = "\n".join(self.lines[start_index:end_index])
                rows.append(
                    (thread_key["owner"], thread_key["thread_id"], token, self.start + end_index, data)
                )
                start_index, size = end_index, 0
        return rows


class EventBuffer:
    """A run's uncommitted events and its last committed batch. Subscribers read earlier ones from rows."""

    def __init__(self) -> None:
        self.start = 0
        """The sequence number of the first event in memory."""
        self.uncommitted_size = 0
        self.is_closed = False
        """True if no event will be added."""
        self.is_discarded = False
        """True if only the database can say which events exist."""
        self._lines: list[str] = []
        self._committed_count = 0
        self._changed = asyncio.Event()
        self._committed = asyncio.Event()
        """Apart from `_changed`, so that a flush does not wake the subscribers of every run at once."""

    def add_event(self, line: str) -> int:
        """Add an event, and return its sequence number."""
        self._lines.append(line)
        self.uncommitted_size += len(line)
        _wake_waiters(self._changed)
        return self.start + len(self._lines) - 1

    def get_lines(self, sequence: int) -> list[str]:
        """Return the events from `sequence` on, which must be at least `start`."""
        return self._lines[sequence - self.start :]

    def get_uncommitted(self) -> EventRange:
        return EventRange(self._committed_count, self.get_lines(self._committed_count))

    def mark_committed(self, event_count: int) -> None:
        """Record that `event_count` events are stored, and release those that an earlier commit stored."""
        if event_count > self._committed_count and not self.is_discarded:
            del self._lines[: self._committed_count - self.start]
            self.start, self._committed_count = self._committed_count, event_count
            self.uncommitted_size = sum(map(len, self.get_lines(event_count)))
            _wake_waiters(self._committed)

    def close(self) -> None:
        self.is_closed = True
        _wake_waiters(self._changed)
        _wake_waiters(self._committed)

    def discard(self) -> None:
        self.is_discarded, self._lines, self.uncommitted_size = True, [], 0
        self.close()

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    async def wait_for_commit(self) -> None:
        await self._committed.wait()


def _wake_waiters(event: asyncio.Event) -> None:
    event.set()
    event.clear()


type EventCursor = tuple[str, int]
"""A run's token, and the sequence number of the next event to read."""


@dataclass(slots=True)
class EventPage:
    """The state of a run and its next stored events, as of one snapshot."""

    status: RunStatus
    is_expired: bool
    event_count: int
    """The number of events, if the run has ended."""
    has_events: bool
    """False if the run has ended, and its events have expired or were deleted."""
    lines: list[str] = field(default_factory=list)
    is_full: bool = False
    """True if more events may be stored already."""

    @property
    def is_idle(self) -> bool:
        return self.status in ACTIVE_STATUSES and not (self.lines or self.is_expired)


def _match_run(events: Any, run: Any = runs) -> Any:
    return and_(*(events.c[name] == run.c[name] for name in ("owner", "thread_id", "token")))


STORED_EVENT_COUNT = func.coalesce(
    select(func.max(run_events.c.end_sequence)).where(_match_run(run_events)).scalar_subquery(),
    literal_column("0"),
)
"""A column for a query on the runs table."""

_cursors = JsonEntries(bind_parameter("cursors")).table_valued("key", "value", name="cursors")
_SEQUENCE = cast(_cursors.c.value, BigInteger)
_ONE: Any = literal_column("1")


def _build_page_query(source: Any, run: Any, events: Any) -> Any:
    return select(
        run.c.token,
        _SEQUENCE,
        events.c.end_sequence,
        events.c.data,
        run.c.status,
        run.c.lease_expires_at < DatabaseTime(),
        run.c.event_count,
        run.c.events_expire_at > DatabaseTime(),
    ).select_from(source)


def _select_later_events(events: Any, run: Any, *columns: Any) -> Any:
    query = select(*columns).where(_match_run(events, run), events.c.end_sequence > _SEQUENCE)
    return query.order_by(events.c.end_sequence).correlate(run, _cursors)


def _build_sqlite_page_query() -> Any:
    later = run_events.alias("later")
    last_row = _select_later_events(later, runs, later.c.end_sequence).limit(_ONE)
    last_row = last_row.offset(literal_column(str(_PAGE_ROW_COUNT - 1))).scalar_subquery()
    is_in_page = and_(
        _match_run(run_events),
        run_events.c.end_sequence > _SEQUENCE,
        run_events.c.end_sequence <= func.coalesce(last_row, literal_column(str(MAX_INT64))),
    )
    source = _cursors.join(runs, runs.c.token == _cursors.c.key).outerjoin(run_events, is_in_page)
    return _build_page_query(source, runs, run_events)


def _build_postgresql_page_query() -> Any:
    # A lateral subquery with a limit is one index lookup per cursor. A join could scan both tables.
    run = select(runs).where(runs.c.token == _cursors.c.key).correlate(_cursors).limit(_ONE).lateral("run")
    query = _select_later_events(run_events, run, run_events.c.end_sequence, run_events.c.data)
    events = query.limit(literal_column(str(_PAGE_ROW_COUNT))).lateral("events")
    return _build_page_query(_cursors.join(run, true()).outerjoin(events, true()), run, events)


_SELECT_PAGES = {"sqlite": _build_sqlite_page_query(), "postgresql": _build_postgresql_page_query()}


async def read_event_pages(
    database: Database, cursors: Iterable[EventCursor]
) -> dict[EventCursor, EventPage]:
    """Return a page for each distinct cursor whose run exists, in one statement."""
    entries = ",".join(f"{encode_json(token)}:{sequence}" for token, sequence in cursors)
    rows = await database.run_statement(_SELECT_PAGES[database.kind], {"cursors": f"{{{entries}}}"})
    pages: dict[EventCursor, EventPage] = {}
    batches: dict[EventCursor, list[tuple[int, str]]] = {}
    for token, sequence, end_sequence, data, status, is_expired, event_count, is_retained in rows:
        has_events = status in ACTIVE_STATUSES or bool(is_retained)
        pages[token, sequence] = EventPage(status, bool(is_expired), event_count, has_events)
        if data is not None and has_events:
            batches.setdefault((token, sequence), []).append((end_sequence, data))
    for (token, sequence), event_rows in batches.items():
        page = pages[token, sequence]
        page.is_full = len(event_rows) == _PAGE_ROW_COUNT
        for end_sequence, data in sorted(event_rows):
            page.lines += data.split("\n")[sequence + len(page.lines) - end_sequence :]
    return pages
