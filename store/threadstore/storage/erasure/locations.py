"""Find every location that a message has had, so that its tombstone matches each history that contained it.

A parent id is not enough: edits, removals and restores change the path to a message, and a prune or a fork
then drops the history that shows the earlier paths.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from sqlalchemy import literal_column, null, select, union_all

from threadstore.concurrency import BATCH_SIZE, run_in_thread_if
from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, branches, messages, superseded
from threadstore.formats.fingerprints import compute_fingerprint
from threadstore.messages.deduplication import Location
from threadstore.storage.attachments import fetch_with_media
from threadstore.storage.former_parents import decode_former_parents
from threadstore.storage.headers import ThreadKey
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.reads import WAS_IN_TRANSCRIPT

_FIRST_LOCATION = Location(0, "", "")


class _TranscriptRow(NamedTuple):
    """A row that was in the transcript from `revision` until `superseded_by`."""

    position: int
    id: str
    version: str
    role: str
    revision: int
    superseded_by: int | None


class _InactiveRow(NamedTuple):
    id: str
    version: str
    role: str
    parent_id: str
    former_parents: str | None


_SELECT_TRANSCRIPT_ROWS = union_all(
    select(*(messages.c[name] for name in _TranscriptRow._fields[:-1]), null()).where(match_thread(messages)),
    select(*(superseded.c[name] for name in _TranscriptRow._fields)).where(
        match_thread(superseded), WAS_IN_TRANSCRIPT
    ),
)
_SELECT_INACTIVE_ROWS = select(*(branches.c[name] for name in _InactiveRow._fields)).where(
    match_thread(branches)
)
_SELECT_BODIES = union_all(
    *(
        select(table.c.version, table.c.body).where(
            match_thread(table),
            InList(table.c.version, bind_parameter("versions")),
            table.c.body != literal_column("''"),
        )
        for table in (messages, branches, superseded)
    )
)


async def read_locations(
    transaction: Transaction, thread_key: ThreadKey, ids: Collection[str]
) -> set[Location]:
    """Return the locations of the messages `ids`, in every stored revision and on their branches."""
    rows = list(starmap(_TranscriptRow, await transaction.fetch_rows(_SELECT_TRANSCRIPT_ROWS, thread_key)))
    inactive_rows = {
        row.id: row
        for row in starmap(_InactiveRow, await transaction.fetch_rows(_SELECT_INACTIVE_ROWS, thread_key))
    }
    locations = await run_in_thread_if(
        len(rows) + len(inactive_rows) > BATCH_SIZE, _find_locations, thread_key, rows, inactive_rows, ids
    )
    versions = sorted({version for _, *location_versions in locations for version in location_versions})
    bodies = await fetch_with_media(transaction, _SELECT_BODIES, {**thread_key, "versions": versions}, -1)

    def compute_fingerprints() -> dict[str, str]:
        decoded = ((version, decode_or_none(body)) for version, body in bodies)
        return {version: compute_fingerprint(data) for version, data in decoded if isinstance(data, dict)}

    fingerprints = await run_in_thread_if(len(bodies) > BATCH_SIZE, compute_fingerprints)
    return {
        Location(depth, fingerprints.get(first, ""), fingerprints.get(previous, ""))
        for depth, first, previous in locations
    }


def _find_locations(
    thread_key: ThreadKey,
    rows: Sequence[_TranscriptRow],
    inactive_rows: Mapping[str, _InactiveRow],
    ids: Collection[str],
) -> set[Location]:
    """Return the locations of the messages `ids`, with versions in place of fingerprints."""

    def list_parent_ids(row: _InactiveRow) -> list[str]:
        former_parents = decode_former_parents(thread_key, row.id, row.former_parents or "")
        return [row.parent_id, *(parent_id for _, parent_id in former_parents)]

    # The inactive messages from `ids` up to the transcript, by the id of each current or former parent.
    children: dict[str, list[_InactiveRow]] = defaultdict(list)
    pending_ids, visited_ids = list(ids), set(ids)
    while pending_ids:
        if row := inactive_rows.get(pending_ids.pop()):
            for parent_id in list_parent_ids(row):
                children[parent_id].append(row)
                if parent_id not in visited_ids:
                    visited_ids.add(parent_id)
                    pending_ids.append(parent_id)

    locations = set()
    pending = [(child, _FIRST_LOCATION) for child in children[ROOT_ID]]
    branch_point_ids = {row_id for row_id in visited_ids if row_id not in inactive_rows}
    for transcript_row, location in _replay_revisions(rows, {*ids, *branch_point_ids}):
        if transcript_row.id in ids:
            locations.add(location)
        next_location = _get_next_location(location, transcript_row)
        pending += [(child, next_location) for child in children[transcript_row.id]]
    visited = set()
    while pending:
        row, location = pending.pop()
        if (row.id, location) not in visited:
            visited.add((row.id, location))
            if row.id in ids:
                locations.add(location)
            pending += [(child, _get_next_location(location, row)) for child in children[row.id]]
    if any(not location.depth for location in locations):
        successors = (row for row in inactive_rows.values() if any(id in ids for id in list_parent_ids(row)))
        locations.update(Location(0, row.version, "") for row in successors)
    return locations


def _get_next_location(location: Location, row: _TranscriptRow | _InactiveRow) -> Location:
    """Return the location of a child of `row`, which is at `location`."""
    if not location.depth and row.role == "system":
        return location
    return Location(location.depth + 1, location.first if location.depth else row.version, row.version)


def _replay_revisions(
    rows: Sequence[_TranscriptRow], ids: Collection[str]
) -> Iterator[tuple[_TranscriptRow, Location]]:
    """Yield a row of `ids` and its location for each revision that changed the rows up to its successor."""
    changes: dict[int, list[tuple[bool, _TranscriptRow]]] = defaultdict(list)
    for row in rows:
        if row.superseded_by is None or row.revision < row.superseded_by:
            changes[row.revision].append((True, row))
            if row.superseded_by is not None:
                changes[row.superseded_by].append((False, row))
    transcript: list[_TranscriptRow] = []
    selected_rows: list[_TranscriptRow] = []
    for revision in sorted(changes):
        for is_inserted, row in changes[revision]:
            for sorted_rows in (transcript, selected_rows) if row.id in ids else (transcript,):
                if is_inserted:
                    insort(sorted_rows, row, key=_get_sort_key)
                else:
                    del sorted_rows[bisect_left(sorted_rows, _get_sort_key(row), key=_get_sort_key)]
        min_position = min(row.position for _, row in changes[revision])
        # The row before the change has a new successor.
        changed_index = bisect_left(transcript, (min_position, 0), key=_get_sort_key)
        min_position = transcript[changed_index - 1].position if changed_index else min_position
        for row in selected_rows[bisect_left(selected_rows, (min_position, 0), key=_get_sort_key) :]:
            index = bisect_left(transcript, _get_sort_key(row), key=_get_sort_key)
            start = next((other for other in range(index) if transcript[other].role != "system"), index)
            if start == index:
                yield (
                    row,
                    Location(0, transcript[index + 1].version if index + 1 < len(transcript) else "", ""),
                )
            else:
                yield row, Location(index - start, transcript[start].version, transcript[index - 1].version)


def _get_sort_key(row: _TranscriptRow) -> tuple[int, int]:
    return row.position, row.revision
