"""Every read of the public API, as JSON.

Results are serialized by explicit field name, so that a field added by a later release changes nothing.
"""

from datetime import datetime

from threadstore import Compactor

MESSAGE_FIELDS = "id data pinned fields version created_us unfinished"
THREAD_FIELDS = "id title fields message_count revision tokens created_at updated_at forked_from"
REVISION_FIELDS = "revision inserted updated moved deleted erased created_at"
STATS_FIELDS = "threads messages tokens drafts superseded"
VERIFICATION_FIELDS = "ok found threads messages superseded drafts checkpoints outdated_checkpoints"
COMPACTION_FIELDS = (
    "thread strategy trigger key budget tokens_before tokens_after messages_before messages_after revision "
    "transcript_messages transcript_tokens started_at seconds removed shortened summary error"
)
SEARCH_QUERIES = (
    "refunds",
    "invoice",
    '"customs declaration"',
    "café",
    "包裹",
    "ORD-7731",
    "zeppelin",
    "password",
)


def select_fields(result, field_names):
    return {name: serialize_value(getattr(result, name)) for name in field_names.split()}


def serialize_value(value):
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return [serialize_value(item) for item in value]
    return value


def serialize_messages(messages):
    return [select_fields(message, MESSAGE_FIELDS) for message in messages]


def get_ids(items):
    return [item.id for item in items]


def get_owner_store(store, owner):
    return store.scoped(owner) if owner else store


async def read_store(store):
    """Return the reads of each owner, by name. The default owner's name is the empty string."""
    return {owner: await read_owner(get_owner_store(store, owner)) for owner in ["", *await store.owners()]}


async def read_owner(store):
    listing = await store.threads(limit=100)
    return {
        "stats": select_fields(await store.stats(), STATS_FIELDS),
        "metadata": await read_metadata(store.metadata),
        "listing": get_ids(listing),
        "listing_by_title": get_ids(await store.threads(title="order")),
        "listing_by_fields": get_ids(await store.threads(fields={"status": "open"})),
        "threads": {info.id: await read_thread(store.thread(info.id)) for info in listing},
    }


async def read_metadata(metadata):
    # The library's own namespaces may be migrated. The scenarios check them by their effect.
    namespaces = [name for name in await metadata.namespaces() if not name.startswith("threadstore.")]
    return {namespace: await metadata.items(namespace) for namespace in namespaces}


async def read_thread(thread):
    messages = await thread.load()
    revisions = await thread.log(limit=1000)
    reads = {
        "info": select_fields(await thread.info(), THREAD_FIELDS),
        "revision": await thread.revision(),
        "load": serialize_messages(messages),
        "pinned": get_ids(await thread.pinned()),
        "drafts": serialize_messages(await thread.drafts()),
        "metadata": await read_metadata(thread.metadata),
        "log": [select_fields(revision, REVISION_FIELDS) for revision in revisions],
        "compactions": [
            select_fields(record, COMPACTION_FIELDS) for record in await Compactor.compactions(thread)
        ],
    }
    if messages:
        reads |= await read_positions(thread, messages[len(messages) // 2].id)
    if any(revision.updated or revision.moved or revision.deleted for revision in revisions):
        reads |= await read_history(thread, revisions)
    return reads


async def read_positions(thread, message_id):
    return {
        "get": serialize_messages([await thread.get(message_id)]),
        "index": await thread.index(message_id),
        "around": get_ids(await thread.around(message_id, before=1, after=1)),
        "slice": get_ids(await thread.slice(-2)),
        "page_by_role": get_ids(await thread.page(limit=3, role="user", newest_first=True)),
        "page_by_tool": get_ids(await thread.page(limit=3, tool="track")),
        "iterate": [message.id async for message in thread.iterate(after=message_id, role="assistant")],
    }


async def read_history(thread, revisions):
    transcripts = {str(entry.revision): await thread.load(at=entry.revision) for entry in revisions}
    message_ids = sorted({message.id for messages in transcripts.values() for message in messages})
    return {
        "load_at": {
            revision: [f"{message.id} {message.version} {message.pinned}" for message in messages]
            for revision, messages in transcripts.items()
        },
        "versions": {
            message_id: serialize_messages(await thread.versions(message_id)) for message_id in message_ids
        },
    }


async def read_search_hits(searchable):
    """Return the hits of a store or a thread for each query, sorted because the ranking may change."""
    return {
        query: sorted([hit.thread, hit.message.id] for hit in await searchable.search(query, limit=100))
        for query in SEARCH_QUERIES
    }
