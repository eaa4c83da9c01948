"""Find and delete the rows of a message in one thread: active, inactive, superseded and draft."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import Select, Table, delete, false, literal_column, null, select, union_all

from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import ROOT_ID, branches, drafts, messages, superseded
from threadstore.formats.fingerprints import compute_fingerprint
from threadstore.messages.deduplication import Tombstone
from threadstore.messages.serialization import Json
from threadstore.storage.attachments import fetch_with_media
from threadstore.storage.destroyed_ids import record_destroyed_ids
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.ordinals import delete_nodes
from threadstore.storage.tree import detach_message

_TABLES = (messages, branches, superseded, drafts)


class Copy(NamedTuple):
    """One row of a message."""

    state: Literal["active", "inactive", "superseded", "draft"]
    version: str
    """Empty in the history of a pruned message."""
    created_at: int
    position: int | None
    """The ordinal of an inactive row. A draft has no position or revision."""
    revision: int | None
    is_explicit: bool
    """True for an inactive row, unless only `save` displaced it."""
    body: str


def _build_copies_query(table: Table, state: str, position: Any, revision: Any, explicit: Any) -> Any:
    return select(
        literal_column(f"'{state}'"),
        table.c.version,
        table.c.created_at,
        position,
        revision,
        explicit,
        table.c.body,
    ).where(match_thread(table), table.c.id == bind_parameter("id"))


def _build_duplicates_query(table: Table) -> Select[Any]:
    return select(table.c.id).where(match_thread(table), InList(table.c.version, bind_parameter("versions")))


_SELECT_COPIES = union_all(
    _build_copies_query(messages, "active", messages.c.position, messages.c.revision, false()),
    _build_copies_query(branches, "inactive", branches.c.ordinal, branches.c.revision, branches.c.explicit),
    _build_copies_query(superseded, "superseded", superseded.c.position, superseded.c.revision, false()),
    _build_copies_query(drafts, "draft", null(), null(), false()),
)
_SELECT_ACTIVE_DUPLICATES = _build_duplicates_query(messages)
_SELECT_OTHER_DUPLICATES = union_all(_build_duplicates_query(branches), _build_duplicates_query(superseded))
_SELECT_CHILD = (
    select(branches.c.id)
    .where(match_thread(branches), branches.c.parent_id == bind_parameter("id"))
    .limit(literal_column("1"))
)
_DELETE_VERSIONS = [
    delete(table).where(
        match_thread(table),
        table.c.id == bind_parameter("id"),
        InList(table.c.version, bind_parameter("versions")),
    )
    for table in _TABLES
]


class Removal(NamedTuple):
    """The rows of one id that an erase deletes."""

    id: str
    copies: list[Copy]
    is_duplicate: bool = False
    """True if the id was not named, and only has the erased content. Its tombstones match by id only."""
    is_partial: bool = False
    """True if the id keeps versions with other content."""

    @property
    def versions(self) -> list[str]:
        return sorted({copy.version for copy in self.copies})

    @property
    def contents(self) -> dict[str, Json]:
        """The data of each version, except those that are corrupt or pruned."""
        decoded = ((copy.version, decode_or_none(copy.body)) for copy in self.copies)
        return {version: data for version, data in decoded if isinstance(data, dict)}


async def read_copies(transaction: Transaction, thread_key: ThreadKey, message_id: str) -> list[Copy]:
    rows = await fetch_with_media(transaction, _SELECT_COPIES, {**thread_key, "id": message_id}, -1)
    return list(map(Copy._make, rows))


def is_displaced(copies: Sequence[Copy]) -> bool:
    """Return True if a message is in neither the transcript nor an explicit branch."""
    return not any(copy.state == "active" or copy.is_explicit for copy in copies)


async def find_active_duplicates(
    transaction: Transaction, thread_key: ThreadKey, versions: Collection[str]
) -> list[str]:
    """Return the ids of the transcript's messages that have one of `versions`."""
    params = {**thread_key, "versions": sorted(versions)}
    return sorted(id for (id,) in await transaction.run_statement(_SELECT_ACTIVE_DUPLICATES, params))


async def find_displaced_duplicates(
    transaction: Transaction, thread_key: ThreadKey, removals: Sequence[Removal]
) -> list[Removal]:
    """Return the rows of other, displaced messages that have the content of `removals`.

    A message that a client sent again under a new id has left such rows under its earlier id.
    """
    versions = {version for removal in removals for version in removal.versions if version}
    rows = await transaction.run_statement(
        _SELECT_OTHER_DUPLICATES, {**thread_key, "versions": sorted(versions)}
    )
    duplicates = []
    for duplicate_id in sorted({id for (id,) in rows} - {removal.id for removal in removals}):
        copies = await read_copies(transaction, thread_key, duplicate_id)
        if is_displaced(copies):
            equal_copies = [copy for copy in copies if copy.version in versions]
            is_partial = len(equal_copies) < len(copies)
            duplicates.append(Removal(duplicate_id, equal_copies, is_duplicate=True, is_partial=is_partial))
    return duplicates


async def delete_copies(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, removal: Removal
) -> list[Tombstone]:
    """Delete the rows of `removal`, and return their tombstones. The caller writes `header`."""
    parent_id, follows = None, "-"
    is_inactive = any(copy.state == "inactive" for copy in removal.copies)
    # Finding a removed message's parent reads the history, and only a hidden branch can be below a duplicate.
    may_have_children = header.branched and not removal.is_partial
    if (
        is_inactive
        or not removal.is_duplicate
        or (
            may_have_children
            and await transaction.run_statement(_SELECT_CHILD, {**thread_key, "id": removal.id})
        )
    ):
        parent_id = await detach_message(transaction, thread_key, removal.id)
    elif not removal.is_partial:
        await delete_nodes(transaction, thread_key, [removal.id])
    for statement in _DELETE_VERSIONS:
        await transaction.run_statement(
            statement, {**thread_key, "id": removal.id, "versions": removal.versions}
        )
    if removal.is_partial:
        await record_destroyed_ids(transaction, thread_key, [removal.id])
        return []
    if not removal.is_duplicate:
        follows = await _read_latest_version(transaction, thread_key, parent_id or ROOT_ID)
    placed_copies = [
        (copy.state != "superseded", copy.revision, copy.position)
        for copy in removal.copies
        if copy.position is not None
    ]
    *_, position = max(placed_copies, default=(header.last_position,))
    revision = 0 if removal.is_duplicate else header.revision
    fingerprints = {version: compute_fingerprint(data) for version, data in removal.contents.items()}
    return [
        Tombstone(removal.id, version, position, revision, follows, parent_id, fingerprints.get(version))
        for version in removal.versions
    ]


async def _read_latest_version(transaction: Transaction, thread_key: ThreadKey, message_id: str) -> str:
    """Return the latest version of an active, inactive or removed message, or "" if there is none."""
    copies = [copy for copy in await read_copies(transaction, thread_key, message_id) if copy.revision]
    return max(copies, key=lambda copy: copy.revision or 0).version if copies else ""
