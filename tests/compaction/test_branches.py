"""Views of any path of a thread's tree, and the checkpoints that branches share."""

import random
from datetime import timedelta

import pytest

from tests.support.chats import (
    find_labels,
    make_assistant_message,
    make_labeled_text,
    make_system_message,
    make_turns,
    make_user_message,
)
from threadstore import Compactor, InMemory, InvalidArgument, Message, NotFound, summarize_oldest
from threadstore.compaction import entries


def make_listing_summarizer(requests):
    """Return a summarizer whose summary lists the label of every message that it has received."""

    async def list_labels(request):
        requests.append(request)
        return "".join(f"<{label}>" for label in find_labels([request.previous, request.messages]))

    return list_labels


@pytest.fixture
def requests():
    return []


@pytest.fixture
def make_compactor(requests):
    return lambda budget=2000: Compactor(budget, summarize_oldest(make_listing_summarizer(requests)))


async def create_branches(thread, compactor, branch_count):
    """Store a compacted trunk, and branches that each need their own summary. Return the leaves' views."""
    trunk_id = (await thread.append(*make_turns(4, size=240))).ids[-1]
    await thread.append(*make_turns(1, 4, size=240))
    await compactor.context(thread)
    views = {}
    for number in range(1, branch_count + 1):
        result = await thread.create_branch(*make_turns(4, 100 * number, size=240), parent_id=trunk_id)
        views[result.ids[-1]] = await compactor.context(thread)
    return views


async def read_stored_summaries(thread):
    retained = await thread.metadata.items("threadstore.retained")
    return {checkpoint["summary"] for [checkpoint] in retained.values()}


async def test_switching_among_many_branches_calls_no_summarizer(store, thread, make_compactor, requests):
    compactor = make_compactor()
    views = await create_branches(thread, compactor, 12)
    assert find_labels([request.messages for request in requests]).count("u0") == 1
    request_count = len(requests)
    for leaf_id, expected in views.items():
        assert (await make_compactor().peek(thread, leaf_id=leaf_id)).messages == expected.messages
        assert (await Compactor.last_view(thread, leaf_id=leaf_id)).messages == expected.messages
        await thread.switch_branch(leaf_id)
        view = await compactor.context(thread)
        assert (view.messages, view.from_checkpoint) == (expected.messages, True)
    assert len(requests) == request_count
    report = await store.verify()
    assert (report.checkpoints, report.outdated_checkpoints) == (13, 0)


async def test_view_decodes_only_the_messages_after_its_checkpoint(thread, monkeypatch):
    compactor, decoded_rows = Compactor(1000), []
    trunk_ids = (await thread.append(*make_turns(300))).ids
    await compactor.context(thread)
    leaf_ids = []
    for number in range(1, 8):
        result = await thread.create_branch(*make_turns(40, 1000 * number), parent_id=trunk_ids[-1])
        leaf_ids.append(result.ids[-1])
        await compactor.context(thread)
    decode_rows = entries.EntryFactory.decode_rows
    monkeypatch.setattr(
        entries.EntryFactory,
        "decode_rows",
        lambda self, rows, *arguments: decoded_rows.extend(rows) or decode_rows(self, rows, *arguments),
    )
    view = await compactor.context(thread, leaf_id=leaf_ids[0])
    assert len(decoded_rows) == sum(index is not None for index in view.indexes)

    decoded_rows.clear()
    [new_id] = (
        await thread.create_branch(make_user_message("more"), parent_id=leaf_ids[0], activate=False)
    ).ids
    extended = await compactor.context(thread, leaf_id=new_id)
    assert (extended.messages, len(decoded_rows)) == ([*view.messages, make_user_message("more")], 1)

    decoded_rows.clear()
    [new_id] = (await thread.append(make_user_message("active"))).ids
    view = await compactor.context(thread, leaf_id=new_id)
    assert (view.messages[-1], len(decoded_rows)) == (make_user_message("active"), 1)


