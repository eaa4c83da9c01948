"""Pages and cursors, and the reads of part of a transcript: by cursor, around a message, or by index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, overload

from sqlalchemy import BigInteger, Text, literal_column, or_, select

from threadstore.database.protocol import Reader, Rows
from threadstore.database.statements import bind_parameter, build_opaque_limit, match_thread
from threadstore.database.tables import messages, superseded
from threadstore.errors import InvalidArgument, NotFound
from threadstore.formats.attachments import get_reference_body
from threadstore.formats.text import Passage, passages, role_of
from threadstore.storage.attachments import fetch_with_media
from threadstore.storage.headers import ThreadKey, read_header
from threadstore.storage.reads import SELECT_POSITIONED_ROWS, PositionedRow, decode_body, read_message_row
from threadstore.validation import MAX_INT64, validate_identifier, validate_period

_ROLES = ("system", "user", "assistant", "tool", "unknown")
_BATCH_SIZE = 200
_CURSOR_PREFIX = "cursor~"


@dataclass(frozen=True)
class Page[T](Sequence[T]):
    """A sequence of messages or threads, with the cursors of the adjacent pages."""

    items: list[T]
    next: str | None = None
    """The cursor of the next page. None on the last page."""
    previous: str | None = None
    """The cursor of the previous page, for pages of messages. None on the first page."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self.items[index]


class Cursor(NamedTuple):
    """The last row that was read, and the direction in which to continue. Clients hold the encoded form."""

    direction: str
    sort_key: int
    """The position of a message, or the `updated_at` of a thread."""
    id: str

    def encode(self) -> str:
        return f"{_CURSOR_PREFIX}{self.direction}~{self.sort_key}~{self.id.encode().hex()}"


class MessageFilter(NamedTuple):
    role: str | None = None
    tool: str | None = None
    since: int = -MAX_INT64
    until: int = MAX_INT64


_NO_FILTER = MessageFilter()

# The keys of these dicts are the values of `forward`.
_ORDERINGS = {True: messages.c.position.asc(), False: messages.c.position.desc()}
_SELECT_UNORDERED_RANGE = SELECT_POSITIONED_ROWS.where(
    messages.c.position > bind_parameter("low"),
    messages.c.position < bind_parameter("high"),
    or_(
        bind_parameter("role", Text).is_(None),
        messages.c.role == bind_parameter("role", Text),
        messages.c.role == literal_column("'unknown'"),
    ),
    messages.c.created_at >= bind_parameter("since"),
    messages.c.created_at < bind_parameter("until"),
).limit(build_opaque_limit("limit"))
_SELECT_RANGE = {forward: _SELECT_UNORDERED_RANGE.order_by(order) for forward, order in _ORDERINGS.items()}
_SELECT_WITH_OFFSET = {
    forward: SELECT_POSITIONED_ROWS.order_by(order)
    .limit(build_opaque_limit("limit"))
    .offset(bind_parameter("offset", BigInteger))
    for forward, order in _ORDERINGS.items()
}
_SELECT_SUPERSEDED_POSITION = (
    select(superseded.c.position)
    .where(match_thread(superseded), superseded.c.id == bind_parameter("id"))
    .order_by(superseded.c.revision.desc())
    .limit(literal_column("1"))
)
_SELECT_SHIFTED_POSITION = _SELECT_SUPERSEDED_POSITION.where(
    superseded.c.position == bind_parameter("position"), superseded.c.cause == "shifted"
)


def _is_cursor(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_CURSOR_PREFIX)


def parse_cursor(text: str, *directions: str) -> Cursor:
    """Parse an encoded cursor. Raise `InvalidArgument` unless its direction is one of `directions`."""
    try:
        if _is_cursor(text):
            direction, sort_key, hex_id = text.removeprefix(_CURSOR_PREFIX).split("~")
            row_id = hex_id and validate_identifier(bytes.fromhex(hex_id).decode(), "An id")
            cursor = Cursor(direction, int(sort_key), row_id)
            if direction in directions and abs(cursor.sort_key) < MAX_INT64:
                return cursor
    except ValueError:
        pass
    raise InvalidArgument(f"{text!r:.80} is not a cursor of this listing. Pass a page's `next` unchanged.")


def _encode_row_cursor(direction: str, row: PositionedRow) -> str:
    return Cursor(direction, row.position, row.id).encode()


def validate_filter(
    role: str | None, tool: str | None, since: datetime | None, until: datetime | None
) -> MessageFilter:
    period = validate_period(since, until)
    if role is not None and role not in _ROLES:
        raise InvalidArgument(f"role must be one of {', '.join(_ROLES)}, not {role!r:.80}.")
    return MessageFilter(role, None if tool is None else validate_identifier(tool, "tool"), **period)


