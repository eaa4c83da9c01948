"""Tombstones: the ids and content hashes of erased messages, which stop a client from storing them again."""

from collections.abc import Callable, Sequence

from sqlalchemy import literal_column, select, update

from threadstore.concurrency import run_in_thread_if
from threadstore.database.protocol import Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import metadata, superseded, threads, tombstones
from threadstore.errors import Conflict
from threadstore.formats.fingerprints import compute_fingerprint
from threadstore.formats.registry import analyze_message
from threadstore.messages.deduplication import Tombstone, TombstoneIndex, find_erased_in_batch
from threadstore.messages.models import ValidatedMessage, is_large_batch
from threadstore.messages.serialization import compute_version, decode_json, encode_json
from threadstore.namespaces import REPLY_FINGERPRINTS
from threadstore.storage.destroyed_ids import filter_destroyed_ids
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.pagination import read_range
from threadstore.storage.paths import locate_message
from threadstore.validation import MAX_INT64

_SELECT_TOMBSTONES = select(*(tombstones.c[name] for name in Tombstone._fields)).where(
    match_thread(tombstones)
)
_UPDATE_LOCATION = (
    update(tombstones)
    .where(match_thread(tombstones), tombstones.c.id == bind_parameter("id"))
    .values({name: bind_parameter(name) for name in ("parent_id", "position")})
)
_SELECT_REPLY_FINGERPRINTS = select(metadata.c.key, metadata.c.value).where(
    match_thread(metadata),
    metadata.c.namespace == REPLY_FINGERPRINTS,
    InList(metadata.c.value, bind_parameter("ids")),
)
_SELECT_REMOVED_VERSIONS = select(superseded.c.version).where(
    match_thread(superseded), superseded.c.cause == literal_column("'deleted'")
)
_SELECT_FORK_PARENT = select(threads.c.forked_from).where(match_thread(threads))


async def read_tombstones(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader
) -> list[Tombstone]:
    if not header.erased:
        return []
    return list(map(Tombstone._make, await transaction.run_statement(_SELECT_TOMBSTONES, thread_key)))


async def insert_tombstones(
    transaction: Transaction, thread_key: ThreadKey, erased_at: int, new_tombstones: Sequence[Tombstone]
) -> None:
    owner, thread_id = thread_key["owner"], thread_key["thread_id"]
    rows = [
        (owner, thread_id, message_id, version, position, revision, erased_at, *other_values)
        for message_id, version, position, revision, *other_values in new_tombstones
    ]
    await transaction.insert(tombstones, rows)


async def read_tombstones_for_batch(
    transaction: Transaction, thread_key: ThreadKey, header: ThreadHeader, batch: Sequence[ValidatedMessage]
) -> list[Tombstone]:
    """Return the tombstones to match `batch` against, with the fingerprints of 0.1.0's chat endpoint.

    A fork inherited its tombstones, but those fingerprints stayed in the thread that stored the reply.
    """
    thread_tombstones = await read_tombstones(transaction, thread_key, header)
    incomplete = {tombstone.id: tombstone for tombstone in thread_tombstones if tombstone.fingerprint is None}
    params = {**thread_key, "ids": [encode_json(message_id) for message_id in incomplete]}
    visited_ids = set()
    while incomplete and params["thread_id"] not in visited_ids:
        visited_ids.add(params["thread_id"])
        for key, encoded_id in await transaction.run_statement(_SELECT_REPLY_FINGERPRINTS, params):
            fingerprint, _, _ = key.partition(".")
            thread_tombstones.append(incomplete[decode_json(encoded_id)]._replace(fingerprint=fingerprint))
        for (parent_id,) in await transaction.run_statement(_SELECT_FORK_PARENT, params):
            params["thread_id"] = parent_id or params["thread_id"]
    return thread_tombstones + await _find_destroyed_copies(transaction, thread_key, thread_tombstones, batch)