@pytest.mark.parametrize("seed", range(3))
async def test_view_of_any_path_has_exactly_its_messages(store, thread, make_compactor, seed):
    rng, warm_compactor = random.Random(seed), make_compactor(1500)
    ids = (await thread.append(make_system_message("<s0>"), *make_turns(6, size=120))).ids
    leaf_id = ids[-1]
    for step in range(1, 50):
        action, active_ids = rng.randrange(10), [message.id for message in await thread.load()]
        batch = [Message(data, pinned=rng.random() < 0.02) for data in make_turns(1, 10 * step, 120)]
        if action < 6:
            parent_id = leaf_id if action < 5 else rng.choice(ids)
            ids += (await thread.create_branch(*batch, parent_id=parent_id, activate=rng.random() < 0.3)).ids
            leaf_id = ids[-1]
        elif action == 6:
            await thread.switch_branch(rng.choice(ids))
        elif action == 7:
            ids += (await thread.append(*batch)).ids
        elif action == 8:
            leaf_id = rng.choice(ids)
        elif (erased_id := rng.choice(ids[1:])) != leaf_id:
            await thread.erase(erased_id)
            ids.remove(erased_id)
        for requested_id in (leaf_id, active_ids[0], None):
            path = await thread.load(leaf_id=requested_id)
            view = await warm_compactor.context(thread, leaf_id=requested_id)
            assert set(find_labels(view.messages)) == set(find_labels([message.data for message in path]))
            assert (view.transcript_messages, view.revision) == (len(path), await thread.revision())
            assert {view.visibility()[index] for index, each in enumerate(path) if each.pinned} <= {
                "verbatim"
            }
            assert (await make_compactor(1500).peek(thread, leaf_id=requested_id)).messages == view.messages
    assert (await store.verify()).outdated_checkpoints == 0


async def test_root_branch_has_its_own_system_messages_and_pins(thread):
    await thread.append(make_system_message("active"), Message(make_user_message("active pin"), pinned=True))
    pinned = make_user_message("inactive pin")
    batch = [
        make_system_message("inactive"),
        *make_turns(1),
        Message(pinned, pinned=True),
        *make_turns(20, 1),
    ]
    leaf_id = (await thread.create_branch(*batch, parent_id=None, activate=False)).ids[-1]
    view = await Compactor(1000).context(thread, leaf_id=leaf_id)
    assert view.messages[0] == make_system_message("inactive")
    assert "inactive pin" in str(view.messages)
    reloaded = await Compactor(1000).context(thread, leaf_id=leaf_id)
    assert (reloaded.messages, reloaded.from_checkpoint) == (view.messages, True)


@pytest.mark.parametrize("method", ["call", "stream"])
async def test_overflow_recovery_stays_on_the_path(thread, method):
    await thread.append(*make_turns(2))
    leaf_id = (await thread.create_branch(*make_turns(20, 100), parent_id=None, activate=False)).ids[-1]
    compactor, sent_views = Compactor(None), []

    async def stream_reply(messages):
        yield await send_request(messages)

    async def send_request(messages):
        sent_views.append(messages)
        if len(sent_views) == 1:
            raise RuntimeError("prompt is too long: 2000 tokens > 1000 maximum")
        return "reply"

    if method == "call":
        assert await compactor.call(thread, send_request, leaf_id=leaf_id) == "reply"
    else:
        assert [chunk async for chunk in compactor.stream(thread, stream_reply, leaf_id=leaf_id)] == ["reply"]
    assert len(sent_views[1]) < len(sent_views[0])
    assert [find_labels(messages)[-1] for messages in sent_views] == ["a119", "a119"]
    assert (await compactor.context(thread)).messages == make_turns(2)


@pytest.mark.parametrize("use_leaf_id", [False, True])
async def test_switch_during_a_summary_does_not_discard_it(thread, summarize, use_leaf_id):
    ids = (await thread.append(*make_turns(12))).ids

    async def switch_and_summarize(request):
        await thread.create_branch(make_assistant_message("other"), parent_id=ids[0])
        return summarize(request)

    compactor = Compactor(1000, summarize_oldest(switch_and_summarize))
    view = await compactor.context(thread, leaf_id=ids[-1] if use_leaf_id else None)
    await thread.switch_branch(ids[-1])
    assert ((await compactor.context(thread)).messages, len(summarize.requests)) == (view.messages, 1)


