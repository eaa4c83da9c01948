"""Reads for a user interface: a range of any branch from one snapshot, and the transcript's growth."""

from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from sqlalchemy import BigInteger, func, select

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, messages, superseded
from threadstore.errors import InvalidArgument
from threadstore.formats.attachments import get_reference_body
from threadstore.messages.models import Message
from threadstore.storage import paths
from threadstore.storage.attachments import restore_media
from threadstore.storage.handles import ThreadHandle, trace_call
from threadstore.storage.headers import ThreadHeader, ThreadKey, read_header
from threadstore.storage.id_lookups import IdStatement
from threadstore.storage.pagination import read_slice
from threadstore.storage.reads import (
    build_messages,
    build_missing_message_error,
    get_message_columns,
    read_message_index,
)
from threadstore.validation import MAX_INT64, validate_identifier, validate_limit, validate_optional_integer

_MESSAGE_COLUMN_COUNT = len(get_message_columns(messages))
_SELECT_EARLIER_VERSIONS = IdStatement(
    superseded, select(superseded.c.id, superseded.c.version).distinct().where
)
_SELECT_TOKEN_COUNTS = [
    IdStatement(table, select(table.c.id, table.c.tokens).where) for table in (messages, branches)
]
_totals = (
    select(
        func.row_number().over(order_by=messages.c.position).label("message_count"),
        func.sum(messages.c.tokens).over(order_by=messages.c.position).label("tokens"),
    )
    .where(match_thread(messages))
    .subquery()
)
_SELECT_TOKEN_TOTALS = select(_totals).where(
    _totals.c.message_count.op("%")(bind_parameter("step", BigInteger)) == bind_parameter("zero", BigInteger)
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """Consecutive messages of one path through a thread, as `thread.load_window` returns them."""

    messages: list[Message]
    start: int
    """The index of the first message in the path."""
    message_count: int
    """The length of the whole path."""
    revision: int
    leaf_id: str | None
    """The last message of the path, or None if the path is the transcript."""
    sibling_ids: dict[str, list[str]]
    """For each of the messages that has siblings, all of their ids, oldest first."""
    token_counts: dict[str, int]
    """The estimated size of each message, with its media."""
    edited_ids: set[str]
    """The messages whose data was different in an earlier version."""


class WindowMethods(ThreadHandle):
    """The reads that a user interface scrolls and charts with."""

    @trace_call
    async def load_window(
        self,
        limit: int = 50,
        *,
        start: int | None = None,
        around: str | None = None,
        branch_id: str | None = None,
        include_media: bool = True,
    ) -> Window:
        """Return consecutive messages with their siblings' ids, from one snapshot. By default, the last ones.

        A range that passes the end of the path is moved back, so that it has `limit` messages if it can.

        Args:
            limit: The maximum number of messages, from 1 to 100,000.
            start: The index of the first message.
            around: Instead of `start`, the id of the message to center the window on.
            branch_id: Read the path through this inactive message, down to its last active leaf, without
                switching. The id of a message in the transcript selects the transcript.
            include_media: If False, each attachment is replaced by a reference, as in `page`.

        Raises:
            InvalidArgument: An argument is invalid, or both `start` and `around` are given.
            NotFound: The thread has no message `branch_id`, or the path has no message `around`.
        """
        validate_limit(limit, "limit")
        validate_optional_integer(start, "start", maximum=MAX_INT64)
        for name, message_id in (("around", around), ("branch_id", branch_id)):
            if message_id is not None:
                validate_identifier(message_id, name)
        if start is not None and around is not None:
            raise InvalidArgument(f"Pass either start ({start}) or around ({around!r:.80}), and not both.")
        key = self._key

        async def read_window(transaction: Transaction) -> Window:
            header = await read_header(transaction, key)
            path = await _read_inactive_path(transaction, key, header, branch_id)
            inactive_ids = [row.id for row in path.inactive_rows] if path else []
            message_count = (path.header if path else header).message_count
            shared_count = message_count - len(inactive_ids)
            first = message_count if start is None else start
            if around in inactive_ids:
                first = shared_count + inactive_ids.index(around) - limit // 2
            elif around is not None:
                first = await _read_shared_index(transaction, key, header, around, shared_count) - limit // 2
            first = max(min(first, message_count - limit), 0)
            stop = first + limit
            shared_rows = await read_slice(
                transaction, key, first, min(stop, shared_count), include_media=False
            )
            window_ids = inactive_ids[max(first - shared_count, 0) : max(stop - shared_count, 0)]
            rows = [row[:_MESSAGE_COLUMN_COUNT] for row in shared_rows]
            rows += await paths.read_inactive_rows(transaction, key, window_ids)
            if include_media:
                rows = list(await restore_media(transaction, key, rows))
            else:
                rows = [(get_reference_body(body), *columns) for body, *columns in rows]
            window = build_messages(
                rows, self.id, paths.build_origin(self._database, key, header, whole=False)
            )
            versions = {str(message.id): message.version for message in window}
            groups = await _read_sibling_groups(transaction, key, bool(path)) if header.branched else []
            earlier_versions = await _SELECT_EARLIER_VERSIONS.run_for_ids(
                transaction, key, list(versions) if header.rewritten or header.branched else []
            )
            token_counts = {
                row_id: tokens
                for statement in _SELECT_TOKEN_COUNTS[: 2 if path else 1]
                for row_id, tokens in await statement.run_for_ids(transaction, key, list(versions))
            }
            return Window(
                token_counts=token_counts,
                messages=window,
                start=first,
                message_count=message_count,
                revision=header.revision,
                leaf_id=inactive_ids[-1] if path else None,
                sibling_ids={row_id: ids for ids in groups for row_id in ids if row_id in versions},
                edited_ids={
                    row_id for row_id, version in earlier_versions if version not in ("", versions[row_id])
                },
            )

        return await self._database.read(read_window)

    @trace_call
    async def sample_token_totals(self, sample_count: int = 200) -> list[tuple[int, int]]:
        """Return `(n, tokens)` for evenly spaced `n`: the estimated size of the transcript's first messages.

        Args:
            sample_count: The maximum number of pairs, from 1 to 100,000. The last is the whole transcript.

        Raises:
            InvalidArgument: `sample_count` is out of range.
        """
        validate_limit(sample_count, "sample_count")

        async def read_totals(transaction: Transaction) -> list[tuple[int, int]]:
            header = await read_header(transaction, self._key)
            if not header.message_count:
                return []
            params = {**self._key, "step": -(-header.message_count // sample_count), "zero": 0}
            rows = await transaction.run_statement(_SELECT_TOKEN_TOTALS, params)
            return sorted(
                {(header.message_count, header.tokens), *((int(n), int(total)) for n, total in rows)}
            )

        return await self._database.read(read_totals)


async def _read_inactive_path(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, branch_id: str | None
) -> paths.MessagePath | None:
    """Return the path through `branch_id` to its last active leaf, or None if that is the transcript."""
    if branch_id is None or (await paths.require_location(transaction, thread_key, branch_id)).is_active:
        return None
    leaf_id = await paths.find_last_active_leaf(transaction, thread_key, branch_id)
    return await paths.read_path(transaction, thread_key, header, leaf_id)


async def _read_shared_index(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str, shared_count: int
) -> int:
    """Return the index of a message among the transcript's first `shared_count`, or raise `NotFound`."""
    location = await paths.require_location(transaction, thread_key, message_id)
    if location.is_active:
        index = await read_message_index(transaction, thread_key, header, location.position)
        if index < shared_count:
            return index
    raise build_missing_message_error(thread_key, message_id)


async def _read_sibling_groups(
    transaction: Transaction, thread_key: ThreadKey, include_inactive: bool
) -> list[list[str]]:
    """Return each group of siblings. One that has an active message follows its inactive subset."""
    children: dict[str, list[str]] = defaultdict(list)
    if include_inactive:
        for row in sorted(
            await paths.read_branch_rows(transaction, thread_key), key=attrgetter("ordinal", "id")
        ):
            if not row.hidden_by:
                children[row.parent_id].append(row.id)
    branch_points = await paths.read_branch_points(transaction, thread_key)
    return [ids for ids in (*children.values(), *branch_points.values()) if len(ids) > 1]
