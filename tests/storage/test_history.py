import random
from contextlib import suppress

import pytest

from tests.support.chats import ScriptedSummarizer, load_transcript, make_turns, make_user_message
from threadstore import Compactor, Conflict, Message, NotFound, estimate_tokens, summarize_oldest
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash


@pytest.fixture
async def letter_thread(thread):
    await thread.append(*(Message(make_user_message(id), id) for id in "abc"))
    return thread


async def test_random_writes_preserve_totals_and_earlier_revisions(store, thread, sql):
    generator, transcripts = random.Random(4), {}
    await thread.append(*make_turns(3))
    for step in range(70):
        id = generator.choice(await thread.load() or [Message({}, "none")]).id
        name, *arguments = generator.choice(
            [
                ("append", make_user_message(f"new {step}"), make_user_message("more " * step)),
                ("edit", id, make_user_message("edited " * step)),
                ("restore", generator.randint(1, await thread.revision())),
                *((name, id) for name in ("remove", "rewind", "pin", "unpin", "erase")),
            ]
        )
        with suppress(NotFound):
            await getattr(thread, name)(*arguments)
        if name == "erase":
            transcripts = {
                at: [m for m in transcript if m.id != id] for at, transcript in transcripts.items()
            }
        current = transcripts[await thread.revision()] = await thread.load()
        if name == "restore" and arguments[0] in transcripts:
            assert current == transcripts[arguments[0]]
        totals = (
            len(current),
            sum(estimate_tokens(m.data) for m in current),
            format_prefix_hash(compute_prefix_hash(m.version for m in current)),
        )
        assert sql("SELECT message_count, tokens, prefix_hash FROM threadstore_threads") == [totals]
    assert {at: await thread.load(at=at) for at in transcripts} == transcripts


async def test_log_counts_the_changes_of_each_revision(letter_thread):
    await letter_thread.edit("a", make_user_message("A"))
    await letter_thread.save([Message(make_user_message(id), id) for id in "cbd"])
    await letter_thread.append(make_user_message("e"))
    await letter_thread.rewind("b")
    log = await letter_thread.log()
    assert [(r.revision, r.inserted, r.updated, r.moved, r.deleted) for r in log] == [
        (5, 0, 0, 0, 2),
        (4, 1, 0, 0, 0),
        (3, 1, 0, 1, 1),
        (2, 0, 1, 0, 0),
        (1, 3, 0, 0, 0),
    ]
    assert [r.created_at for r in log] == sorted((r.created_at for r in log), reverse=True)
    assert await letter_thread.log(limit=2, before=4) == log[2:4]
    await letter_thread.erase("a")
    assert (await letter_thread.log(limit=1))[0].erased == 1


async def test_missing_thread_message_or_revision_raises_not_found(store, letter_thread):
    other = store.thread("other")
    for attempt in (
        letter_thread.edit("z", make_user_message("z")),
        letter_thread.restore(9),
        letter_thread.versions("z"),
        other.remove("a"),
    ):
        with pytest.raises(NotFound):
            await attempt
    for attempt in (other.fork("new"), letter_thread.fork("new", at="z")):
        with pytest.raises(NotFound):
            await attempt
    assert [info.id for info in await store.threads()] == [letter_thread.id]


async def test_fork_is_independent_of_its_parent(letter_thread):
    await letter_thread.update(title="Letters")
    await letter_thread.pin("a")
    fork = await letter_thread.fork("branch", at="b")
    assert await fork.load() == (await letter_thread.load())[:2]
    await fork.append(make_user_message("x"))
    await letter_thread.edit("a", make_user_message("A"))
    assert await load_transcript(fork) == [
        make_user_message("a"),
        make_user_message("b"),
        make_user_message("x"),
    ]
    info = await fork.info()
    assert (info.title, info.forked_from, info.message_count, info.revision) == (
        "Letters",
        letter_thread.id,
        3,
        2,
    )
    for existing_id in ("branch", letter_thread.id):
        with pytest.raises(Conflict, match="already exists"):
            await letter_thread.fork(existing_id)


async def test_fork_inherits_only_checkpoints_valid_for_its_messages(thread):
    ids = (await thread.append(*make_turns(30))).ids
    summarizer = ScriptedSummarizer()
    compactor = Compactor(max_tokens=1500, strategy=summarize_oldest(summarizer))
    view = await compactor.context(thread)
    request_count = len(summarizer.requests)
    full_fork = await thread.fork("whole")
    assert (await compactor.context(full_fork)).messages == view.messages
    assert len(summarizer.requests) == request_count
    assert not {"threadstore.leases", "threadstore.compactions"} & set(await full_fork.metadata.namespaces())
    early_fork = await thread.fork("early", at=ids[3])
    await thread.edit(ids[2], make_user_message("changed"))
    for fork in (early_fork, await thread.fork("edited")):
        assert await fork.metadata.items("threadstore.checkpoints") == {}
