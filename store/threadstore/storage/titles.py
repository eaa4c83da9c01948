"""Generated titles. Each records the messages that it was made from, so that an erase can clear it."""

from collections.abc import Container, Sequence

from xxhash import xxh3_64_hexdigest

from threadstore.database.protocol import Transaction
from threadstore.messages.models import Message
from threadstore.namespaces import GENERATED_TITLES
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.storage.listing import SELECT_TITLE_AND_FIELDS, update_info
from threadstore.storage.metadata import delete_entry, read_namespaces, write_entry
from threadstore.storage.paths import locate_message


def _hash_title(title: str) -> str:
    return xxh3_64_hexdigest(title.encode())


async def store_generated_title(
    transaction: Transaction, thread_key: ThreadKey, title: str, sources: Sequence[Message]
) -> bool:
    """Set the title, unless the thread has one or has lost one of `sources`. Return True if it was set."""
    header = await lock_header(transaction, thread_key)
    for source in sources:
        location = await locate_message(transaction, thread_key, str(source.id))
        is_same_thread = source.origin is not None and source.origin.incarnation == header.incarnation
        if not (is_same_thread and location and location.version == source.version):
            return False
    [(current_title, _)] = await transaction.run_statement(SELECT_TITLE_AND_FIELDS, thread_key)
    if current_title is not None:
        return False
    source_ids = [source.id for source in sources]
    await write_entry(transaction, thread_key, GENERATED_TITLES, _hash_title(title), source_ids)
    await update_info(transaction, thread_key, {"title": title})
    return True


async def release_title_sources(
    transaction: Transaction, thread_key: ThreadKey, title: object, erased_ids: Container[str]
) -> bool:
    """Delete the records that name an erased message. Return True if `title` was generated from one."""
    is_generated_from_erased = False
    for _, title_hash, source_ids in await read_namespaces(transaction, thread_key, [GENERATED_TITLES]):
        if not isinstance(source_ids, list) or any(str(source_id) in erased_ids for source_id in source_ids):
            await delete_entry(transaction, thread_key, GENERATED_TITLES, title_hash)
            is_generated_from_erased |= isinstance(title, str) and _hash_title(title) == title_hash
    return is_generated_from_erased
