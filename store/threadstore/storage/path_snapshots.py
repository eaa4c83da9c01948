"""The path to one message of a thread, on any branch, as a transcript source for compaction.

Between two rewrites of a thread, the path to a given message does not change. A cached view of a path can
therefore be extended by the messages that were stored below its leaf.
"""

from itertools import takewhile

from sqlalchemy import literal_column, select

from threadstore.database.protocol import Rows, Transaction
from threadstore.database.statements import bind_parameter, mark_short_read, match_thread
from threadstore.database.tables import branches, messages
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash
from threadstore.storage import paths
from threadstore.storage.attachments import fetch_with_media
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.id_lookups import IdStatement
from threadstore.storage.reads import build_missing_message_error, pinned_messages
from threadstore.storage.snapshots import (
    MAX_LEADING_SYSTEM_MESSAGES,
    SELECT_DELTA,
    SELECT_PINNED_VERSIONS,
    DatabaseSnapshot,
    MetadataKey,
    ThreadDelta,
    ThreadRewritten,
    ThreadSource,
    TranscriptRow,
    get_row_id,
    has_only_appends,
)
from threadstore.storage.thread import Thread

_MAX_EXTENSION_ROWS = 32
"""Each new row of a path costs one statement, so after more of them the path is read again."""

_last_message = messages.alias("last")
_SELECT_DELTA_AT_LEAF = mark_short_read(
    SELECT_DELTA.where(
        select(_last_message.c.id)
        .where(match_thread(_last_message))
        .order_by(_last_message.c.position.desc())
        .limit(literal_column("1"))
        .scalar_subquery()
        == bind_parameter("leaf_id")
    )
)
_SELECT_INACTIVE_ROWS = IdStatement(
    branches, select(*(branches.c[name] for name in TranscriptRow._fields)).where
)
_SELECT_SHARED_PINNED_VERSIONS = SELECT_PINNED_VERSIONS.where(
    pinned_messages.c.position <= bind_parameter("position")
)


async def _read_bodies(transaction: Transaction, thread_key: ThreadKey, rows: list[paths.BranchRow]) -> Rows:
    """Return `rows` with the columns of `TranscriptRow`. Raise `NotFound` if one has been pruned."""
    stored_rows = await _SELECT_INACTIVE_ROWS.run_for_ids(transaction, thread_key, [row.id for row in rows])
    found = {get_row_id(row): row for row in stored_rows}
    if len(found) < len(rows):
        raise build_missing_message_error(thread_key, rows[-1].id)
    return [found[row.id] for row in rows]


class PathSnapshot:
    """A path within one transaction. Implements compaction's `TranscriptSnapshot`."""

    def __init__(
        self,
        transaction: Transaction,
        thread_key: ThreadKey,
        transcript: DatabaseSnapshot,
        path: paths.MessagePath,
    ) -> None:
        self.header = path.header
        self.metadata_keys = transcript.metadata_keys
        self.read_entry = transcript.read_entry
        self.restore_media = transcript.restore_media
        self._transaction = transaction
        self._thread_key = thread_key
        self._transcript = transcript
        self._path = path
        self._shared_count = path.header.message_count - len(path.inactive_rows)

    async def read_system_rows(self) -> Rows:
        rows = (await self._transcript.read_system_rows())[: self._shared_count]
        if len(rows) < self._shared_count:
            return rows
        candidates = self._path.inactive_rows[: MAX_LEADING_SYSTEM_MESSAGES - len(rows)]
        system_rows = list(takewhile(lambda row: row.role == "system", candidates))
        return await self.restore_media(
            [*rows, *await _read_bodies(self._transaction, self._thread_key, system_rows)]
        )

    async def read_rows(self, start: int, stop: int) -> Rows:
        shared_count = self._shared_count
        shared_rows = await self._transcript.read_rows(start, min(stop, shared_count))
        inactive_rows = self._path.inactive_rows[max(start - shared_count, 0) : max(stop - shared_count, 0)]
        return [*shared_rows, *await _read_bodies(self._transaction, self._thread_key, inactive_rows)]

    async def read_pinned_versions(self) -> list[str]:
        parameters = {**self._thread_key, "position": self._path.shared_position}
        rows = await self._transaction.run_statement(_SELECT_SHARED_PINNED_VERSIONS, parameters)
        return [version for (version,) in rows] + [
            row.version for row in self._path.inactive_rows if row.pinned
        ]

    async def read_pinned_indexes(self) -> list[int]:
        shared_count = self._shared_count
        return [index for index in await self._transcript.read_pinned_indexes() if index < shared_count] + [
            index for index, row in enumerate(self._path.inactive_rows, shared_count) if row.pinned
        ]


