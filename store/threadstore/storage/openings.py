"""The opening of a conversation: its first two messages after the leading system messages.

A deletion leaves a marker for each message of its openings, by which `save` recognizes a stale history.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import dropwhile, islice

from sqlalchemy import literal_column, select, union

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, messages, superseded, tombstones
from threadstore.formats.registry import analyze_message
from threadstore.messages.models import ValidatedMessage
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.paths import read_branch_rows
from threadstore.validation import MAX_INT64

OPENING_LENGTH = 2

_SELECT_OPENING_END = (
    select(messages.c.position)
    .where(match_thread(messages), messages.c.position > -MAX_INT64)
    .where(messages.c.role != literal_column("'system'"))
    .order_by(messages.c.position)
    .limit(literal_column(str(OPENING_LENGTH)))
)
_SELECT_FIRST_ROWS = (
    select(messages.c.id, messages.c.version, messages.c.role)
    .where(match_thread(messages), messages.c.position <= bind_parameter("position"))
    .order_by(messages.c.position)
)
_SELECT_FORMER_VERSIONS = union(
    select(superseded.c.version).where(
        match_thread(superseded),
        superseded.c.position <= bind_parameter("position"),
        superseded.c.role != literal_column("'system'"),
    ),
    select(tombstones.c.version).where(
        match_thread(tombstones), tombstones.c.position <= bind_parameter("position")
    ),
)


def find_opening_indexes(transcript: Sequence[ValidatedMessage]) -> list[int]:
    def is_system_message(index: int) -> bool:
        return analyze_message(transcript[index].snapshot).role == "system"

    return list(islice(dropwhile(is_system_message, range(len(transcript))), OPENING_LENGTH))


def build_opening_key(thread_key: ThreadKey, version: str, *, is_only: bool = False) -> ThreadKey:
    """Return the key of the deletion marker for one message. No thread has it, as ids cannot contain NUL.

    `is_only` selects the marker of a thread that had no other message, and whose reply may be in flight.
    """
    return ThreadKey(owner=thread_key["owner"], thread_id=f"{thread_key['thread_id']}\0{version}\0{is_only}")


async def read_opening_keys(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader
) -> list[ThreadKey]:
    """Return a key for each message that opens a branch, or that opened an earlier revision."""
    positions = await transaction.run_statement(_SELECT_OPENING_END, thread_key)
    params = {**thread_key, "position": positions[-1][0] if len(positions) == OPENING_LENGTH else MAX_INT64}
    children, parent_id = defaultdict(list), ROOT_ID
    for row_id, version, role in await transaction.run_statement(_SELECT_FIRST_ROWS, params):
        children[parent_id].append((row_id, version, role))
        parent_id = row_id
    for row in await read_branch_rows(transaction, thread_key) if header.branched else ():
        children[row.parent_id].append((row.id, row.version, row.role))

    versions, pending = set(), [(ROOT_ID, 0)]
    while pending:
        parent_id, depth = pending.pop()
        for row_id, version, role in children.pop(parent_id, ()) if depth < OPENING_LENGTH else ():
            is_leading_system = not depth and role == "system"
            if not is_leading_system:
                versions.add(version)
            pending.append((row_id, depth + (not is_leading_system)))
    if header.rewritten or header.erased:
        rows = await transaction.run_statement(_SELECT_FORMER_VERSIONS, params)
        versions.update(version for (version,) in rows)
    return [build_opening_key(thread_key, version, is_only=len(versions) == 1) for version in versions]
