"""Destroyed text is neither stored, sent nor kept in memory by a compactor."""

import asyncio
import gc
import secrets
import sys
from datetime import timedelta
from types import FunctionType, ModuleType

import pytest

from tests.support.chats import ScriptedSummarizer, make_turns, make_user_message
from threadstore import Compactor, Conflict, Message, invalidation, summarize_oldest, truncate_large_messages
from threadstore.compaction import compactor as compactor_module

ERASE_SCRIPT = """
import asyncio, sys
from threadstore import Store

async def main(url, thread_id):
    async with Store(url) as store:
        await store.thread(thread_id).erase("secret")

asyncio.run(main(*sys.argv[1:]))
"""


def count_references(secret, *roots):
    """Return the number of strings and byte strings that contain `secret` and are reachable from `roots`."""
    pending, visited, count = list(roots), {}, 0
    while pending:
        item = pending.pop()
        if id(item) in visited or isinstance(item, type | ModuleType):
            continue
        visited[id(item)] = item
        if isinstance(item, str | bytes):
            count += (secret if isinstance(item, str) else secret.encode()) in item
        elif isinstance(item, FunctionType):
            pending += item.__closure__ or ()
        else:
            # A struct with gc=False does not report its fields to the garbage collector.
            pending += [getattr(item, name) for name in getattr(item, "__struct_fields__", ())]
            pending += gc.get_referents(item)
    return count


async def fill_caches(thread):
    """Store a secret in `thread`, and return it with one root object for each cache that then has it."""
    secret = secrets.token_hex(8)
    await thread.append(Message(make_user_message(secret), id="secret"), *make_turns(40))
    roots = [Compactor(100_000) for _ in range(3)]
    await roots[0].context(thread)
    await roots[1].fit(await thread.load(), thread.metadata)
    await roots[2].fit(await thread.load())
    await Compactor.last_view(thread)

    async def summarize_then_cancel(request):
        if request.previous:
            raise asyncio.CancelledError
        return request.messages[0]["content"]

    strategy = summarize_oldest(summarize_then_cancel)
    with pytest.raises(asyncio.CancelledError):
        await Compactor(1000, strategy).context(thread)
    roots += [strategy, compactor_module._get_read_only_cache("none")]
    assert all(count_references(secret, root) for root in roots)
    return secret, roots


async def destroy_secret(store, thread, operation):
    if operation == "prune_versions":
        await thread.remove("secret")
        await store.prune(versions_older_than=timedelta(0))
    elif operation == "prune_branches":
        await thread.create_branch(make_user_message("other"), parent_id=None)
        await store.prune(branches_older_than=timedelta(0))
    elif operation == "prune_threads":
        await store.prune(threads_older_than=timedelta(0))
    elif operation == "delete_all":
        await store.delete_all()
    else:
        await (thread.erase("secret") if operation == "erase" else thread.delete())


@pytest.mark.parametrize("operation", ["erase", "delete", "delete_all", "prune_versions", "prune_threads"])
async def test_destroyed_text_leaves_every_cache(store, thread, operation):
    secret, roots = await fill_caches(thread)
    await destroy_secret(store, thread, operation)
    assert count_references(secret, *roots) == 0


async def test_erase_removes_the_cached_text_of_a_fork(thread):
    await thread.append(Message(make_user_message("ZX-4111"), id="secret"))
    compactor = Compactor(1000)
    await compactor.context(await thread.fork("fork"))
    assert count_references("ZX-4111", compactor)
    await thread.erase("secret")
    assert count_references("ZX-4111", compactor) == 0


async def test_other_threads_and_owners_stay_cached(store, thread):
    secret, roots = await fill_caches(thread)
    await store.thread("other").delete()
    await store.scoped("other").delete_all()
    assert all(count_references(secret, root) for root in roots[:2])


async def test_text_erased_by_another_process_leaves_at_the_next_load(url, thread):
    secret, roots = await fill_caches(thread)
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", ERASE_SCRIPT, url, thread.id)
    assert await process.wait() == 0
    assert count_references(secret, *roots)
    await thread.load()
    assert count_references(secret, *roots) == 0