async def read_page(
    reader: Reader,
    thread_key: ThreadKey,
    *,
    limit: int,
    after: str | None,
    before: str | None,
    newest_first: bool,
    message_filter: MessageFilter,
) -> Page[PositionedRow]:
    """Return up to `limit` rows. Given exactly one bound, these are the rows adjacent to that bound."""
    low, high = await _resolve_bounds(reader, thread_key, (after, "later"), (before, "earlier"))
    has_low, has_high = low != -MAX_INT64, high != MAX_INT64
    forward = not newest_first if has_low == has_high else has_low
    rows = await read_range(
        reader, thread_key, low, high, limit + 1, forward=forward, message_filter=message_filter
    )

    direction, reverse_direction = ("later", "earlier") if forward else ("earlier", "later")
    onward_cursor = _encode_row_cursor(direction, rows[limit - 1]) if len(rows) > limit else None
    rows, reverse_cursor = rows[:limit], None
    if has_low if forward else has_high:
        boundary = low + 1 if forward else high - 1
        skipped_range = (-MAX_INT64, boundary) if forward else (boundary, MAX_INT64)
        if await read_range(
            reader, thread_key, *skipped_range, 1, forward=not forward, message_filter=message_filter
        ):
            position, row_id = (rows[0].position, rows[0].id) if rows else (boundary, "")
            reverse_cursor = Cursor(reverse_direction, position, row_id).encode()
    if forward == bool(newest_first):
        return Page(rows[::-1], next=reverse_cursor, previous=onward_cursor)
    return Page(rows, next=onward_cursor, previous=reverse_cursor)


async def read_iteration_batch(
    reader: Reader,
    thread_key: ThreadKey,
    *,
    cursor: str | None,
    after: str | None,
    before: str | None,
    forward: bool,
    message_filter: MessageFilter,
) -> Page[PositionedRow]:
    """Return the batch that follows `cursor`. Unlike `read_page`, this never reads backward from a bound."""
    direction = "later" if forward else "earlier"
    low, high = await _resolve_bounds(
        reader, thread_key, (after, "later"), (before, "earlier"), (cursor, direction)
    )
    rows = await read_range(
        reader, thread_key, low, high, _BATCH_SIZE, forward=forward, message_filter=message_filter
    )
    return Page(rows, next=_encode_row_cursor(direction, rows[-1]) if len(rows) == _BATCH_SIZE else None)


async def read_neighbors(
    reader: Reader, thread_key: ThreadKey, message_id: str, before_count: int, after_count: int
) -> Page[PositionedRow]:
    """Return a message's row, with up to `before_count` earlier rows and `after_count` later rows."""
    row = await read_message_row(reader, thread_key, message_id)
    earlier_rows = await read_range(
        reader, thread_key, -MAX_INT64, row.position, before_count + 1, forward=False
    )
    later_rows = await read_range(reader, thread_key, row.position, MAX_INT64, after_count + 1, forward=True)
    rows = [*earlier_rows[:before_count][::-1], row, *later_rows[:after_count]]
    return Page(
        rows,
        next=_encode_row_cursor("later", rows[-1]) if len(later_rows) > after_count else None,
        previous=_encode_row_cursor("earlier", rows[0]) if len(earlier_rows) > before_count else None,
    )


async def read_slice(
    reader: Reader, thread_key: ThreadKey, start: int | None, stop: int | None, *, include_media: bool = True
) -> Rows:
    """Return the rows from index `start` up to `stop`, skipping rows from the nearer end of the thread."""
    header = await read_header(reader, thread_key)
    start, stop, _ = slice(start, stop).indices(header.message_count)
    offset = min(start, header.message_count - stop)
    forward = offset == start
    params = {**thread_key, "limit": max(stop - start, 0), "offset": offset}
    statement = _SELECT_WITH_OFFSET[forward]
    rows = await (
        fetch_with_media(reader, statement, params) if include_media else reader.fetch_rows(statement, params)
    )
    return rows if forward else rows[::-1]


async def read_last_rows(reader: Reader, thread_key: ThreadKey, row_count: int) -> Rows:
    """Return the last `row_count` rows in transcript order, with one statement."""
    params = {**thread_key, "limit": min(row_count, MAX_INT64), "offset": 0}
    return (await fetch_with_media(reader, _SELECT_WITH_OFFSET[False], params))[::-1]


