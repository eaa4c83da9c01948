"""A thread's history: the revision log, message versions, restore and fork.

The log and the versions are derived from the current and superseded rows. A fork is a copy made inside the
database, and shares no rows with its parent.
"""

import copy
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import (
    Insert,
    Select,
    Table,
    Text,
    case,
    func,
    insert,
    literal_column,
    select,
    union_all,
    update,
)

from threadstore.concurrency import BATCH_SIZE, run_in_thread_if
from threadstore.database.protocol import Reader, Rows, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, drafts, messages, superseded, threads, tombstones
from threadstore.errors import Conflict, NotFound
from threadstore.messages.models import ValidatedMessage
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.namespaces import COPIED_ON_FORK
from threadstore.storage.attachments import copy_attachments, fetch_with_media
from threadstore.storage.branches import read_activated_rows
from threadstore.storage.checkpoints import filter_valid_checkpoints
from threadstore.storage.edits import build_rewritten_header
from threadstore.storage.former_parents import restore_former_parents
from threadstore.storage.headers import (
    MISSING_HEADER,
    ORIGIN_COLUMNS,
    ThreadHeader,
    ThreadKey,
    create_header,
    lock_header,
    read_earliest_revision,
    read_header,
)
from threadstore.storage.listing import SELECT_TITLE_AND_FIELDS
from threadstore.storage.metadata import read_namespaces, write_entry
from threadstore.storage.paths import read_path
from threadstore.storage.reads import (
    RESOLVED_BODY,
    WAS_IN_TRANSCRIPT,
    build_missing_message_error,
    decode_body,
    get_message_columns,
    read_transcript_rows,
)
from threadstore.storage.save import replace_transcript
from threadstore.storage.tree import reveal_descendants
from threadstore.storage.writes import WriteOutcome, commit_changes
from threadstore.timestamps import to_datetime
from threadstore.validation import MAX_INT64, validate_identifier


@dataclass(frozen=True, slots=True)
class Revision:
    """One write to a thread, as `thread.log` lists it. The counts exclude messages that were erased later."""

    revision: int
    created_at: datetime | None
    """None if every message that the revision wrote has been erased."""
    inserted: int
    updated: int
    moved: int
    deleted: int
    erased: int
    deactivated: int = 0
    """The messages that were moved to an inactive branch, or stored on one. They are also counted above."""


class _VersionRow(NamedTuple):
    body: str
    id: str
    pinned: bool
    fields: str | None
    version: str
    created_at: int
    revision: int
    incarnation: int
    thread_revision: int


def _build_change_count_query(revision: Any, change: Any, timestamp: Any, *group_by: Any) -> Select[Any]:
    """Return a query for (revision, change, message count, latest timestamp) over a range of revisions."""
    table = revision.table
    return (
        select(revision, change, func.count(table.c.id.distinct()), func.max(timestamp))
        .where(match_thread(table), revision > bind_parameter("low"), revision <= bind_parameter("high"))
        .group_by(revision, *group_by)
    )


def _build_copy_statement(table: Table, *conditions: Any) -> Insert:
    """Return a statement that copies a thread's rows of `table` to a fork, as rows of revision 1."""
    revision = case((table.c.revision == 0, table.c.revision), else_=literal_column("1"))
    overrides = {"thread_id": bind_parameter("fork_id", Text), "revision": revision}
    columns = (overrides.get(column.name, column) for column in table.c)
    return insert(table).from_select(table.c.keys(), select(*columns).where(match_thread(table), *conditions))


