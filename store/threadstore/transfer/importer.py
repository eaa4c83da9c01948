"""Import a source in batches. Small threads share a transaction, and no thread spans two transactions."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from threadstore.errors import InvalidMessage, Unavailable
from threadstore.invalidation import invalidate_content
from threadstore.storage.deletion import scrub_database
from threadstore.storage.headers import ThreadKey
from threadstore.storage.store import Store
from threadstore.transfer.archive import ArchivedMetadata, ArchivedThread, ArchivedUsage
from threadstore.transfer.erasures import MissedErasures
from threadstore.transfer.exporter import ProgressCallback
from threadstore.transfer.merging import KeyedItem, MergeResult, merge_batch
from threadstore.transfer.readers import ImportItem, ImportSource, read_source
from threadstore.transfer.staging import StagedConversation

_BATCH_BYTES = 4 * 2**20
_ITEM_OVERHEAD_BYTES = 2000
_PROGRESS_INTERVAL_MESSAGES = 1000
_MAX_CONFLICT_REASONS = 100
_MAX_SKIP_REASONS = 1000
_MAX_REASONS_IN_EXCEPTION = 10
_MAX_WRITE_ATTEMPTS = 5
_UNIQUE_VIOLATION_SQLSTATE = "23505"


@dataclass(slots=True)
class Imported:
    """The result of an import."""

    threads: int = 0
    """The number of threads created."""
    extended: int = 0
    """The number of threads that contained a part of their conversation, and had the rest added."""
    unchanged: int = 0
    """The number of threads that already contained their conversation."""
    messages: int = 0
    """The number of messages added."""
    conflicts: int = 0
    """The number of threads and metadata entries skipped, because different data is stored under their id."""
    reasons: list[str] = field(default_factory=list)
    """A description of each of the first 100 conflicts."""
    inactive_messages: int = 0
    """The number of messages added on inactive branches, which `messages` does not include."""
    erased: int = 0
    """The number of imported messages that were erased at once, because a stored ancestor has erased them."""
    skipped: int = 0
    """The number of conversations and files that were not imported, because they are malformed."""
    skip_reasons: list[str] = field(default_factory=list)
    """The location, error and name of each of the first 1,000 of them."""


async def import_threads(
    store: Store,
    source: ImportSource,
    *,
    thread: str | None = None,
    allow_unknown: bool = False,
    raise_on_skip: bool = True,
    progress: ProgressCallback | None = None,
) -> Imported:
    """Import threads from a file or a history database, without replacing any stored data.

    The type of source is detected from its content. Reading a file blocks the event loop.

    Args:
        store: The store to write to. A scoped store assigns every imported thread to its owner.
        source: The path of a file or directory, a PostgreSQL or SQLite URL, or `"-"` for standard input.
        thread: The thread id for a file of bare messages. The default is the file's name without its suffix.
        allow_unknown: Import messages that are in no known format, instead of skipping their conversations.
        raise_on_skip: If false, malformed conversations are only reported in `skipped` and `skip_reasons`.
        progress: Called with the numbers of threads and messages read so far.

    Returns:
        Counts by outcome. A conflict with stored data raises no exception, so check `conflicts`.

    Raises:
        InvalidMessage: The source is empty or malformed. Every readable conversation has been imported.
        InvalidArgument: The file cannot be opened or expands past the limit, the database has no supported
            table, `thread` is given for a source other than bare messages, or `store` is scoped and the
            export has several owners.
        Unavailable: The source database could not be read, or the store could not be written.
    """

    async def get_store() -> Store:
        return store

    result = await import_source(
        get_store, store.owner, source, thread_id=thread, allow_unknown=allow_unknown, progress=progress
    )
    if result.skipped and raise_on_skip:
        lines = result.skip_reasons[:_MAX_REASONS_IN_EXCEPTION]
        lines.append(f"Skipped: {result.skipped:,}. Imported: {result.threads + result.extended:,}.")
        raise InvalidMessage(" ".join(lines))
    return result


async def import_source(
    open_store: Callable[[], Awaitable[Store]],
    owner: str,
    source: ImportSource,
    *,
    thread_id: str | None = None,
    allow_unknown: bool = False,
    progress: ProgressCallback | None = None,
) -> Imported:
    """Import `source`, deferring `open_store` to the first write so that a wrong file creates no database."""
    result = Imported()
    store: Store | None = None
    erasures = MissedErasures()
    batch: dict[tuple[str, ...], KeyedItem] = {}
    batch_bytes = thread_count = message_count = 0

    def count_message() -> None:
        nonlocal message_count
        message_count += 1
        if progress is not None and message_count % _PROGRESS_INTERVAL_MESSAGES == 0:
            progress(thread_count, message_count)

    async def flush_batch() -> None:
        nonlocal batch_bytes, store
        keyed_items, batch_bytes = list(batch.values()), 0
        batch.clear()
        if keyed_items:
            store = store or await open_store()
            for merge_result in await _write_batch(store, keyed_items, erasures):
                _add_merge_result(result, merge_result)
        if progress is not None:
            progress(thread_count, message_count)

    try:
        async with aclosing(read_source(source, owner, thread_id, count_message)) as items:
            async for item in items:
                if isinstance(item, StagedConversation) and (
                    reason := _find_skip_reason(item, allow_unknown)
                ):
                    result.skipped += 1
                    if len(result.skip_reasons) < _MAX_SKIP_REASONS:
                        result.skip_reasons.append(reason)
                    continue
                key = _get_thread_key(item, owner)
                primary_key: tuple[str, ...] = (key["owner"], key["thread_id"])
                if isinstance(item, ArchivedMetadata):
                    primary_key += (item.namespace, item.entry_key)
                elif isinstance(item, ArchivedUsage):
                    primary_key += (item.record.id,)
                # A duplicate is merged with the stored first occurrence, so that must be written first.
                if primary_key in batch:
                    await flush_batch()
                batch[primary_key] = (key, item)
                thread_count += not isinstance(item, ArchivedMetadata | ArchivedUsage)
                batch_bytes += _ITEM_OVERHEAD_BYTES + _estimate_size_bytes(item)
                if batch_bytes > _BATCH_BYTES:
                    await flush_batch()
    except InvalidMessage as error:
        await flush_batch()
        written_count = result.threads + result.extended
        suffix = f" Earlier threads ({written_count:,}) were imported completely." if written_count else ""
        earlier_reasons = result.skip_reasons[:_MAX_REASONS_IN_EXCEPTION]
        raise InvalidMessage(" ".join([*earlier_reasons, f"{error}{suffix}"])) from None
    await flush_batch()
    if store is not None:
        await store.update_search_index(include_embeddings=False)
    elif not result.skipped:
        await open_store()
    return result


def _find_skip_reason(conversation: StagedConversation, allow_unknown: bool) -> str | None:
    """Return why `conversation` is not imported, with its name and location, or None if it is valid."""
    reason = conversation.error
    if reason is None and conversation.format_error and not allow_unknown:
        reason = (
            f"{conversation.format_error} To import it as it is, pass --allow-unknown (allow_unknown=True)."
        )
    if reason is None:
        return None
    name = f" {conversation.id!r:.100}" if conversation.id else ""
    has_location = not conversation.location or reason.startswith(f"{conversation.location}:")
    start = "" if has_location else f" that starts at {conversation.location}"
    return f"{reason} Skipped the conversation{name}{start}." if name or start else reason


def _get_thread_key(item: ImportItem, owner: str) -> ThreadKey:
    return ThreadKey(owner=owner, thread_id=item.id) if isinstance(item, StagedConversation) else item.key


def _estimate_size_bytes(item: ImportItem) -> int:
    if isinstance(item, ArchivedUsage):
        return 0
    if isinstance(item, ArchivedThread):
        return sum(rows.size_bytes for rows in item.child_rows.values())
    if isinstance(item, StagedConversation):
        return item.rows.size_bytes + item.inactive_rows.size_bytes + len(item.fields or "")
    return len(item.value)


async def _write_batch(
    store: Store, items: list[KeyedItem], erasures: MissedErasures, attempts_left: int = _MAX_WRITE_ATTEMPTS
) -> list[MergeResult]:
    """Merge `items` in one transaction, and retry in smaller batches if a concurrent writer interferes."""
    database = store._database
    try:
        results = await database.write(
            lambda transaction: merge_batch(transaction, database.kind, items, erasures)
        )
    except Unavailable as error:
        # On PostgreSQL, a unique violation means that a concurrent writer created one of these threads.
        if getattr(error.__cause__, "sqlstate", None) != _UNIQUE_VIOLATION_SQLSTATE or attempts_left == 1:
            raise
        if len(items) == 1:
            return await _write_batch(store, items, erasures, attempts_left - 1)
        # Against a live server, the full batch could lose the race on every attempt.
        middle = len(items) // 2
        first_results = await _write_batch(store, items[:middle], erasures)
        return first_results + await _write_batch(store, items[middle:], erasures)
    if erased_keys := [key for (key, _), result in zip(items, results, strict=True) if result.erased_count]:
        for owner in {key["owner"] for key in erased_keys}:
            invalidate_content(owner)
        await scrub_database(database)
    for index, result in enumerate(results):
        if result.status == "locked":
            [results[index]] = await _write_batch(store, [items[index]], erasures)
    return results


def _add_merge_result(totals: Imported, result: MergeResult) -> None:
    totals.messages += result.message_count
    totals.inactive_messages += result.inactive_count
    totals.erased += result.erased_count
    match result.status:
        case "created":
            totals.threads += 1
        case "extended":
            totals.extended += 1
        case "unchanged":
            totals.unchanged += 1
        case "conflict":
            totals.conflicts += 1
            if len(totals.reasons) < _MAX_CONFLICT_REASONS:
                totals.reasons.append(result.reason)
