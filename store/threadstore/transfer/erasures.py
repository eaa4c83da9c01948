"""Apply the erases that a restored fork missed, because it was not in the store when they ran."""

from typing import NamedTuple

from sqlalchemy import select

from threadstore.database.protocol import Transaction
from threadstore.database.statements import match_thread
from threadstore.database.tables import deleted_ancestors, threads
from threadstore.storage.erasure.copies import find_active_duplicates, read_copies
from threadstore.storage.erasure.erase import erase_message
from threadstore.storage.headers import ThreadKey, lock_header, read_header
from threadstore.storage.tombstones import read_tombstones
from threadstore.transfer.archive import MESSAGE_TABLES, ArchivedThread

_SELECT_PARENT_ID = select(threads.c.forked_from).where(match_thread(threads))


class _Ancestor(NamedTuple):
    parent_id: str | None
    erased_versions: set[tuple[str, str]]
    """The ids and versions of its erased messages."""


class MissedErasures:
    """Compares the forks that one import creates with the tombstones of their stored ancestors."""

    def __init__(self) -> None:
        self._restored_keys: set[tuple[str, str]] = set()
        """The imported threads that have tombstones. The export already reflects those erases."""

    async def apply(
        self, transaction: Transaction, database_kind: str, created_threads: list[ArchivedThread]
    ) -> list[int]:
        """Erase what the ancestors of `created_threads` have erased. Return each thread's number of ids."""
        self._restored_keys.update(
            (thread.key["owner"], thread.key["thread_id"])
            for thread in created_threads
            if thread.header.erased
        )
        ancestors: dict[tuple[str, str], _Ancestor] = {}
        erased_ids = [
            await self._find_erased_ids(transaction, thread, ancestors) for thread in created_threads
        ]
        for thread, message_ids in zip(created_threads, erased_ids, strict=True):
            for message_id in message_ids:
                # An earlier erase may have taken this id too, as a displaced copy of the same content.
                if await read_copies(transaction, thread.key, message_id):
                    header = await lock_header(transaction, thread.key)
                    await erase_message(transaction, thread.key, header, message_id, database_kind)
        return list(map(len, erased_ids))

    async def _find_erased_ids(
        self, transaction: Transaction, thread: ArchivedThread, ancestors: dict[tuple[str, str], _Ancestor]
    ) -> list[str]:
        """Return the ids that `thread` shares with an ancestor's tombstones. `ancestors` is a cache."""
        owner = thread.key["owner"]
        pending_ids = [
            thread.parent_id,
            *(row["ancestor_id"] for row in thread.iterate_rows(deleted_ancestors)),
        ]
        visited_ids = {thread.key["thread_id"]}
        erased_versions: set[tuple[str, str]] = set()
        while pending_ids:
            if (ancestor_id := pending_ids.pop()) is None or ancestor_id in visited_ids:
                continue
            visited_ids.add(ancestor_id)
            if (owner, ancestor_id) not in ancestors:
                ancestors[owner, ancestor_id] = await self._read_ancestor(transaction, owner, ancestor_id)
            erased_versions |= ancestors[owner, ancestor_id].erased_versions
            pending_ids.append(ancestors[owner, ancestor_id].parent_id)
        if not erased_versions:
            return []
        rows = (row for table in MESSAGE_TABLES for row in thread.iterate_rows(table))
        return sorted({row["id"] for row in rows if (row["id"], row["version"]) in erased_versions})

    async def _read_ancestor(self, transaction: Transaction, owner: str, thread_id: str) -> _Ancestor:
        key = ThreadKey(owner=owner, thread_id=thread_id)
        erased_versions = set()
        if (owner, thread_id) not in self._restored_keys:
            for tombstone in await read_tombstones(transaction, key, await read_header(transaction, key)):
                # An id that only had the erased content identifies nothing if the transcript repeats it.
                is_named = tombstone.revision > 0
                if is_named or not await find_active_duplicates(transaction, key, [tombstone.version]):
                    erased_versions.add((tombstone.id, tombstone.version))
        rows = await transaction.run_statement(_SELECT_PARENT_ID, key)
        return _Ancestor(rows[0][0] if rows else None, erased_versions)
