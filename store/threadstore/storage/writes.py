"""The steps that all transcript writes share: validate in call order, build rows, and commit the changes."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Text, case, delete, exists, func, insert, literal_column, select

from threadstore.concurrency import BATCH_SIZE, KeyedLock, has_large_input, run_in_thread_if
from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, UnnestList, bind_parameter, match_thread
from threadstore.database.tables import drafts, messages, superseded, threads
from threadstore.formats.registry import analyze_message
from threadstore.formats.tokens import estimate_tokens
from threadstore.messages.diff import MessageRowSummary
from threadstore.messages.models import (
    ValidatedMessage,
    capture_messages,
    reject_duplicate_ids,
    to_message_list,
    validate_messages,
)
from threadstore.storage.attachments import insert_message_rows, mark_media_body
from threadstore.storage.headers import UPDATE_HEADER, ThreadAddress, ThreadHeader, ThreadKey
from threadstore.validation import MAX_INT64


@dataclass(frozen=True, slots=True)
class WriteResult:
    """The result of a write. The counts are of messages.

    `inserted` counts those that entered the transcript or a new inactive branch. `deleted` counts those that
    left the transcript, which remain in earlier revisions or on an inactive branch.
    """

    revision: int
    """The thread's revision after the write. Unchanged if nothing was written."""
    ids: list[str]
    """The id of each message that was passed, in order."""
    inserted: int = 0
    updated: int = 0
    moved: int = 0
    deleted: int = 0
    skipped_ids: list[str] = field(default_factory=list)
    """The ids of the erased messages that were passed, and that the write left out."""


type WriteOutcome = tuple[WriteResult, ThreadHeader]
"""The result for the caller, and the thread's header after the write."""


class MessageRow(NamedTuple):
    """A row of the messages table, in column order."""

    owner: str
    thread_id: str
    position: int
    id: str
    version: str
    revision: int
    role: str
    tokens: int
    pinned: bool
    created_at: int
    fields: str | None
    body: str


# Without statistics, PostgreSQL would scan the whole id index for a list of ids. The coalesce hides the ids
# from the planner, which then uses the range of positions.
IS_LISTED_ROW = (
    match_thread(messages)
    & (messages.c.position >= bind_parameter("start"))
    & InList(func.coalesce(messages.c.id, literal_column("''")), bind_parameter("ids"))
)
_SUPERSEDED_COLUMNS: dict[str, Any] = {
    "superseded_by": bind_parameter("revision", BigInteger),
    "superseded_at": bind_parameter("superseded_at", BigInteger),
    "cause": bind_parameter("cause", Text),
}
_COPY_TO_SUPERSEDED = insert(superseded).from_select(
    [*messages.c.keys(), *_SUPERSEDED_COLUMNS],
    select(messages, *_SUPERSEDED_COLUMNS.values()).where(IS_LISTED_ROW),
)
_DELETE_MESSAGES = delete(messages).where(IS_LISTED_ROW)

UNNESTED_ID = UnnestList(bind_parameter("ids")).table_valued("value", name="value").c.value
"""A column with one row for each element of the `ids` parameter."""
# Unlike IN, EXISTS does not process the ids unless the thread has a draft.
DELETE_DRAFTS = delete(drafts).where(
    match_thread(drafts), exists().where(drafts.c.id == UNNESTED_ID).correlate(drafts)
)
_REWRITTEN_POSITION = bind_parameter("start", BigInteger)
_UPDATE_REWRITTEN_HEADER = UPDATE_HEADER.values(
    search_position=case(
        (threads.c.search_position > _REWRITTEN_POSITION, _REWRITTEN_POSITION),
        else_=threads.c.search_position,
    )
)

_validation_locks = KeyedLock()


