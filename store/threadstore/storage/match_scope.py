"""Find the inactive messages that a history can match, so that the matcher reads no other branch."""

from collections.abc import Sequence

from sqlalchemy import literal_column, select, union_all

from threadstore.database.protocol import Reader
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, branches
from threadstore.storage.headers import ThreadKey

_select_ids = select(branches.c.id).where(match_thread(branches))
_first_rows = union_all(
    _select_ids.where(InList(branches.c.parent_id, bind_parameter("ids"))),
    _select_ids.where(
        InList(branches.c.parent_id, bind_parameter("prefix_ids")),
        InList(branches.c.version, bind_parameter("versions"))
        | (branches.c.role == literal_column("'system'")),
    ),
).subquery()
_walk = select(_first_rows.c.id).cte("walk", recursive=True)
# UNION ends the walk at a corrupt cycle.
_walk = _walk.union(_select_ids.where(branches.c.parent_id == _walk.c.id))
_SELECT_REACHABLE_IDS = select(_walk.c.id)


async def read_reachable_ids(
    reader: Reader,
    thread_key: ThreadKey,
    active_ids: Sequence[str],
    system_count: int,
    common_count: int,
    versions: Sequence[str],
) -> list[str]:
    """Return the ids on the branches that a history can follow.

    Args:
        reader: The transaction of the match.
        thread_key: The thread.
        active_ids: The ids of the transcript.
        system_count: The number of the transcript's leading system messages.
        common_count: The number of leading transcript messages that the history repeats or replaces.
        versions: The versions of those messages. Among them, a history can only leave the transcript
            for a sibling with equal content, or for a system message.
    """
    parent_ids = [ROOT_ID, *active_ids]
    params = {
        **thread_key,
        "ids": [*parent_ids[:system_count], *parent_ids[common_count:]],
        "prefix_ids": parent_ids[system_count:common_count],
        "versions": list(versions),
    }
    return [row_id for (row_id,) in await reader.run_statement(_SELECT_REACHABLE_IDS, params)]
