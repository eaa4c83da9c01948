"""Track the messages that `RecallTool(store)` has quoted, because any thread may store such a result.

The owner's metadata has an entry for each quoted label, whose value is True once the message is destroyed.
The message's thread has an entry with its id, which a delete reads. Destroying any other message reads no
unrelated thread.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from sqlalchemy import Text, cast, func, select, union, union_all
from xxhash import xxh3_128_hexdigest

from threadstore.database.protocol import Database, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, drafts, messages, metadata, superseded
from threadstore.messages.models import Message
from threadstore.messages.serialization import Json
from threadstore.namespaces import QUOTED_IDS
from threadstore.storage.erasure.copies import Removal, read_copies
from threadstore.storage.erasure.quotations import LABEL_SUFFIX, Excerpt, format_label, is_excerpt_of
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.storage.metadata import read_namespaces, write_entry
from threadstore.storage.paths import locate_message

_TABLES = (messages, branches, superseded, drafts)
_SELECT_THREADS_WITH_TEXT = union(
    *(
        select(table.c.thread_id).where(
            table.c.owner == bind_parameter("owner"),
            func.replace(cast(table.c.body, Text), bind_parameter("text", Text), "")
            != cast(table.c.body, Text),
        )
        for table in _TABLES
    )
)
_SELECT_THREADS_WITH_ID = union_all(
    *(
        select(table.c.thread_id).where(
            table.c.owner == bind_parameter("owner"), table.c.id == bind_parameter("id")
        )
        for table in _TABLES
    )
)
_SELECT_LABEL_STATES = select(metadata.c.key, metadata.c.value).where(
    match_thread(metadata),
    metadata.c.namespace == QUOTED_IDS,
    InList(metadata.c.key, bind_parameter("keys")),
)
# An erase that marks a label waits for the write that read it, and so finds the result that it stored.
_LOCK_LABEL_STATES = _SELECT_LABEL_STATES.with_for_update(read=True)


def _hash_text(text: str) -> str:
    """An id can contain personal data, and its label's entry outlives its thread."""
    return xxh3_128_hexdigest(text.encode(errors="replace"))


async def _read_label_states(
    transaction: Transaction, owner: str, labels: Iterable[str], *, lock: bool = False
) -> dict[str, bool]:
    """Return whether each of the `labels` that were quoted names a destroyed message."""
    labels_by_key = {_hash_text(label): label for label in labels}
    params = {"owner": owner, "thread_id": "", "keys": list(labels_by_key)}
    rows = await transaction.run_statement(_LOCK_LABEL_STATES if lock else _SELECT_LABEL_STATES, params)
    return {labels_by_key[key]: value == "true" for key, value in rows}


async def record_quoted_messages(
    database: Database, owner: str, quoted: Sequence[tuple[str, Message]]
) -> list[bool]:
    """Record messages, each with its thread's id. Return False for each that is no longer in its thread."""
    labels = [format_label(str(message.id), message.created_us or 0) for _, message in quoted]

    async def write_entries(transaction: Transaction) -> list[bool]:
        # With these locks, a concurrent erase either finds the entries or has removed the message.
        for thread_id in sorted({thread_id for thread_id, _ in quoted}):
            await lock_header(transaction, ThreadKey(owner=owner, thread_id=thread_id))
        states, are_stored = await _read_label_states(transaction, owner, labels), []
        for (thread_id, message), label in zip(quoted, labels, strict=True):
            thread_key, key = ThreadKey(owner=owner, thread_id=thread_id), _hash_text(label)
            location = await locate_message(transaction, thread_key, str(message.id))
            are_stored.append(location is not None and location.version == message.version)
            if are_stored[-1]:
                await write_entry(transaction, thread_key, QUOTED_IDS, key, message.id)
                if label not in states:
                    await write_entry(transaction, _build_owner_key(owner), QUOTED_IDS, key, False)
        return are_stored

    return await database.write(write_entries)


def _build_owner_key(owner: str) -> ThreadKey:
    return ThreadKey(owner=owner, thread_id="")


async def read_quoted_messages(transaction: Transaction, thread_key: ThreadKey) -> list[Removal]:
    """Return the rows of each of the thread's messages that was quoted."""
    entries = await read_namespaces(transaction, thread_key, [QUOTED_IDS])
    message_ids = sorted({value for _, _, value in entries if isinstance(value, str)})
    return [Removal(id, await read_copies(transaction, thread_key, id)) for id in message_ids]


async def mark_destroyed(transaction: Transaction, owner: str, removals: Iterable[Removal]) -> bool:
    """Record that these messages are destroyed. Return False if none of them was quoted."""
    labels = set()
    for removal in removals:
        for copy in removal.copies:
            with suppress(TypeError, OverflowError):  # A corrupt `created_at` must not prevent an erase.
                labels.add(format_label(removal.id, copy.created_at))
    states = await _read_label_states(transaction, owner, labels) if labels else {}
    for key in sorted(map(_hash_text, states)):
        await write_entry(transaction, _build_owner_key(owner), QUOTED_IDS, key, True)
    return bool(states)


async def find_quoting_threads(transaction: Transaction, owner: str) -> list[ThreadKey]:
    """Return the owner's threads that may have recall results. This reads all of the owner's messages."""
    rows = await transaction.run_statement(_SELECT_THREADS_WITH_TEXT, {"owner": owner, "text": LABEL_SUFFIX})
    return [ThreadKey(owner=owner, thread_id=thread_id) for (thread_id,) in sorted(map(tuple, rows))]


async def find_destroyed_excerpts(
    transaction: Transaction, owner: str, results: Sequence[Mapping[str, Excerpt]], *, lock: bool
) -> set[Excerpt]:
    """Return the excerpts that quote a destroyed message. Each of `results` has excerpts by message id."""
    labels = (excerpt.label for excerpts in results for excerpt in excerpts.values())
    states = await _read_label_states(transaction, owner, labels, lock=lock)
    excerpts_by_id = defaultdict(list)
    for excerpts in results:
        for message_id, excerpt in excerpts.items():
            if states.get(excerpt.label):
                excerpts_by_id[message_id].append(excerpt)
    destroyed: set[Excerpt] = set()
    for message_id, candidates in excerpts_by_id.items():
        # Another thread may have a message with the same id from the same minute.
        rows = await transaction.run_statement(_SELECT_THREADS_WITH_ID, {"owner": owner, "id": message_id})
        contents: dict[str, Json] = {}
        for thread_id in {thread_id for (thread_id,) in rows}:
            copies = await read_copies(transaction, ThreadKey(owner=owner, thread_id=thread_id), message_id)
            contents |= Removal(message_id, copies).contents
        destroyed.update(excerpt for excerpt in candidates if not is_excerpt_of(excerpt, contents.values()))
    return destroyed
