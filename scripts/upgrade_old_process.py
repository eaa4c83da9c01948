"""The 0.1.0 side of `scripts/check-upgrade`. It runs under that release, and uses only that release's API.

It fills the database, and then executes one command per line of standard input, answering each in JSON.
"""

import asyncio
import hashlib
import io
import json
import sys
from datetime import timedelta

from threadstore import Compactor, Message, Store, ThreadstoreError
from threadstore.transfer import export_threads

MESSAGES_PER_THREAD = 100
OWNER_COUNT = 10
LIVE_TASK_COUNT = 4


def build_message(label, index):
    role = "assistant" if index % 2 else "user"
    return {"role": role, "content": f"{label} {index}: " + "Where is my order, é? " * (1 + index % 20)}


def get_thread(store, number):
    return store.scoped(f"owner-{number % OWNER_COUNT}").thread(f"thread-{number}")


async def fill_store(store, thread_count):
    for number in range(thread_count):
        thread = get_thread(store, number)
        has_history = number % 10 == 0
        indexes = range(MESSAGES_PER_THREAD + has_history)
        await thread.append(*(Message(build_message(number, index), f"m{index}") for index in indexes))
        if has_history:
            await thread.edit("m3", build_message("edited", 3))
            await thread.erase(f"m{MESSAGES_PER_THREAD}")
            await thread.search("order")
            await Compactor(2000).context(thread)


async def compute_digest(store, thread_count):
    """Return a hash of every message of the filled threads. Both releases run this function."""
    digest = hashlib.sha256()
    for number in range(thread_count):
        for message in await get_thread(store, number).load():
            digest.update(json.dumps([message.id, message.version, message.data]).encode())
    return digest.hexdigest()


async def append_until_refused(thread):
    """Return the number of acknowledged appends."""
    count = 0
    try:
        while True:
            await thread.append(build_message("live", count))
            count += 1
            await asyncio.sleep(0.002)
    except ThreadstoreError:
        return count


async def try_every_call(store, compactor):
    """Return the error of each call, or None if it succeeded."""
    thread, owner_store, message = get_thread(store, 0), store.scoped("owner-0"), build_message("late", 0)
    calls = {
        "append": lambda: thread.append(message),
        "append to a new thread": lambda: store.thread("new").append(message),
        "save": lambda: thread.save([message]),
        "edit": lambda: thread.edit("m0", message),
        "pin": lambda: thread.pin("m0"),
        "remove": lambda: thread.remove("m0"),
        "rewind": lambda: thread.rewind("m0"),
        "restore": lambda: thread.restore(1),
        "fork": lambda: thread.fork("fork"),
        "draft": lambda: thread.draft("draft", message),
        "update": lambda: thread.update(title="late"),
        "erase": lambda: thread.erase("m0"),
        "delete": thread.delete,
        "delete_all": owner_store.delete_all,
        "prune threads": lambda: owner_store.prune(threads_older_than=timedelta(0)),
        "prune versions": lambda: owner_store.prune(versions_older_than=timedelta(0)),
        "thread metadata": lambda: thread.metadata.set("n", "k", 1),
        "verify and repair": lambda: owner_store.verify(repair=True),
        "load": thread.load,
        "page": thread.page,
        "get": lambda: thread.get("m0"),
        "context": lambda: compactor.context(thread),
        "search a thread": lambda: get_thread(store, 1).search("order"),
        "search all threads": lambda: store.scoped("owner-2").search("order"),
        "export": lambda: export_threads(owner_store, io.StringIO()),
        "threads": owner_store.threads,
        "stats": owner_store.stats,
        "open": Store(sys.argv[1]).open,
    }
    errors = dict.fromkeys(calls)
    for name, call in calls.items():
        try:
            await call()
        except ThreadstoreError as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


async def serve_commands(url, thread_count):
    async with Store(url) as store:
        await fill_store(store, thread_count)
        compactor = Compactor(2000)
        await compactor.context(get_thread(store, 0))
        commands = {
            "digest": lambda: compute_digest(store, thread_count),
            "append": lambda: asyncio.gather(
                *(append_until_refused(store.thread(f"live-{index}")) for index in range(LIVE_TASK_COUNT))
            ),
            "try": lambda: try_every_call(store, compactor),
        }
        while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
            print(json.dumps(await commands[command]()), flush=True)


if __name__ == "__main__":
    asyncio.run(serve_commands(sys.argv[1], int(sys.argv[2])))
