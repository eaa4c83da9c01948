"""Erase a message from a thread and from the forks that inherited it, in one transaction."""

from collections import defaultdict
from dataclasses import dataclass, field

from sqlalchemy import null, select, update

from threadstore.database.protocol import Rows, Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import messages, threads
from threadstore.errors import NotFound
from threadstore.invalidation import invalidate_content
from threadstore.messages.deduplication import encode_locations
from threadstore.messages.serialization import Json, compute_prefix_hash
from threadstore.storage import search
from threadstore.storage.attachments import delete_unreferenced_attachments
from threadstore.storage.checkpoints import delete_summaries
from threadstore.storage.edits import build_rewritten_header
from threadstore.storage.erasure.copies import (
    Copy,
    Removal,
    delete_copies,
    find_active_duplicates,
    find_displaced_duplicates,
    is_displaced,
    read_copies,
)
from threadstore.storage.erasure.cross_thread import find_quoting_threads, mark_destroyed
from threadstore.storage.erasure.imported import delete_imported_summaries
from threadstore.storage.erasure.lineage import Descendant, lock_descendants
from threadstore.storage.erasure.locations import read_locations
from threadstore.storage.erasure.quotations import is_title_taken_from
from threadstore.storage.erasure.redaction import Redaction, apply_redactions, plan_redactions
from threadstore.storage.headers import MISSING_HEADER, ThreadHeader, ThreadKey, lock_header
from threadstore.storage.reads import build_missing_message_error
from threadstore.storage.runs.cleanup import erase_runs
from threadstore.storage.titles import release_title_sources
from threadstore.storage.tombstones import insert_tombstones, read_tombstones
from threadstore.storage.writes import WriteOutcome, WriteResult, commit_changes

_SELECT_SUFFIX = (
    select(messages.c.version, messages.c.tokens)
    .where(match_thread(messages), messages.c.position >= bind_parameter("position"))
    .order_by(messages.c.position)
)
_SELECT_TITLE = select(threads.c.title).where(match_thread(threads))
_CLEAR_TITLE = update(threads).where(match_thread(threads)).values(title=null())


async def erase_message(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, message_id: str, database_kind: str
) -> WriteOutcome:
    """Erase a message from a locked thread, and from every fork that inherited it.

    The thread may have lost the message to a prune, and `header` is `MISSING_HEADER` if it was deleted.
    """
    copies = await read_copies(transaction, thread_key, message_id)
    if not copies and any(
        tombstone.id == message_id for tombstone in await read_tombstones(transaction, thread_key, header)
    ):
        return WriteResult(header.revision, [message_id]), header
    erasure = _Erasure(transaction, database_kind, message_id, copies)
    new_header = await erasure.erase_in_origin(thread_key, header) if copies else header
    for fork in await lock_descendants(transaction, thread_key, include_former_forks=not copies):
        await erasure.erase_in_fork(fork)
    if not copies and header is not MISSING_HEADER:
        # After a prune, only the forks have the text that identifies a title or a quotation.
        new_header = await erasure.erase_in_origin(thread_key, header)
    await redact_other_threads(transaction, database_kind, thread_key["owner"], erasure.removals)
    if not erasure.has_changes:
        if header is MISSING_HEADER:
            raise NotFound(f"There is no thread {thread_key['thread_id']!r}.")
        raise build_missing_message_error(thread_key, message_id)
    deleted_count = header.message_count - new_header.message_count
    return WriteResult(new_header.revision, [message_id], deleted=deleted_count), new_header


