"""Read the messages that index entries point to, and apply the filters that need a message's row."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Select, Table, literal_column, select, union_all

from threadstore.database.protocol import Database, Rows, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, messages, threads
from threadstore.formats.attachments import get_reference_body
from threadstore.messages.models import Message, Origin
from threadstore.storage.attachments import fetch_with_media
from threadstore.storage.headers import ThreadKey
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.paths import IS_VISIBLE
from threadstore.storage.reads import build_messages, get_message_columns
from threadstore.storage.search.analyzer import TextChunk, find_tool_uses, split_into_chunks
from threadstore.storage.search.batches import Entry
from threadstore.storage.search.ranges import BRANCH_POSITION, TITLE_POSITION, build_title_message
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.segments import BRANCH_OFFSET, format_identity

type _MessageKey = tuple[str, str, int]
"""A message's owner, thread id and position in the index."""

_MAX_CALL_DISTANCE = literal_column("128", BigInteger)
"""How many earlier assistant messages are read to find the call that a tool result answers."""


def _build_messages_query(table: Table, position: Any, ordinal: Any, *conditions: Any) -> Select[Any]:
    columns = (threads.c.incarnation, threads.c.revision, threads.c.title, table.c.role, table.c.created_at)
    return select(position, ordinal.label("ordinal"), *columns, *get_message_columns(table)).where(
        match_thread(table), match_thread(threads), *conditions
    )


def _build_earlier_replies_query(table: Table, order: Any) -> Select[Any]:
    return (
        select(table.c.body)
        .where(match_thread(table), order < bind_parameter("before"), table.c.role == "assistant")
        .order_by(order.desc())
        .limit(_MAX_CALL_DISTANCE)
    )


_BODY_INDEX = 7
_POSITIONS = bind_parameter("positions")
_SELECT_MESSAGES = _build_messages_query(
    messages, messages.c.position, messages.c.position, InList(messages.c.position, _POSITIONS)
)
_SELECT_INACTIVE_MESSAGES = _build_messages_query(
    branches, BRANCH_POSITION, branches.c.ordinal, InList(branches.c.sequence, _POSITIONS), IS_VISIBLE
)
_SELECT_FIRST_MESSAGE = (
    _build_messages_query(
        messages, literal_column(str(TITLE_POSITION)), messages.c.position, messages.c.role != "system"
    )
    .order_by(messages.c.position)
    .limit(literal_column("1"))
)
_SELECT_EARLIER_REPLIES = _build_earlier_replies_query(messages, messages.c.position)
_SELECT_EARLIER_INACTIVE_REPLIES = _build_earlier_replies_query(branches, branches.c.sequence)
_SELECT_THREADS_WITH_ID = union_all(
    *(
        select(table.c.version, table.c.thread_id).where(
            table.c.owner == bind_parameter("owner"), table.c.id == bind_parameter("id")
        )
        for table in (messages, branches)
    )
)


class StoredMatch(NamedTuple):
    """The message of an entry. For a title, that is the thread's first message after the system messages."""

    message: Message
    identity: str
    """The result of `format_identity`."""
    created_at: int
    ordinal: int
    """The message's position, or the position that an inactive message was first given."""
    chunks: list[TextChunk]


class MessageReader:
    """Reads the messages of successive batches of entries."""

    def __init__(self, database: Database, request: SearchRequest) -> None:
        self._database = database
        self._request = request
        self._cache: dict[_MessageKey, StoredMatch] = {}

    async def read_matches(self, entries: Sequence[Entry]) -> list[StoredMatch | None]:
        """Return the message of each entry, or None if it was removed or the filters exclude it."""
        keys: list[_MessageKey] = [(entry.owner, entry.thread_id, entry.position) for entry in entries]
        # A long message has many chunks in the ranking, and is read once for all of them.
        self._cache = {key: self._cache[key] for key in keys if key in self._cache}
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in self._cache]:
            rows = await self._database.read(lambda transaction: _read_rows(transaction, missing_keys))
            await asyncio.to_thread(self._decode_rows, rows)
        return [
            match if (match := self._cache.get(key)) and await self._passes_filters(entry, match) else None
            for key, entry in zip(keys, entries, strict=True)
        ]

    def _decode_rows(self, thread_rows: list[tuple[str, str, Rows]]) -> None:
        for owner, thread_id, rows in thread_rows:
            for position, ordinal, incarnation, revision, title, role, created_at, *columns in rows:
                origin = Origin((self._database.name, owner, thread_id), incarnation, revision, whole=False)
                [message] = build_messages([columns], thread_id, origin)
                identity = format_identity(str(message.id), str(message.version), created_at, role)
                data = build_title_message(title) if position == TITLE_POSITION else message.data
                match = StoredMatch(message, identity, created_at, ordinal, split_into_chunks(data))
                self._cache[owner, thread_id, position] = match

    async def _passes_filters(self, entry: Entry, match: StoredMatch) -> bool:
        # The message may have been shortened since it was indexed.
        if entry.chunk_index >= len(match.chunks) or not self._request.accepts_time(match.created_at):
            return False
        if (tool := self._request.tool) is None:
            return True
        tool_uses = find_tool_uses(match.message.data, {})
        if any(name == tool for _, name in tool_uses):
            return True
        call_ids = {call_id for call_id, name in tool_uses if not name}
        return bool(call_ids) and (
            entry.has_tool or tool in await self._find_called_tools(entry, match, call_ids)
        )

    async def _find_called_tools(self, entry: Entry, match: StoredMatch, call_ids: set[str]) -> set[str]:
        """Return the tool's name in the nearest earlier call with each of `call_ids`."""
        key = ThreadKey(owner=entry.owner, thread_id=entry.thread_id)
        lookups = [(_SELECT_EARLIER_REPLIES, match.ordinal)]
        if entry.position >= BRANCH_OFFSET:
            lookups.insert(0, (_SELECT_EARLIER_INACTIVE_REPLIES, entry.position - BRANCH_OFFSET))
        names: dict[str, str] = {}
        for statement, before in lookups:
            for (body,) in await self._database.fetch_rows(statement, {**key, "before": before}):
                if isinstance(data := decode_or_none(get_reference_body(body)), dict):
                    names = {
                        id: name for id, name in find_tool_uses(data, {}) if id in call_ids and name
                    } | names
                if len(names) == len(call_ids):
                    return set(names.values())
        return set(names.values())


async def find_threads_with_id(database: Database, owner: str, message_id: str) -> list[str]:
    """Return one of the owner's threads for each distinct content that a message with this id has."""
    rows = await database.run_statement(_SELECT_THREADS_WITH_ID, {"owner": owner, "id": message_id})
    return list(dict(sorted(map(tuple, rows), reverse=True)).values())


async def _read_rows(transaction: Transaction, keys: list[_MessageKey]) -> list[tuple[str, str, Rows]]:
    positions_by_query = defaultdict(list)
    for owner, thread_id, position in keys:
        if position >= BRANCH_OFFSET:
            positions_by_query[owner, thread_id, _SELECT_INACTIVE_MESSAGES].append(position - BRANCH_OFFSET)
        else:
            query = _SELECT_FIRST_MESSAGE if position == TITLE_POSITION else _SELECT_MESSAGES
            positions_by_query[owner, thread_id, query].append(position)
    thread_rows = []
    for (owner, thread_id, query), positions in positions_by_query.items():
        params = {"owner": owner, "thread_id": thread_id, "positions": positions}
        thread_rows.append(
            (owner, thread_id, await fetch_with_media(transaction, query, params, _BODY_INDEX))
        )
    return thread_rows