@pytest.mark.parametrize("use_save", [False, True])
async def test_cached_path_follows_a_displaced_message_that_is_stored_again(thread, use_save):
    first, moved, leaf, other = (Message(make_user_message(text), id=text) for text in "abcd")
    compactor = Compactor(1000)
    await thread.save([first, moved, leaf])
    await thread.save([first, other])
    await compactor.context(thread, leaf_id=leaf.id)
    await (thread.save([first, other, moved]) if use_save else thread.append(moved))
    path = await thread.load(leaf_id=leaf.id)
    assert [message.id for message in path] == ["a", "d", "b", "c"]
    assert (await compactor.context(thread, leaf_id=leaf.id)).messages == [message.data for message in path]


async def test_branch_pruned_during_its_summary_leaves_no_checkpoint(store, thread, sql):
    await thread.append(*make_turns(1))
    leaf_id = (await thread.create_branch(*make_turns(12, 100), parent_id=None, activate=False)).ids[-1]

    async def prune_and_summarize(request):
        await store.prune(branches_older_than=timedelta(0))
        return "a secret"

    with pytest.raises(NotFound, match=leaf_id):
        await Compactor(1000, summarize_oldest(prune_and_summarize)).context(thread, leaf_id=leaf_id)
    assert "a secret" not in str(sql("SELECT value FROM threadstore_metadata"))


async def test_unknown_or_foreign_leaf_id_is_rejected(store, thread):
    compactor = Compactor(1000)
    await thread.append(*make_turns(1))
    await compactor.context(thread)
    [foreign_id] = (await store.thread("other").append(make_user_message("hi"))).ids
    for source in (thread, store.thread("missing")):
        with pytest.raises(NotFound, match=foreign_id):
            await compactor.context(source, leaf_id=foreign_id)
    for source, leaf_id in ((thread, ""), (thread, 7), (InMemory([]), "id")):
        with pytest.raises(InvalidArgument, match="leaf_id"):
            await compactor.peek(source, leaf_id=leaf_id)


async def test_fork_takes_the_checkpoints_of_its_path_only(thread, make_compactor, requests):
    leaf_id, expected = next(iter((await create_branches(thread, make_compactor(), 6)).items()))
    fork, request_count = await thread.fork("fork", at=leaf_id), len(requests)
    assert (await make_compactor().context(fork)).messages == expected.messages
    assert len(requests) == request_count
    assert "u200" not in str([await fork.metadata.items(name) for name in await fork.metadata.namespaces()])
    assert len(await read_stored_summaries(fork)) == 2


@pytest.mark.parametrize("label", ["u0", "a3", "u100", "a103", "u600"])
async def test_erase_deletes_exactly_the_checkpoints_that_cover_the_message(
    store, thread, make_compactor, sql, label
):
    views = await create_branches(thread, make_compactor(), 6)
    summaries = await read_stored_summaries(thread)
    paths = [await thread.load(leaf_id=leaf_id) for leaf_id in views]
    await thread.erase(next(each.id for path in paths for each in path if find_labels(each.data) == [label]))
    assert await read_stored_summaries(thread) == {each for each in summaries if f"<{label}>" not in each}
    assert f"<{label}>" not in str(sql("SELECT value FROM threadstore_metadata"))
    assert (await store.verify()).outdated_checkpoints == 0


async def test_erase_deletes_a_custom_checkpoint_that_quotes_a_later_message(thread, sql):
    def quote_last_message(messages, budget):
        return [make_user_message(f"Recap: {messages[-1]['content']}"), *messages[-3:]]

    secret = Message(make_assistant_message(make_labeled_text("secret1")), id="secret")
    await thread.append(*make_turns(12), make_user_message("What is it?"), secret)
    await Compactor(1000, quote_last_message, strategy_key="v1").context(thread)
    assert "secret1" in str(sql("SELECT value FROM threadstore_metadata"))
    await thread.erase("secret")
    assert "secret1" not in str(sql("SELECT value FROM threadstore_metadata"))


async def test_prune_keeps_the_checkpoints_of_remaining_branches(store, thread, make_compactor):
    await create_branches(thread, make_compactor(), 6)
    summaries = await read_stored_summaries(thread)
    await thread.edit((await thread.load())[8].id, make_user_message("edited"))
    assert (await store.verify()).outdated_checkpoints == 1
    await store.prune(versions_older_than=timedelta(0))
    assert await read_stored_summaries(thread) == {each for each in summaries if "<u600>" not in each}
    assert (await store.verify()).outdated_checkpoints == 0
    await store.prune(branches_older_than=timedelta(0))
    assert await read_stored_summaries(thread) == {min(summaries, key=len)}