# Without a range of positions, statistics from short threads make SQLite use the index of ids.
_SELECT_LAST_OLDER_POSITION = (
    select(messages.c.position)
    .where(
        match_thread(messages), messages.c.position > -MAX_INT64, messages.c.revision <= bind_parameter("low")
    )
    .order_by(messages.c.position.desc())
    .limit(literal_column("1"))
)
_WRITTEN: Any = literal_column("'written'")
_INACTIVE: Any = literal_column("'inactive'")
_COUNT_CHANGES = union_all(
    _build_change_count_query(messages.c.revision, _WRITTEN, messages.c.created_at).where(
        messages.c.position > bind_parameter("after")
    ),
    _build_change_count_query(superseded.c.revision, _WRITTEN, superseded.c.created_at).where(
        superseded.c.cause != literal_column("'replaced'")
    ),
    _build_change_count_query(superseded.c.revision, _INACTIVE, superseded.c.created_at).where(
        superseded.c.cause == _INACTIVE
    ),
    _build_change_count_query(
        superseded.c.superseded_by, superseded.c.cause, superseded.c.superseded_at, superseded.c.cause
    ).where(WAS_IN_TRANSCRIPT),
    _build_change_count_query(tombstones.c.revision, literal_column("'erased'"), tombstones.c.erased_at),
)
_SELECT_VERSIONS = union_all(
    *(
        select(*get_message_columns(table), table.c.revision, *ORIGIN_COLUMNS).where(
            match_thread(table), table.c.id == bind_parameter("id")
        )
        for table in (messages, branches)
    ),
    select(RESOLVED_BODY, *get_message_columns(superseded)[1:], superseded.c.revision, *ORIGIN_COLUMNS).where(
        match_thread(superseded),
        superseded.c.id == bind_parameter("id"),
        superseded.c.version != literal_column("''"),
    ),
)

_IS_IN_FORK = messages.c.position <= bind_parameter("position")
_COPY_STATEMENTS = [_build_copy_statement(messages, _IS_IN_FORK), _build_copy_statement(tombstones)]
_SELECT_FORKED_ROWS = (
    select(messages.c.version, messages.c.tokens)
    .where(match_thread(messages), _IS_IN_FORK)
    .order_by(messages.c.position)
)
_UPDATE_FORK_INFO = (
    update(threads)
    .where(match_thread(threads))
    .values({name: bind_parameter(name) for name in ("forked_from", "title", "fields")})
)


async def read_versions(reader: Reader, thread_key: ThreadKey, message_id: str) -> Rows:
    """Return a row for each state of a message, oldest first."""
    params = {**thread_key, "id": validate_identifier(message_id, "A message id")}
    rows = sorted(
        map(_VersionRow._make, await fetch_with_media(reader, _SELECT_VERSIONS, params)),
        key=attrgetter("revision"),
    )
    if not rows:
        raise build_missing_message_error(thread_key, message_id)
    # A move writes a new row with the same state.
    return [next(group) for _, group in groupby(rows, attrgetter("pinned", "fields", "version"))]


async def read_log(
    transaction: Transaction, thread_key: ThreadKey, limit: int, before: int | None
) -> list[Revision]:
    """Return up to `limit` revisions that precede revision `before`, newest first."""
    header = await read_header(transaction, thread_key)
    high = header.revision if before is None else min(header.revision, before - 1)
    low = max(high - limit, await read_earliest_revision(transaction, thread_key))
    params = {**thread_key, "low": low, "high": high, "after": -MAX_INT64}
    if header.rewritten <= low:
        # These revisions only appended, so their rows follow all older rows.
        for (position,) in await transaction.run_statement(_SELECT_LAST_OLDER_POSITION, params):
            params["after"] = position

    change_counts: dict[int, Counter[str]] = defaultdict(Counter)
    commit_times = {header.revision: header.updated_at}
    creation_times: dict[int, int] = {}  # The fallback for a revision whose commit time is not stored.
    for revision, change, message_count, timestamp in await transaction.run_statement(_COUNT_CHANGES, params):
        change_counts[revision][change] += message_count
        times = creation_times if change in ("written", "inactive") else commit_times
        times[revision] = max(int(timestamp), times.get(revision, 0))
    return [
        _build_log_entry(
            revision, change_counts[revision], commit_times.get(revision, creation_times.get(revision))
        )
        for revision in range(high, low, -1)
    ]


def _build_log_entry(revision: int, counts: Counter[str], timestamp: int | None) -> Revision:
    return Revision(
        revision=revision,
        created_at=None if timestamp is None else to_datetime(timestamp),
        inserted=counts["written"] - counts["updated"] - counts["moved"] - counts["shifted"],
        updated=counts["updated"],
        moved=counts["moved"],
        deleted=counts["deleted"] + counts["deactivated"],
        erased=counts["erased"],
        deactivated=counts["deactivated"] + counts["inactive"],
    )