@dataclass
class _Erasure:
    """One erase. What it learns about the message in each thread identifies it in that thread's forks."""

    transaction: Transaction
    database_kind: str
    message_id: str
    origin_copies: list[Copy]
    """The rows in the thread that was named."""
    has_changes: bool = False
    removals: list[Removal] = field(default_factory=list)
    """The rows that were deleted, in every thread."""
    _is_content_unique: bool = True
    """False if another active message has equal content, such as "yes", which then identifies nothing."""
    _versions_by_id: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The ids under which forks may have the message, and the versions that were erased under each."""
    _contents_by_id: dict[str, dict[str, Json]] = field(default_factory=lambda: defaultdict(dict))

    async def erase_in_origin(self, thread_key: ThreadKey, header: ThreadHeader) -> ThreadHeader:
        removal = Removal(self.message_id, self.origin_copies)
        active_ids = await find_active_duplicates(self.transaction, thread_key, removal.versions)
        self._is_content_unique = set(active_ids) <= {self.message_id}
        removals = [removal] if self.origin_copies else []
        return await self._erase_in_thread(thread_key, header, removals, {self.message_id})

    async def erase_in_fork(self, fork: Descendant) -> None:
        removals: dict[str, Removal] = {}
        absent_ids = set()
        for candidate_id in sorted({self.message_id, *self._versions_by_id}):
            copies = await read_copies(self.transaction, fork.key, candidate_id)
            if not copies:
                absent_ids.add(candidate_id)
            elif any(self._is_inherited(candidate_id, copy, fork) for copy in copies):
                removals[candidate_id] = Removal(candidate_id, copies)
        if self._is_content_unique and any(is_displaced(removal.copies) for removal in removals.values()):
            removals |= await self._find_resent_copies(fork, list(removals.values()))
        await self._erase_in_thread(fork.key, fork.header, list(removals.values()), absent_ids)

    async def _find_resent_copies(self, fork: Descendant, removals: list[Removal]) -> dict[str, Removal]:
        """Return the active messages under whose ids the fork's client has sent the message again."""
        known_copies = self.origin_copies or [copy for removal in removals for copy in removal.copies]
        resent = {}
        for new_id in await find_active_duplicates(
            self.transaction, fork.key, {copy.version for copy in known_copies}
        ):
            copies = await read_copies(self.transaction, fork.key, new_id)
            # Without the origin's rows, only its age shows that a duplicate was inherited as another message.
            if self.origin_copies or all(copy.created_at > fork.forked_at for copy in copies):
                resent[new_id] = Removal(new_id, copies)
        return resent

    def _is_inherited(self, candidate_id: str, copy: Copy, fork: Descendant) -> bool:
        """Return False if the fork has used `candidate_id` for an unrelated message, which must be kept."""
        if copy.version and copy.version in self._versions_by_id.get(candidate_id, ()):
            return True
        if candidate_id != self.message_id:
            return False
        if self.origin_copies:  # An edit keeps a message's creation time.
            return any(copy.created_at == original.created_at for original in self.origin_copies)
        return copy.created_at <= fork.forked_at

    async def _erase_in_thread(
        self, thread_key: ThreadKey, header: ThreadHeader, removals: list[Removal], absent_ids: set[str]
    ) -> ThreadHeader:
        """Apply `removals`, and clear what quotes them or `absent_ids`. Return the new header."""
        transaction = self.transaction
        if removals:
            removals = removals + await find_displaced_duplicates(transaction, thread_key, removals)
        for removal in removals:
            self._contents_by_id[removal.id] |= removal.contents
            if not removal.is_duplicate or (self._is_content_unique and not removal.is_partial):
                self._versions_by_id[removal.id].update(removal.versions)
        contents = {id: list(by_version.values()) for id, by_version in self._contents_by_id.items()}
        for (title,) in await transaction.fetch_rows(_SELECT_TITLE, thread_key):
            versions = (data for id_contents in contents.values() for data in id_contents)
            source_ids = absent_ids | {removal.id for removal in removals}
            is_generated = await release_title_sources(transaction, thread_key, title, source_ids)
            if is_generated or (isinstance(title, str) and is_title_taken_from(title, versions)):
                await transaction.run_statement(_CLEAR_TITLE, thread_key)
                await search.delete_stale_segments(transaction, self.database_kind, thread_key)
        erased_ids = absent_ids | {removal.id for removal in removals if not removal.is_partial}
        redactions = await plan_redactions(transaction, thread_key, erased_ids, contents)
        if not removals and not redactions:
            return header
        self.has_changes = True
        self.removals += removals
        if removals:
            await delete_imported_summaries(transaction, thread_key)
        return await _apply_changes(transaction, self.database_kind, thread_key, header, removals, redactions)