class PathSource(ThreadSource):
    """The path to `leaf_id`, for the duration of one request. Reads raise `NotFound` if it is missing."""

    def __init__(self, thread: Thread, leaf_id: str) -> None:
        super().__init__(thread)
        self._leaf_id = self.branch_leaf_id = leaf_id
        self._resolved_path: tuple[ThreadHeader, paths.MessagePath] | None = None

    async def read_delta(
        self,
        since: ThreadHeader,
        checkpoints_key: MetadataKey,
        calibration_key: MetadataKey,
        since_leaf_id: str | None = None,
    ) -> ThreadDelta | None:
        if since_leaf_id is None:
            # The leaf is usually the transcript's last message, and then a turn is still one statement.
            parameters = self._build_delta_parameters(since, checkpoints_key, calibration_key)
            rows = await fetch_with_media(
                self._database, _SELECT_DELTA_AT_LEAF, {**parameters, "leaf_id": self._leaf_id}, -1
            )
            self.branch_leaf_id = None if rows else self._leaf_id
            return self._parse_delta(since, rows) if rows else None

        async def read_extension(transaction: Transaction) -> ThreadDelta | None:
            header = await self._read_header(transaction)
            if not has_only_appends(since, header):
                return None
            new_rows = await self._read_rows_below(transaction, since_leaf_id)
            if new_rows is None:
                return None
            appended_hash = compute_prefix_hash([row.version for row in new_rows], since.message_count)
            snapshot = DatabaseSnapshot(transaction, self._thread_key, header, {})
            return ThreadDelta(
                header._replace(
                    message_count=since.message_count + len(new_rows),
                    tokens=since.tokens + sum([row.tokens for row in new_rows]),
                    prefix_hash=format_prefix_hash(since.prefix + appended_hash),
                ),
                await snapshot.restore_media(await _read_bodies(transaction, self._thread_key, new_rows)),
                (await snapshot.read_entry(checkpoints_key)).version,
                (await snapshot.read_entry(calibration_key)).value,
            )

        self.branch_leaf_id = self._leaf_id
        return await self._database.read(read_extension)

    async def require_intact(self, since: ThreadHeader) -> None:
        await super().require_intact(since)
        # An inactive path can be pruned without a rewrite.
        await paths.require_location(self._database, self._thread_key, self._leaf_id)

    async def _read_rows_below(
        self, transaction: Transaction, ancestor_id: str
    ) -> list[paths.BranchRow] | None:
        """Return the inactive rows after `ancestor_id` up to the leaf, or None if many or none link them."""
        if ancestor_id == self._leaf_id:
            await paths.require_location(transaction, self._thread_key, ancestor_id)
        rows: list[paths.BranchRow] = []
        message_id = self._leaf_id
        while message_id != ancestor_id:
            found = await paths.read_branch_rows(transaction, self._thread_key, [message_id])
            if not found or found[0].hidden_by or len(rows) == _MAX_EXTENSION_ROWS:
                return None
            rows += found
            message_id = found[0].parent_id
        return rows[::-1]

    async def _create_snapshot(
        self, transaction: Transaction, transcript: DatabaseSnapshot, since: ThreadHeader | None
    ) -> DatabaseSnapshot | PathSnapshot:
        header = transcript.header
        if self._resolved_path is None or self._resolved_path[0] != header:
            self._resolved_path = (
                header,
                await paths.read_path(transaction, self._thread_key, header, self._leaf_id),
            )
        _, path = self._resolved_path
        # A rewrite of another branch, such as a switch, does not concern this path.
        if since is not None and _get_path_identity(since) != _get_path_identity(path.header):
            raise ThreadRewritten
        if path.inactive_rows or path.displaced_rows:
            self.branch_leaf_id = self._leaf_id
            return PathSnapshot(transaction, self._thread_key, transcript, path)
        self.branch_leaf_id = None
        return transcript

    async def _has_only_appends(
        self, transaction: Transaction, since: ThreadHeader, header: ThreadHeader
    ) -> bool:
        return has_only_appends(since, header) and bool(
            await paths.locate_message(transaction, self._thread_key, self._leaf_id)
        )


def _get_path_identity(header: ThreadHeader) -> tuple[int, int, int, str]:
    return header.incarnation, header.erased, header.message_count, header.prefix_hash