async def _find_destroyed_copies(
    transaction: Transaction,
    thread_key: ThreadKey,
    thread_tombstones: Sequence[Tombstone],
    batch: Sequence[ValidatedMessage],
) -> list[Tombstone]:
    """Return a tombstone for each message of `batch` that has erased content and a destroyed id."""
    by_version = {tombstone.version: tombstone for tombstone in thread_tombstones if tombstone.revision}
    copies = {
        message.id: by_version[message.version]._replace(id=message.id, revision=0)
        for message in (batch if by_version else ())
        if message.id and message.version in by_version
    }
    for tombstone in thread_tombstones:
        copies.pop(tombstone.id, None)
    destroyed_ids = await filter_destroyed_ids(transaction, thread_key, copies) if copies else []
    # An equal message that is in the tree was not erased.
    return [
        copies[message_id]
        for message_id in destroyed_ids
        if (stored := await locate_message(transaction, thread_key, message_id)) is None
        or stored.version != copies[message_id].version
    ]


async def read_removed_versions(
    transaction: Transaction,
    thread_key: ThreadKey,
    thread_tombstones: Sequence[Tombstone],
    batch: Sequence[ValidatedMessage],
) -> set[str]:
    """Return the versions of the thread's removed messages, if `batch` has the version of a tombstone."""
    erased_versions = {tombstone.version for tombstone in thread_tombstones}
    if not erased_versions or erased_versions.isdisjoint(message.version for message in batch):
        return set()
    return {version for (version,) in await transaction.run_statement(_SELECT_REMOVED_VERSIONS, thread_key)}


def find_langchain_fingerprints(
    thread_tombstones: Sequence[Tombstone], batch: Sequence[ValidatedMessage]
) -> list[Tombstone]:
    """Return a copy, with a fingerprint, of each tombstone of 0.1.0 that a LangChain message of `batch` has.

    The version of a LangChain message covers the id inside it, which a client's copy has lost.
    """
    incomplete = [tombstone for tombstone in thread_tombstones if tombstone.fingerprint is None]
    completed = []
    for message in batch if incomplete else ():
        data = message.snapshot
        if analyze_message(data).format.name != "langchain":
            continue
        for tombstone in incomplete:
            original = data | {"data": data["data"] | {"id": tombstone.id}}
            if compute_version(original, "The message") == tombstone.version:
                completed.append(tombstone._replace(fingerprint=compute_fingerprint(data)))
    return completed


async def move_tombstones(
    transaction: Transaction, thread_key: ThreadKey, message_id: str, parent_id: str, position: int
) -> None:
    """Set the location of every tombstone of one erased message."""
    params = {**thread_key, "id": message_id, "parent_id": parent_id, "position": position}
    await transaction.run_statement(_UPDATE_LOCATION, params)


async def find_erased_in_new_messages(
    transaction: Transaction,
    thread_key: ThreadKey,
    batch: Sequence[ValidatedMessage],
    tombstone_index: TombstoneIndex,
    stored_ids: set[str],
) -> dict[int, str]:
    """Map the index of each re-sent erased message among the new messages `batch` to its erased id."""
    first_rows = await read_range(transaction, thread_key, -MAX_INT64, MAX_INT64, 1, forward=True)
    first_version = first_rows[0].version if first_rows else None
    return await run_in_thread_if(
        is_large_batch(batch), find_erased_in_batch, batch, tombstone_index, stored_ids, first_version
    )


async def find_erased_in_append(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    batch: Sequence[ValidatedMessage],
    stored_ids: set[str],
) -> dict[int, str]:
    """Map the index of each re-sent erased message in `batch` to its erased id.

    Raises:
        Conflict: A message has an erased id, and content that the erased message never had.
    """
    thread_tombstones = await read_tombstones_for_batch(transaction, thread_key, header, batch)
    tombstone_index = TombstoneIndex(thread_tombstones, batch, build_fingerprint_getter(batch))
    erased_ids = await find_erased_in_new_messages(
        transaction, thread_key, batch, tombstone_index, stored_ids
    )
    erased_versions = {(tombstone.id, tombstone.version) for tombstone in thread_tombstones}
    for index, message_id in erased_ids.items():
        if batch[index].id == message_id and (message_id, batch[index].version) not in erased_versions:
            raise build_erased_id_error(thread_key, message_id)
    return erased_ids


def build_fingerprint_getter(batch: Sequence[ValidatedMessage]) -> Callable[[int], str]:
    """Return a function from an index of `batch` to the fingerprint of that message."""
    return lambda index: compute_fingerprint(batch[index].snapshot)


def build_erased_id_error(thread_key: ThreadKey, message_id: str | None) -> Conflict:
    return Conflict(
        f"Message {message_id!r} of thread {thread_key['thread_id']!r} was erased. "
        "Give the new message its own id."
    )