async def redact_other_threads(
    transaction: Transaction, database_kind: str, owner: str, removals: list[Removal]
) -> None:
    """Redact what `RecallTool(store)` has quoted from `removals`, whose rows must have been deleted."""
    if not await mark_destroyed(transaction, owner, removals):
        return
    contents: dict[str, list[Json]] = defaultdict(list)
    for removal in removals:
        contents[removal.id] += removal.contents.values()
    for thread_key in await find_quoting_threads(transaction, owner):
        # Only a thread that has such a result is locked, and it is then read again.
        if await plan_redactions(transaction, thread_key, (), contents):
            header = await lock_header(transaction, thread_key)
            if redactions := await plan_redactions(transaction, thread_key, (), contents):
                # The thread stays idle, so it keeps its order in lists, and a prune still deletes it.
                await _apply_changes(
                    transaction, database_kind, thread_key, header, [], redactions, header.updated_at
                )
                invalidate_content(owner, thread_key["thread_id"])


async def _apply_changes(
    transaction: Transaction,
    database_kind: str,
    thread_key: ThreadKey,
    header: ThreadHeader,
    removals: list[Removal],
    redactions: list[Redaction],
    updated_at: int | None = None,
) -> ThreadHeader:
    """Write the revision, and delete the data that was derived from what it destroys."""
    header = await _write_revision(transaction, thread_key, header, removals, redactions, updated_at)
    await search.delete_stale_segments(transaction, database_kind, thread_key)
    await delete_summaries(transaction, thread_key)
    await delete_unreferenced_attachments(transaction, thread_key)
    await erase_runs(transaction, thread_key)
    return header


async def _write_revision(
    transaction: Transaction,
    thread_key: ThreadKey,
    old_header: ThreadHeader,
    removals: list[Removal],
    redactions: list[Redaction],
    updated_at: int | None,
) -> ThreadHeader:
    """Delete and redact the rows as one revision, and return its header."""
    positions = [redaction.position for redaction in redactions]
    positions += [
        copy.position or 0 for removal in removals for copy in removal.copies if copy.state == "active"
    ]
    min_position = min([old_header.last_position + 1, *positions])
    params = {**thread_key, "position": min_position}
    old_suffix = await transaction.run_statement(_SELECT_SUFFIX, params)

    header = build_rewritten_header(old_header)
    await apply_redactions(transaction, thread_key, redactions)
    erased_ids = {removal.id for removal in removals if not removal.is_partial}
    locations = await read_locations(transaction, thread_key, erased_ids) if erased_ids else set()
    encoded_locations = encode_locations(locations)
    # Each removal scans the thread's tombstones. Those of duplicates match by id only, so they can wait.
    duplicate_tombstones = []
    for removal in removals:
        new_tombstones = await delete_copies(transaction, thread_key, header, removal)
        if removal.is_duplicate:
            duplicate_tombstones += [tombstone._replace(parent_id=None) for tombstone in new_tombstones]
        elif new_tombstones:
            new_tombstones = [tombstone._replace(locations=encoded_locations) for tombstone in new_tombstones]
            await insert_tombstones(transaction, thread_key, header.updated_at, new_tombstones)
    if duplicate_tombstones:
        await insert_tombstones(transaction, thread_key, header.updated_at, duplicate_tombstones)

    new_suffix = await transaction.run_statement(_SELECT_SUFFIX, params)
    start_index = old_header.message_count - len(old_suffix)

    def hash_suffix(rows: Rows) -> int:
        return compute_prefix_hash([version for version, _ in rows], start_index)

    header = build_rewritten_header(
        old_header,
        message_delta=len(new_suffix) - len(old_suffix),
        token_delta=sum(tokens for _, tokens in new_suffix) - sum(tokens for _, tokens in old_suffix),
        prefix_delta=hash_suffix(new_suffix) - hash_suffix(old_suffix),
    )
    header = header._replace(erased=header.revision, branched=header.revision if header.branched else 0)
    header = header._replace(updated_at=updated_at or header.updated_at)
    await commit_changes(transaction, thread_key, header, [], None, min_position)
    return header
