"""The hashed ids of messages that lost content without a tombstone: to a prune, or to another id's erase.

They distinguish a stale client's copy of erased content from a message with a new id.
"""

from collections.abc import Iterable

from xxhash import xxh3_64_hexdigest

from threadstore.database.protocol import Transaction
from threadstore.namespaces import DESTROYED_IDS
from threadstore.storage.headers import ThreadKey
from threadstore.storage.metadata import read_namespaces, write_entry


def _hash_id(message_id: str) -> str:
    return xxh3_64_hexdigest(message_id.encode())


async def record_destroyed_ids(transaction: Transaction, thread_key: ThreadKey, ids: Iterable[str]) -> None:
    if hashes := " ".join(sorted(map(_hash_id, set(ids)))):
        await write_entry(transaction, thread_key, DESTROYED_IDS, _hash_id(hashes), hashes)


async def filter_destroyed_ids(
    transaction: Transaction, thread_key: ThreadKey, ids: Iterable[str]
) -> list[str]:
    """Return those of `ids` that were recorded. The thread may also have a message with such an id."""
    entries = await read_namespaces(transaction, thread_key, [DESTROYED_IDS])
    hashes = {id_hash for _, _, value in entries if isinstance(value, str) for id_hash in value.split()}
    return [message_id for message_id in ids if _hash_id(message_id) in hashes]