async def restore_revision(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, revision: int
) -> WriteOutcome:
    """Write the transcript of `revision` as a new revision, with the branches hidden or moved since."""
    rows = await read_transcript_rows(transaction, thread_key, header, revision)

    def decode_rows() -> list[ValidatedMessage]:
        return [
            ValidatedMessage(
                decode_body(body, thread_key["thread_id"], message_id),
                version,
                body,
                message_id,
                (bool(pinned), fields),
                created_at,
            )
            for body, message_id, pinned, fields, version, created_at in rows
        ]

    transcript = await run_in_thread_if(len(rows) > BATCH_SIZE, decode_rows)
    result, new_header = await replace_transcript(transaction, thread_key, header, transcript)
    await restore_former_parents(transaction, thread_key, drafts, set(result.ids), revision)
    if not header.branched:
        return result, new_header
    is_moved = await restore_former_parents(transaction, thread_key, branches, set(result.ids), revision)
    is_revealed = await reveal_descendants(transaction, thread_key, result.ids, revision)
    if (is_moved or is_revealed) and new_header is header:
        new_header = build_rewritten_header(header)
        await commit_changes(transaction, thread_key, new_header, [], None, MAX_INT64)
    return copy.replace(result, revision=new_header.revision), new_header


async def fork_thread(
    transaction: Transaction, parent_key: ThreadKey, fork_key: ThreadKey, last_message_id: str | None
) -> None:
    """Create a thread with the parent's path to `last_message_id`, or its transcript if that is None."""
    # With the parent locked, a concurrent erase either commits first or finds the fork.
    parent_header = await lock_header(transaction, parent_key)
    if parent_header is MISSING_HEADER:
        raise NotFound(f"There is no thread {parent_key['thread_id']!r} to fork.")
    position, last_position, inactive_rows = MAX_INT64, parent_header.last_position, []
    if last_message_id is not None:
        leaf_id = validate_identifier(last_message_id, "A message id")
        path = await read_path(transaction, parent_key, parent_header, leaf_id)
        position, last_position = path.shared_position, path.header.last_position
        inactive_rows = await read_activated_rows(transaction, parent_key, path, revision=1)
    # Reading first avoids waiting for an existing thread's lock while holding the parent's.
    is_new = await read_header(transaction, fork_key) is MISSING_HEADER
    header = await create_header(transaction, fork_key) if is_new else None
    if header is None:
        raise Conflict(
            f"Thread {fork_key['thread_id']!r} already exists. Pass another new_id, or delete() it first."
        )

    params = {**parent_key, "fork_id": fork_key["thread_id"], "position": position}
    for statement in _COPY_STATEMENTS:
        await transaction.run_statement(statement, params)
    if inactive_rows:
        await transaction.insert(messages, [row._replace(**fork_key) for row in inactive_rows])
    await copy_attachments(transaction, parent_key, fork_key)
    rows = await transaction.run_statement(_SELECT_FORKED_ROWS, {**fork_key, "position": MAX_INT64})
    versions = [version for version, _ in rows]
    header = header.apply_changes(
        message_delta=len(rows),
        token_delta=sum(tokens for _, tokens in rows),
        prefix=compute_prefix_hash(versions),
        updated_at=header.updated_at,
        last_position=last_position,
    )
    await commit_changes(transaction, fork_key, header._replace(erased=min(parent_header.erased, 1)), [])

    [(title, fields)] = await transaction.run_statement(SELECT_TITLE_AND_FIELDS, parent_key)
    info = {"forked_from": parent_key["thread_id"], "title": title, "fields": fields}
    await transaction.run_statement(_UPDATE_FORK_INFO, {**fork_key, **info})
    entries = await read_namespaces(transaction, parent_key, COPIED_ON_FORK)
    for namespace, key, value in filter_valid_checkpoints(entries, versions):
        await write_entry(transaction, fork_key, namespace, key, value)