@pytest.mark.parametrize("operation", ["erase", "delete", "prune_versions", "prune_branches"])
@pytest.mark.parametrize("reader", ["warm", "cold", "list"])
async def test_unannounced_destruction_is_detected_by_any_view(store, thread, monkeypatch, operation, reader):
    secret, roots = await fill_caches(thread)
    with monkeypatch.context() as patch:
        patch.setattr(invalidation, "invalidate_content", lambda *arguments: None)
        await destroy_secret(store, thread, operation)
    assert count_references(secret, *roots)
    if reader == "list":
        await roots[1].fit(make_turns(1), thread.metadata)
    else:
        await (roots[0] if reader == "warm" else Compactor(50_000)).context(thread)
    assert count_references(secret, *roots) == 0


def test_value_read_before_an_invalidation_is_not_cached():
    cache, token = invalidation.ContentCache(10), invalidation.acquire_token(("database", "owner", "thread"))
    invalidation.invalidate_content("owner", "thread")
    cache.put("key", "text", token)
    assert cache.get("key") is None


@pytest.mark.parametrize("operation", ["erase", "delete"])
@pytest.mark.parametrize("secret_index", [0, 50, 79], ids=["first_chunk", "later_chunk", "tail"])
async def test_text_destroyed_during_a_summary_is_not_sent(store, thread, sql, operation, secret_index):
    history, outputs, summarize = make_turns(40), [], ScriptedSummarizer()
    history[secret_index] = Message(history[secret_index] | {"content": "ZX-4111"}, id="secret")
    await thread.append(*history)

    async def destroy_and_summarize(request):
        if summarize.requests:
            outputs.append(request.prompt)
        else:
            await destroy_secret(store, thread, operation)
        return summarize(request) + " ZX-4111" * ("ZX-4111" in request.prompt)

    compactor = Compactor(1000, summarize_oldest(destroy_and_summarize), on_event=outputs.append)
    await compactor.call(thread, outputs.append)
    assert "ZX-4111" not in str([outputs, sql("SELECT value FROM threadstore_metadata")])
    assert count_references("ZX-4111", compactor._context.state_cache, compactor._list_cache) == 0


async def test_view_is_rebuilt_after_a_prune_during_its_compaction(store, thread):
    await thread.append(Message(make_user_message("ZX-4111 " * 900), id="secret"), *make_turns(2))
    compactor = Compactor(
        500,
        truncate_large_messages(),
        on_compact=lambda record: destroy_secret(store, thread, "prune_versions"),
    )
    assert (await compactor.context(thread)).messages == make_turns(2)


@pytest.mark.parametrize("hook", ["before_compact", "on_compact"])
async def test_view_is_rebuilt_after_an_erase_in_a_hook(thread, hook):
    await thread.append(Message(make_user_message("ZX-4111 " * 900), id="secret"), *make_turns(2))
    compactor = Compactor(500, truncate_large_messages(), **{hook: lambda record: thread.erase("secret")})
    assert (await compactor.context(thread)).messages == make_turns(2)


async def test_erase_during_before_send_raises_conflict(thread):
    await thread.append(Message(make_user_message("ZX-4111"), id="secret"), *make_turns(2))

    async def erase_secret(view):
        await thread.erase("secret")

    with pytest.raises(Conflict, match="erased"):
        await Compactor(500, before_send=erase_secret).context(thread)


@pytest.mark.parametrize("operation", ["erase", "delete"])
async def test_list_loaded_before_a_destruction_stores_no_checkpoint(store, thread, sql, operation):
    await thread.append(Message(make_user_message("ZX-4111"), id="secret"), *make_turns(12))
    stale_messages = await thread.load()
    await destroy_secret(store, thread, operation)
    compactor = Compactor(1000, summarize_oldest(lambda request: request.messages[0]["content"][:20]))
    assert (await compactor.fit(stale_messages, thread.metadata)).summary == "ZX-4111"
    assert "ZX-4111" not in str(sql("SELECT value FROM threadstore_metadata"))
    assert (await thread.info() is None) == (operation == "delete")

    await compactor.fit(make_turns(12), thread.metadata)
    assert (await compactor.fit(make_turns(12), thread.metadata)).from_checkpoint
