"""Threads with a history, several owners, page cursors and the search index."""

from datetime import timedelta

from tests.releases.reads import get_ids, read_search_hits
from threadstore import Message


def build_message(message_id, role, content, **envelope):
    return Message({"role": role, "content": content}, message_id, **envelope)


ERASED_MESSAGE = build_message("secret", "user", "My password is hunter2.")
ERASED_TRANSCRIPT = [
    build_message("q1", "user", "I cannot open my invoice."),
    build_message("a1", "assistant", "Which account is it?"),
    ERASED_MESSAGE,
    build_message("a2", "assistant", "Please never share that."),
]


async def populate_storage(store):
    """Write the threads, and return the page cursors that a client would hold."""
    await populate_edited_thread(store.thread("edited"))
    await populate_unusual_values(store.thread("unusual/ü 线"))

    erased = store.thread("erased")
    for message in ERASED_TRANSCRIPT:
        await erased.append(message)
    await erased.edit("secret", {"role": "user", "content": "My password is hunter3."})
    await erased.edit("secret", ERASED_MESSAGE.data)
    await erased.fork("erased-fork")
    await erased.erase("secret")

    await store.thread("untitled").update(fields={"status": "open"})
    await store.thread("deleted").append(build_message("q1", "user", "A zeppelin?"))
    await store.thread("deleted").fork("orphaned-fork")
    await store.thread("deleted").delete()
    await store.metadata.set("preferences", "language", {"code": "en", "fallbacks": ["de", None]})

    # The thread id repeats the default owner's, so a read that ignores the owner fails.
    alice = store.scoped("alice")
    await alice.thread("edited").append(build_message("q1", "user", "Is the invoice ready?"))
    await alice.thread("edited").edit("q1", {"role": "user", "content": "Is my refund ready?"})
    await alice.prune(versions_older_than=timedelta(0))
    await alice.metadata.set("preferences", "language", "fr")
    await store.scoped("metadata-only").metadata.set("preferences", "theme", "dark")

    # The index holds up to 64 messages per segment, and splits text at 4,000 characters.
    topics = {3: "a refund", 64: "the customs declaration", 69: "ORD-7731"}
    long_thread = store.thread("long")
    await long_thread.append(
        *(build_message(f"m{index}", "user", f"About {topics.get(index, index)}") for index in range(70)),
        build_message("large", "assistant", "so on " * 700 + "invoice"),
    )
    first_page = await long_thread.page(limit=3)
    return {
        "next": first_page.next,
        "previous": (await long_thread.page(limit=3, after=first_page.next)).previous,
        "newest_first": (await long_thread.page(limit=3, newest_first=True)).next,
        "threads_newest_first": (await store.threads(limit=2)).next,
        "threads_oldest_first": (await store.threads(limit=2, oldest_first=True)).next,
    }


async def populate_edited_thread(thread):
    await thread.append(
        build_message("system", "system", "Be brief."),
        build_message("q1", "user", "Where is order ORD-7731?"),
        build_message("a1", "assistant", "In a zeppelin.", fields={"model": "m", "usage": {"total": 7}}),
        build_message("q2", "user", "Can I get a refund?", pinned=True),
        build_message("a2", "assistant", "Yes."),
    )
    await thread.edit("a1", {"role": "assistant", "content": "It awaits a customs declaration."})
    await thread.pin("q1")
    await thread.unpin("q2")
    await thread.remove("a2")
    system, question, answer, last = await thread.load()
    await thread.save([system, last, question, build_message("note", "user", "Hello?"), answer])
    revision = await thread.revision()
    await thread.rewind("q1")
    await thread.restore(revision)
    await thread.draft("a3", {"role": "assistant", "content": "Let me ch"})
    await thread.update(title="Late order", fields={"status": "open", "tags": ["vip"], "priority": 2})
    await thread.metadata.set("app", "ticket", {"number": 42})
    fork = await thread.fork("edited-fork", at="q1")
    await fork.append(build_message("a1-fork", "assistant", "Refunded."))
    await fork.fork("edited-fork-fork")


async def populate_unusual_values(thread):
    await thread.append(
        {"role": "user", "content": "Un café, 我的包裹, 👩‍👩‍👧, \ud83d, \0, 'quotes' and \\ \n 100%"},
        {"z": 2**70, "a": [1.0, 1e-7, -0.0, True, None, {}], "id": "payload-id"},
        {"role": "model", "parts": [{"text": "A format that this release does not know."}]},
    )


async def build_search_index(store):
    """Index every owner, then leave the owner `backlog` with changes that are not indexed."""
    backlog = store.scoped("backlog").thread("stale")
    await backlog.append(build_message("q1", "user", "A zeppelin?"), build_message("q2", "user", "A café?"))
    for owner_store in (store, *map(store.scoped, await store.owners())):
        await owner_store.search("invoice")
    await backlog.edit("q1", {"role": "user", "content": "A refund?"})
    await backlog.append(build_message("q3", "user", "An invoice?"))


async def search_indexed_threads(store):
    return {
        "default_owner": await read_search_hits(store),
        "alice": await read_search_hits(store.scoped("alice")),
        "long": await read_search_hits(store.thread("long")),
        "edited": await read_search_hits(store.thread("edited")),
    }


async def search_backlog(store):
    return await read_search_hits(store.scoped("backlog"))


async def follow_cursors(store, cursors):
    thread = store.thread("long")
    pages = {
        "next": await thread.page(limit=3, after=cursors["next"]),
        "previous": await thread.page(limit=3, before=cursors["previous"]),
        "newest_first": await thread.page(limit=3, after=cursors["newest_first"], newest_first=True),
        "threads_newest_first": await store.threads(limit=3, cursor=cursors["threads_newest_first"]),
        "threads_oldest_first": await store.threads(
            limit=3, cursor=cursors["threads_oldest_first"], oldest_first=True
        ),
    }
    return {name: get_ids(page) for name, page in pages.items()}