async def read_range(
    reader: Reader,
    thread_key: ThreadKey,
    low: int,
    high: int,
    limit: int,
    *,
    forward: bool,
    message_filter: MessageFilter = _NO_FILTER,
) -> list[PositionedRow]:
    """Return the first `limit` matching rows strictly between positions `low` and `high`, in scan order."""
    role, tool, since, until = message_filter
    # A tool's results are found through their calls, so that filter needs consecutive rows.
    row_filter, batch_size = (message_filter, limit) if tool is None else (_NO_FILTER, _BATCH_SIZE)
    matches: list[PositionedRow] = []
    while len(matches) < limit:
        params = {**thread_key, **row_filter._asdict(), "low": low, "high": high, "limit": batch_size}
        rows = list(map(PositionedRow._make, await reader.fetch_rows(_SELECT_RANGE[forward], params)))
        candidates = rows
        if tool is not None:
            ids = await _find_tool_message_ids(reader, thread_key, rows if forward else rows[::-1], tool)
            candidates = [row for row in rows if row.id in ids and since <= row.created_at < until]
        if role is not None:
            candidates = [row for row in candidates if _resolve_role(thread_key, row) == role]
        matches += candidates
        if len(rows) < batch_size:
            break
        low, high = (rows[-1].position, high) if forward else (low, rows[-1].position)
        batch_size = max(batch_size, _BATCH_SIZE)
    return matches[:limit]


def _resolve_role(thread_key: ThreadKey, row: PositionedRow) -> str:
    """Return the role of `row`, whose format may have been added or registered since it was stored."""
    if row.role != "unknown":
        return row.role
    return role_of(decode_body(get_reference_body(row.body), thread_key["thread_id"], row.id))


def _extract_tool_passages(thread_key: ThreadKey, row: PositionedRow) -> list[Passage]:
    data = decode_body(get_reference_body(row.body), thread_key["thread_id"], row.id)
    return [passage for passage in passages(data) if passage.kind in ("call", "result")]


async def _find_tool_message_ids(
    reader: Reader, thread_key: ThreadKey, rows: list[PositionedRow], tool: str
) -> set[str]:
    """Return a set that has the id of each of the consecutive `rows` that calls `tool` or has its result."""
    matching_ids: set[str] = set()
    # Most results have a call id but no tool name. Call ids can repeat, so a result belongs to the nearest
    # earlier call, which may precede `rows`.
    unresolved_results: dict[str, list[str]] = {}
    is_lookback = False
    while rows:
        for row in reversed(rows):
            for passage in reversed(_extract_tool_passages(thread_key, row)):
                result_ids = unresolved_results.pop(passage.id, []) if passage.kind == "call" else []
                if passage.name == tool:
                    matching_ids.update(result_ids, [row.id])
                elif not is_lookback and passage.kind == "result" and not passage.name:
                    unresolved_results.setdefault(passage.id, []).append(row.id)
        if not unresolved_results:
            break
        earlier_rows = await read_range(
            reader, thread_key, -MAX_INT64, rows[0].position, _BATCH_SIZE, forward=False
        )
        rows, is_lookback = earlier_rows[::-1], True
    return matching_ids


async def _resolve_bounds(
    reader: Reader, thread_key: ThreadKey, *bounds: tuple[str | None, str]
) -> tuple[int, int]:
    """Return the exclusive lower and upper positions that satisfy all of `bounds`.

    Each bound is a cursor, a message id or None, with the direction that applies if it is a message id.
    """
    low, high = -MAX_INT64, MAX_INT64
    for bound, default_direction in bounds:
        if bound is None:
            continue
        if _is_cursor(bound):
            direction, position = await _resolve_cursor(reader, thread_key, bound)
        else:
            direction, position = default_direction, await _read_position(reader, thread_key, bound)
        if direction == "later":
            low = max(low, position)
        else:
            high = min(high, position)
    return low, high


async def _resolve_cursor(reader: Reader, thread_key: ThreadKey, cursor: str) -> tuple[str, int]:
    """Return the direction of `cursor` and its current position."""
    direction, position, message_id = parse_cursor(cursor, "later", "earlier")
    # A shifted row keeps its neighbors, so the cursor follows it. A moved row does not, so the cursor stays.
    params = {**thread_key, "id": message_id, "position": position}
    if await reader.run_statement(_SELECT_SHIFTED_POSITION, params):
        position = await _read_position(reader, thread_key, message_id)
    return direction, position


async def _read_position(reader: Reader, thread_key: ThreadKey, message_id: str) -> int:
    """Return the position of a message, or its last position if it was removed."""
    try:
        return (await read_message_row(reader, thread_key, message_id)).position
    except NotFound:
        params = {**thread_key, "id": message_id}
        for (position,) in await reader.run_statement(_SELECT_SUPERSEDED_POSITION, params):
            return int(position)
        raise