async def validate_write_batch(address: ThreadAddress, batch: Iterable[Any]) -> list[ValidatedMessage]:
    """Validate the messages of one write, preserving the order of the writes to a thread.

    Validation of a large batch yields to the event loop, so later writes wait for it. The caller must submit
    the write to the database before it awaits anything else.
    """
    unvalidated = to_message_list(batch)
    if has_large_input.get():
        validate_all = capture_messages(unvalidated, 0)
        async with _validation_locks.get_lock(address):
            validated = await run_in_thread_if(True, validate_all)
        reject_duplicate_ids(validated)
        return validated
    validated = validate_messages(unvalidated[:BATCH_SIZE])
    if len(unvalidated) > BATCH_SIZE:
        # The caller may mutate its messages as soon as this task yields.
        validators = [
            capture_messages(unvalidated[start : start + BATCH_SIZE], start)
            for start in range(BATCH_SIZE, len(unvalidated), BATCH_SIZE)
        ]
        async with _validation_locks.get_lock(address):
            for validate_copy in validators:
                await asyncio.sleep(0)
                validated += validate_copy()
    else:
        await wait_for_earlier_writes(address)
    reject_duplicate_ids(validated)
    return validated


async def wait_for_earlier_writes(address: ThreadAddress) -> None:
    """Wait until no earlier write to the thread is still in `validate_write_batch`."""
    if lock := _validation_locks.find_lock(address):
        async with lock:
            pass


def build_message_row(
    thread_key: ThreadKey,
    message: ValidatedMessage,
    message_id: str,
    position: int,
    revision: int,
    timestamp: int,
    old_row: MessageRowSummary | None = None,
) -> MessageRow:
    """Build the row for `message`.

    A row that replaces `old_row` keeps its creation time, and its envelope unless `message` has one.
    """
    pinned, fields = message.envelope or (
        (bool(old_row.pinned), old_row.fields) if old_row else (False, None)
    )
    if old_row:
        created_at = old_row.created_us
    else:
        created_at = timestamp if message.created_us is None else message.created_us
    data, body = message.snapshot, message.body
    structure = analyze_message(data)
    if "media" in structure.kinds:
        body = mark_media_body(body, data, structure, message_id)
    return MessageRow(
        thread_key["owner"],
        thread_key["thread_id"],
        position,
        message_id,
        message.version,
        revision,
        structure.role,
        estimate_tokens(data),
        pinned,
        created_at,
        fields,
        body,
    )


async def commit_changes(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    rows: Sequence[MessageRow],
    superseded_ids: dict[str, list[str]] | None = None,
    min_position: int = -MAX_INT64,
    *,
    may_have_drafts: bool = True,
) -> None:
    """Write one revision: supersede old rows, insert new rows, delete their drafts and update the header.

    Args:
        transaction: A transaction that holds the thread's lock.
        thread_key: The thread to write to.
        header: The header after the write.
        rows: The rows to insert.
        superseded_ids: The ids of the rows to move to the superseded table, by cause.
        min_position: A lower bound on the positions of the rows in `superseded_ids`.
        may_have_drafts: False if every id in `rows` was generated, so that no draft can have it.
    """
    for cause, ids in (superseded_ids or {}).items():
        params = {
            **thread_key,
            "ids": ids,
            "start": min_position,
            "revision": header.revision,
            "superseded_at": header.updated_at,
            "cause": cause,
        }
        await transaction.run_statement(_COPY_TO_SUPERSEDED, params)
        await transaction.run_statement(_DELETE_MESSAGES, params)
    if rows:
        await insert_message_rows(transaction, messages, rows)
        if may_have_drafts:
            await transaction.run_statement(DELETE_DRAFTS, {**thread_key, "ids": [row.id for row in rows]})
    params = {**thread_key, **header._asdict()}
    if header.rewritten == header.revision:
        params["start"] = min([min_position, *(row.position for row in rows)])
        await transaction.run_statement(_UPDATE_REWRITTEN_HEADER, params)
    else:
        await transaction.run_statement(UPDATE_HEADER, params)
