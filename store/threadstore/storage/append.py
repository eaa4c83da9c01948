"""Append messages to a thread.

On PostgreSQL, an append whose cached header is current takes one autocommit statement. Every other append
runs in a transaction that locks the thread's row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ARRAY, Boolean, Insert, exists, func, insert, select, true, union_all

from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Database, Transaction, build_in_doubt_error
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, messages, superseded, threads, tombstones
from threadstore.errors import Conflict, Unavailable
from threadstore.messages.diff import POSITION_GAP
from threadstore.messages.models import ValidatedMessage, generate_id, is_large_batch
from threadstore.messages.serialization import compute_prefix_hash
from threadstore.storage.attachments import has_media_body
from threadstore.storage.erasure.redaction import may_have_label, redact_batch
from threadstore.storage.headers import (
    MISSING_HEADER,
    UPDATE_HEADER,
    ThreadHeader,
    ThreadKey,
    lock_header,
    read_header,
    require_revision,
)
from threadstore.storage.metadata import MetadataUpdate
from threadstore.storage.paths import read_branch_rows
from threadstore.storage.revision_tokens import matches_revision
from threadstore.storage.tombstones import find_erased_in_append
from threadstore.storage.tree import claim_branch_rows
from threadstore.storage.writes import (
    DELETE_DRAFTS,
    UNNESTED_ID,
    MessageRow,
    WriteOutcome,
    WriteResult,
    build_message_row,
    commit_changes,
)
from threadstore.timestamps import get_current_microseconds

# One index lookup per id. Given an IN list and no statistics, PostgreSQL would scan the whole thread.
_SELECT_STORED_VERSIONS = select(
    UNNESTED_ID,
    select(messages.c.version).where(match_thread(messages), messages.c.id == UNNESTED_ID).scalar_subquery(),
)
_SELECT_ROWS_OF_REVISION = union_all(
    *(
        select(table.c.id, table.c.version).where(
            match_thread(table),
            table.c.position >= bind_parameter("start"),
            table.c.revision == bind_parameter("revision"),
        )
        for table in (messages, superseded)
    )
)

_ARRAY_PARAMETERS = [f"all_{name}" for name in MessageRow._fields]
_NEW_ROWS = (
    func.unnest(*(bind_parameter(f"all_{column.name}", ARRAY(column.type)) for column in messages.c))
    .table_valued(*messages.c.keys())
    .render_derived("new")
)


def _build_append_statement(*conditions: Any) -> Insert:
    """Return `commit_changes` as one PostgreSQL statement, which writes nothing if the header is stale."""
    is_current = (
        threads.c.incarnation == bind_parameter("incarnation"),
        threads.c.revision == bind_parameter("cached_revision"),
        # A failover to an asynchronous standby can lose a revision, whose number is then reused.
        threads.c.updated_at == bind_parameter("cached_updated_at"),
    )
    updated_header = (
        UPDATE_HEADER.where(*is_current, *conditions).returning(threads.c.revision).cte("advanced")
    )
    return (
        insert(messages)
        .from_select(messages.c.keys(), select(_NEW_ROWS).join_from(_NEW_ROWS, updated_header, true()))
        .add_cte(DELETE_DRAFTS.where(select(updated_header).exists()).cte("finished"))
        .returning(messages.c.revision)
    )


_IS_NOT_ERASED = ~exists().where(
    match_thread(tombstones),
    InList(tombstones.c.id, bind_parameter("ids"))
    | InList(tombstones.c.version, bind_parameter("all_version"))
    | bind_parameter("has_several", Boolean),
)
_IS_NOT_INACTIVE = ~exists().select_from(UNNESTED_ID.table).where(
    select(branches.c.id)
    .where(match_thread(branches), branches.c.id == UNNESTED_ID)
    .correlate(UNNESTED_ID.table)
    .scalar_subquery()
    .is_not(None)
)
_APPEND_STATEMENTS = {
    (checks_tombstones, checks_branches): _build_append_statement(
        *[_IS_NOT_ERASED] * checks_tombstones, *[_IS_NOT_INACTIVE] * checks_branches
    )
    for checks_tombstones in (False, True)
    for checks_branches in (False, True)
}


class _InDoubtAttempt(NamedTuple):
    """An attempt that may have committed although no confirmation arrived."""

    result: WriteResult
    rows: list[MessageRow]


async def append_messages(
    database: Database,
    thread_key: ThreadKey,
    batch: Sequence[ValidatedMessage],
    cached_header: ThreadHeader | None,
    expected_revision: int | None,
    metadata_update: MetadataUpdate | None,
) -> WriteOutcome:
    """Append the messages of `batch` that are neither stored nor erased, as one revision."""
    writer = database.autocommit_writer
    if writer is None:
        return await _run_append(database, thread_key, batch, None, expected_revision, metadata_update)

    async def append_after(previous_outcome: WriteOutcome | None) -> WriteOutcome:
        _, header = previous_outcome or (None, cached_header)
        return await _run_append(database, thread_key, batch, header, expected_revision, metadata_update)

    return await writer.serialize_write((thread_key["owner"], thread_key["thread_id"]), append_after)


async def _run_append(
    database: Database,
    thread_key: ThreadKey,
    batch: Sequence[ValidatedMessage],
    cached_header: ThreadHeader | None,
    expected_revision: int | None,
    metadata_update: MetadataUpdate | None,
) -> WriteOutcome:
    if not batch and not metadata_update:
        header = await read_header(database, thread_key)
        require_revision(thread_key, header, expected_revision)
        return WriteResult(header.revision, []), header

    ids = [message.id or generate_id() for message in batch]
    has_caller_ids = any(message.id for message in batch)
    writer = database.autocommit_writer
    # A SQLite transaction already runs off the event loop.
    is_large = writer is not None and is_large_batch(batch)
    in_doubt: _InDoubtAttempt | None = None
    if (
        writer is not None
        and not (is_large or metadata_update)
        and cached_header is not None
        and cached_header is not MISSING_HEADER
        and matches_revision(expected_revision, cached_header.revision, cached_header.incarnation)
        and not any(map(may_have_label, batch))
    ):
        header, rows = _build_revision(thread_key, cached_header, list(zip(ids, batch, strict=True)))
        params = {**thread_key, **header._asdict(), "cached_revision": cached_header.revision, "ids": ids}
        params.update(zip(_ARRAY_PARAMETERS, zip(*rows, strict=True), strict=True))
        params["has_several"] = len(rows) > 1
        params["cached_updated_at"] = cached_header.updated_at
        statement = _APPEND_STATEMENTS[bool(header.erased), has_caller_ids and bool(header.branched)]
        result = WriteResult(header.revision, ids, inserted=len(rows))
        # Attachments are inserted under the lock.
        inserted_rows = [] if has_media_body(rows) else await writer.execute_autocommit(statement, params)
        if inserted_rows:
            return result, header
        if inserted_rows is None:
            in_doubt = _InDoubtAttempt(result, rows)

    async def append_under_lock(transaction: Transaction) -> WriteOutcome:
        nonlocal in_doubt
        creates_thread = bool(batch or (metadata_update and metadata_update.values))
        header = await lock_header(transaction, thread_key, create=creates_thread)
        if in_doubt and await _are_rows_committed(transaction, thread_key, in_doubt.rows):
            return in_doubt.result, header
        require_revision(thread_key, header, expected_revision)
        if metadata_update:
            await metadata_update.apply(transaction, thread_key)
        stored_versions = await read_stored_versions(transaction, thread_key, ids) if has_caller_ids else {}
        displaced_rows = {}
        if has_caller_ids and header.branched:
            for row in await read_branch_rows(
                transaction, thread_key, [message.id for message in batch if message.id]
            ):
                if row.explicit and not row.hidden_by:
                    stored_versions[row.id] = row.version
                else:
                    displaced_rows[row.id] = row
        erased_ids: dict[int, str] = {}
        redacted_batch = await redact_batch(transaction, thread_key, header, batch)
        if header.erased:
            erased_ids = await find_erased_in_append(
                transaction, thread_key, header, redacted_batch, set(stored_versions)
            )
            for index, erased_id in erased_ids.items():
                ids[index] = erased_id
        new_messages = _select_new_messages(thread_key, ids, redacted_batch, stored_versions, erased_ids)
        skipped_ids = [erased_ids[index] for index in sorted(erased_ids)]
        if not new_messages:
            return WriteResult(header.revision, ids, skipped_ids=skipped_ids), header
        header, rows = await run_in_thread_if(is_large, _build_revision, thread_key, header, new_messages)
        if displaced_rows:
            # Moving a row changes the path to its descendants, which only a rewrite may do.
            header = header._replace(rewritten=header.revision)
            await claim_branch_rows(transaction, thread_key, header, displaced_rows, rows)
        await commit_changes(transaction, thread_key, header, rows, may_have_drafts=has_caller_ids)
        # If the response to COMMIT is lost, the driver calls this function again.
        result = WriteResult(header.revision, ids, inserted=len(rows), skipped_ids=skipped_ids)
        in_doubt = _InDoubtAttempt(result, rows)
        return in_doubt.result, header

    is_autocommit_in_doubt = in_doubt is not None
    try:
        # An append detects its earlier commit by its rows, and a metadata update may come without any.
        return await database.write(append_under_lock, repeatable=not metadata_update)
    except Unavailable as error:
        # The driver reports only on its latest call, and the autocommit statement may have committed.
        if is_autocommit_in_doubt and not error.in_doubt:
            raise build_in_doubt_error(error) from error.__cause__
        raise


async def _are_rows_committed(
    transaction: Transaction, thread_key: ThreadKey, rows: list[MessageRow]
) -> bool:
    """Return True if every row in `rows` exists at its revision in `messages` or `superseded`."""
    params = {**thread_key, "start": rows[0].position, "revision": rows[0].revision}
    stored_rows = await transaction.run_statement(_SELECT_ROWS_OF_REVISION, params)
    return {(row.id, row.version) for row in rows} <= set(map(tuple, stored_rows))


async def read_stored_versions(
    transaction: Transaction, thread_key: ThreadKey, ids: list[str]
) -> dict[str, str]:
    """Return the version of each message in `ids` that is in the transcript, by id."""
    rows = await transaction.run_statement(_SELECT_STORED_VERSIONS, {**thread_key, "ids": ids})
    return {message_id: version for message_id, version in rows if version}


def _select_new_messages(
    thread_key: ThreadKey,
    ids: list[str],
    batch: Sequence[ValidatedMessage],
    stored_versions: dict[str, str],
    erased_ids: dict[int, str],
) -> list[tuple[str, ValidatedMessage]]:
    """Return the id and message of each row to insert. Raise `Conflict` if an id has other content."""
    new_messages = []
    for index, (message_id, message) in enumerate(zip(ids, batch, strict=True)):
        if index in erased_ids:
            continue
        if message_id not in stored_versions:
            new_messages.append((message_id, message))
        elif stored_versions[message_id] != message.version:
            raise build_reused_id_error(thread_key, message_id)
    return new_messages


def build_reused_id_error(thread_key: ThreadKey, message_id: str) -> Conflict:
    return Conflict(
        f"Thread {thread_key['thread_id']!r} already has a message {message_id!r}, with different "
        "content. Give the new message its own id, or change the stored one with edit() or save()."
    )


def build_appended_rows(
    thread_key: ThreadKey,
    header: ThreadHeader,
    new_messages: list[tuple[str, ValidatedMessage]],
    timestamp: int,
) -> list[MessageRow]:
    """Return a row of the next revision for each id and message, after every position that was used."""
    revision = header.revision + 1
    return [
        build_message_row(
            thread_key, message, message_id, header.last_position + POSITION_GAP * number, revision, timestamp
        )
        for number, (message_id, message) in enumerate(new_messages, 1)
    ]


def _build_revision(
    thread_key: ThreadKey, header: ThreadHeader, new_messages: list[tuple[str, ValidatedMessage]]
) -> tuple[ThreadHeader, list[MessageRow]]:
    """Return the header and rows of the revision that appends `new_messages`."""
    timestamp = get_current_microseconds()
    rows = build_appended_rows(thread_key, header, new_messages, timestamp)
    new_header = header.apply_changes(
        message_delta=len(rows),
        token_delta=sum([row.tokens for row in rows]),
        prefix=header.prefix + compute_prefix_hash([row.version for row in rows], header.message_count),
        updated_at=timestamp,
        last_position=rows[-1].position,
    )
    return new_header, rows
