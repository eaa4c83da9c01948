"""Decide whether a save must read the thread's branches, which only a return to one of them needs."""

from collections.abc import Sequence

from sqlalchemy import literal_column, select

from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, branches
from threadstore.messages.deduplication import TombstoneIndex
from threadstore.messages.diff import MessageRowSummary
from threadstore.messages.models import ValidatedMessage
from threadstore.storage import paths
from threadstore.storage.headers import ThreadKey
from threadstore.storage.matching import count_leading_system_messages, count_leading_system_roles
from threadstore.storage.writes import UNNESTED_ID

_candidate_child = (
    select(branches.c.id)
    .where(match_thread(branches), branches.c.parent_id == UNNESTED_ID)
    .where(
        InList(branches.c.version, bind_parameter("versions"))
        | (branches.c.role == literal_column("'system'"))
    )
    .limit(literal_column("1"))
    .correlate(UNNESTED_ID.table)
    .scalar_subquery()
)
# One index lookup per parent. Given an IN list and no statistics, PostgreSQL would scan the whole thread.
_SELECT_CANDIDATE_CHILD = select(UNNESTED_ID).where(_candidate_child.is_not(None)).limit(literal_column("1"))


async def may_match_branch(
    transaction: Transaction,
    thread_key: ThreadKey,
    stored_rows: Sequence[MessageRowSummary],
    transcript: Sequence[ValidatedMessage],
    tombstone_index: TombstoneIndex,
) -> bool:
    """Return False if no inactive message can match `transcript`, or locate a tombstone that matches it."""
    stored_system_count = count_leading_system_roles(row.role for row in stored_rows)
    system_count = count_leading_system_messages(transcript)
    chat_rows = stored_rows[stored_system_count:]
    end = system_count + len(chat_rows)
    parent_rows, indexes = stored_rows, list(range(len(transcript)))
    if end <= len(transcript) and all(
        message.id == row.id if message.id else message.version == row.version
        for row, message in zip(chat_rows, transcript[system_count:end], strict=True)
    ):
        # An ordinary turn, in which only the system messages and the new messages are unmatched.
        parent_rows = [*stored_rows[:stored_system_count], *chat_rows[-1:]]
        del indexes[system_count:end]
    if any(map(tombstone_index.find_by_content, indexes)):
        return True  # A tombstone is located by its parent, which may be inactive.
    stored_ids = {row.id for row in stored_rows}
    unmatched = [transcript[index] for index in indexes if transcript[index].id not in stored_ids]
    # A path leaves the transcript at a message that the history repeats, or at a system message.
    params = {
        **thread_key,
        "ids": [ROOT_ID, *(row.id for row in parent_rows)],
        "versions": [message.version for message in unmatched if not message.id],
    }
    ids = [message.id for message in unmatched if message.id]
    return bool(
        await transaction.run_statement(_SELECT_CANDIDATE_CHILD, params)
        or await paths.read_branch_rows(transaction, thread_key, ids)
    )
