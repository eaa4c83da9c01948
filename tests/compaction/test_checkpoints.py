"""Checkpoints: when they are reused, when they are invalidated, and where they are stored."""

import asyncio
import logging

import pytest

from tests.support.chats import (
    DictMetadata,
    find_labels,
    load_transcript,
    make_assistant_message,
    make_labeled_text,
    make_system_message,
    make_tool_calls,
    make_tool_result,
    make_turns,
    make_user_message,
)
from threadstore import (
    Compactor,
    Conflict,
    InvalidMessage,
    Message,
    Store,
    clear_tool_results,
    compose,
    estimate_tokens,
    evict_oldest,
    summarize_oldest,
)


@pytest.fixture
def make_compactor(summarize):
    """Return a factory of compactors with empty caches, which simulate separate processes."""
    return lambda budget=1000, **options: Compactor(budget, summarize_oldest(summarize), **options)


async def test_long_transcript_extends_views_and_summarizes_each_message_once(
    thread, make_compactor, summarize
):
    warm_compactor, previous_messages, history = make_compactor(), [], [make_system_message("Be brief.")]
    await thread.append(*history)
    for number in range(60):
        question, answer = make_turns(1, number)
        await thread.append(question)
        view = await warm_compactor.context(thread)
        assert view.messages == (await make_compactor().context(thread)).messages
        assert view.tokens == sum(map(estimate_tokens, view.messages)) <= 1000
        assert view.compaction or view.messages[: len(previous_messages)] == previous_messages
        history.append(question)
        assert summarize.seen + find_labels(view.messages) == find_labels(history)
        previous_messages = view.messages
        await thread.append(answer)
        history.append(answer)
    assert 5 <= len(summarize.requests) <= 15
    assert [request.previous for request in summarize.requests[:3]] == [
        None,
        "summary number 1",
        "summary number 2",
    ]
    assert await load_transcript(thread) == history
    assert await thread.revision() == 121


async def test_second_store_resumes_from_checkpoint(url, thread, make_compactor, summarize):
    await thread.append(*make_turns(12))
    first_view = await make_compactor().context(thread)
    async with Store(url) as other_store:
        await other_store.thread(thread.id).append(make_user_message("more"))
        second_view = await make_compactor().context(other_store.thread(thread.id))
    assert (second_view.messages, second_view.from_checkpoint) == (
        [*first_view.messages, make_user_message("more")],
        True,
    )
    assert len(summarize.requests) == 1


async def test_warm_compactor_detects_external_compaction_and_deletion(thread, make_compactor):
    warm_compactor = make_compactor()
    await thread.append(*make_turns(6))
    await warm_compactor.context(thread)
    compacted = await make_compactor().compact(thread)
    assert (await warm_compactor.context(thread)).messages == compacted.messages != make_turns(6)
    await thread.delete()
    await thread.append(make_user_message("anew"))
    assert (await warm_compactor.context(thread)).messages == [make_user_message("anew")]


async def test_mutating_view_does_not_affect_later_views(thread):
    compactor = Compactor(1000)
    history = [make_user_message("hi"), make_tool_calls("a"), make_tool_result("a", "found")]
    await thread.append(*history)
    view = await compactor.context(thread)
    view.messages[0]["content"] = view.messages[1]["tool_calls"][0]["id"] = "changed"
    assert (await compactor.context(thread)).messages == history


async def test_changed_prefix_budget_or_strategy_invalidates_checkpoint(thread, make_compactor, summarize):
    history = make_turns(12)
    await thread.save(history)
    await make_compactor().context(thread)
    assert not (await make_compactor(999).context(thread)).from_checkpoint
    assert not (await make_compactor(strategy_key="v2").context(thread)).from_checkpoint
    assert not (await Compactor(1000, summarize_oldest(summarize, 300)).context(thread)).from_checkpoint
    assert (await make_compactor().context(thread)).from_checkpoint
    await thread.save([make_user_message(make_labeled_text("edited1")), *history[1:]])
    assert not (await make_compactor().context(thread)).from_checkpoint
    assert summarize.requests[-1].previous is None
    assert "edited1" in summarize.seen


async def test_edit_after_covered_prefix_keeps_checkpoint(thread, make_compactor, summarize):
    history, compactor = make_turns(14), make_compactor()
    await thread.save(history)
    await compactor.context(thread)
    request_count = len(summarize.requests)
    await thread.save([*history[:-2], make_user_message("edited")])
    view = await compactor.context(thread)
    assert (view.from_checkpoint, view.messages[-1], len(summarize.requests)) == (
        True,
        make_user_message("edited"),
        request_count,
    )


async def test_edit_in_covered_prefix_uses_newest_valid_checkpoint(thread, make_compactor, summarize):
    history = []
    while len(summarize.requests) < 3:
        history += make_turns(1, len(history))
        await thread.save(history)
        await make_compactor().context(thread)
    history[history.index(summarize.requests[2].messages[0])] = make_user_message(
        make_labeled_text("edited1")
    )
    await thread.save(history)
    await make_compactor().context(thread)
    assert [request.previous for request in summarize.requests[3:]] == ["summary number 2"]


async def test_checkpoint_matches_despite_new_ids_and_key_order(thread, make_compactor):
    await thread.save(make_turns(12))
    await make_compactor().context(thread)
    await thread.save(
        [Message(dict(reversed(data.items())), id=f"new{index}") for index, data in enumerate(make_turns(12))]
    )
    assert (await make_compactor().context(thread)).from_checkpoint


async def test_changed_system_prompt_keeps_checkpoint_and_counts_against_budget(
    thread, make_compactor, summarize
):
    compactor = make_compactor()
    for minute in range(3):
        await thread.save([make_system_message(f"It is 9:0{minute}."), *make_turns(12)])
        assert (await compactor.context(thread)).messages[0] == make_system_message(f"It is 9:0{minute}.")
    assert len(summarize.requests) == 1
    await thread.save([make_system_message(make_labeled_text("rules1", 600)), *make_turns(12)])
    assert (await compactor.context(thread)).tokens <= 1000
    assert summarize.requests[-1].previous == "summary number 1"


async def test_pinning_covered_message_restores_its_group(thread, make_compactor, summarize):
    group = [
        make_tool_calls("a", "b"),
        make_tool_result("a", "the code is 7731"),
        make_tool_result("b", "other"),
    ]
    await thread.append(make_user_message("start"), *group, *make_turns(12))
    compactor = make_compactor()
    assert group[1] not in (await compactor.context(thread)).messages
    request_count, loaded = len(summarize.requests), await thread.load()
    loaded[2].pinned = True
    await thread.save(loaded)
    assert (await compactor.context(thread)).messages[1:4] == group
    assert len(summarize.requests) == request_count
    await thread.append(*make_turns(12, 12))
    assert (await make_compactor().context(thread)).messages[1:4] == group
    loaded = await thread.load()
    loaded[2].pinned = False
    await thread.save([*loaded, *make_turns(12, 24)])
    assert group[1] not in (await compactor.context(thread)).messages
    assert str([request.messages for request in summarize.requests]).count("7731") == 1


async def test_rewind_within_budget_restores_transcript_unless_manually_compacted(thread, make_compactor):
    await thread.save(make_turns(12))
    await make_compactor().context(thread)
    await thread.save(make_turns(9))
    assert (await make_compactor().context(thread)).messages == make_turns(9)
    await make_compactor().compact(thread)
    assert (await make_compactor().context(thread)).from_checkpoint


async def test_rewind_restores_summarized_latest_request(thread, make_compactor):
    rounds = [
        message
        for index in range(30)
        for message in (
            make_tool_calls(f"c{index}"),
            make_tool_result(f"c{index}", make_labeled_text(f"r{index}")),
        )
    ]
    await thread.save([make_user_message("the task"), *rounds, make_user_message("thanks")])
    assert make_user_message("the task") not in (await make_compactor().context(thread)).messages
    await thread.save([make_user_message("the task"), *rounds])
    assert make_user_message("the task") in (await make_compactor().context(thread)).messages


async def test_summarizer_receives_original_results_instead_of_stubs(thread, summarize):
    compactor = Compactor(1000, compose(clear_tool_results(1), summarize_oldest(summarize)))
    for number in range(30):
        await thread.append(
            make_user_message(make_labeled_text(f"u{number}")),
            make_tool_calls("c"),
            make_tool_result("c", make_labeled_text(f"r{number}", 150)),
        )
        await compactor.context(thread)
    assert summarize.seen[:4] == ["u0", "r0", "u1", "r1"]
    assert not any("cleared" in request.prompt for request in summarize.requests)


@pytest.mark.parametrize(
    "corrupt_value", ["{broken", '"text"', '[{"format": 99}]', '[{"format": 1, "covered": "x"}]']
)
async def test_unreadable_checkpoint_is_replaced(thread, make_compactor, sql, corrupt_value):
    await thread.append(*make_turns(12))
    await make_compactor().context(thread)
    sql("UPDATE threadstore_metadata SET value = ?", corrupt_value)
    assert (await make_compactor().context(thread)).compaction
    assert (await make_compactor().context(thread)).from_checkpoint


@pytest.mark.parametrize(
    "replacement_messages", ["[broken", '[["note",null,false,1,7]]', '[["note",999,false,1,{}]]', "\ud83d"]
)
async def test_checkpoint_with_corrupt_replacement_messages_is_replaced(make_compactor, replacement_messages):
    metadata = DictMetadata()
    await make_compactor().fit(make_turns(12), metadata)
    [checkpoint], _ = metadata.values()
    checkpoint["head"] = replacement_messages
    assert (await make_compactor().fit(make_turns(12), metadata)).compaction
    assert (await make_compactor().fit(make_turns(12), metadata)).from_checkpoint


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": lambda messages, budget: messages[-4:]},
        {"strategy": evict_oldest(marker=lambda count: f"{count} gone")},
        {"estimate_tokens": lambda message: 100},
    ],
)
async def test_custom_callables_require_strategy_key_for_checkpoints(thread, caplog, options):
    await thread.append(*make_turns(12))
    stateless, keyed = Compactor(1000, **options), Compactor(1000, strategy_key="v1", **options)
    with caplog.at_level(logging.WARNING):
        reused = [
            (await compactor.context(thread)).from_checkpoint
            for compactor in (stateless, stateless, keyed, keyed)
        ]
    assert reused == [False, False, False, True]
    assert caplog.text.count("no strategy_key") == 1


@pytest.mark.parametrize(
    "strategy",
    [
        evict_oldest(),
        evict_oldest(marker="Some history is gone."),
        clear_tool_results(stub="gone"),
        summarize_oldest(lambda request: "all was well"),
        lambda messages, budget: messages[-3:],
        lambda messages, budget: [make_user_message("my own recap"), *messages[-3:]],
    ],
)
async def test_saving_compacted_view_is_rejected(thread, strategy):
    history = [
        message
        for index in range(8)
        for message in (
            make_user_message(f"ask {index}"),
            make_tool_calls("c"),
            make_tool_result("c", make_labeled_text(f"r{index}", 120)),
        )
    ]
    await thread.append(*history)
    view = await Compactor(1000, strategy, strategy_key="v1").context(thread)
    with pytest.raises(InvalidMessage, match="compacted view"):
        await thread.save([*view.messages, make_assistant_message("reply")])
    assert await load_transcript(thread) == history


async def test_message_that_quotes_marker_can_be_saved(thread):
    await thread.save([make_user_message("one"), make_assistant_message("two")])
    question = make_user_message('What does "[3 earlier messages were left out to save space.]" mean?')
    assert (await thread.save([make_user_message("one"), question])).inserted == 1


async def test_writes_during_summary_persist_and_edit_invalidates_checkpoint(store):
    for name, new_transcript in [
        ("append", [*make_turns(12), make_user_message("late")]),
        ("edit", [make_user_message("other"), *make_turns(12)[1:]]),
    ]:
        thread = store.thread(name)

        async def summarize_and_save(request, thread=thread, new_transcript=new_transcript):
            await thread.save(new_transcript)
            return "a summary"

        await thread.save(make_turns(12))
        compactor = Compactor(1000, summarize_oldest(summarize_and_save))
        await compactor.context(thread)
        assert await load_transcript(thread) == new_transcript
        view = await compactor.peek(thread)
        assert (view.from_checkpoint, view.messages[-1]) == (name == "append", new_transcript[-1])


async def test_no_checkpoint_is_saved_for_thread_deleted_during_summary(thread, sql):
    async def summarize_and_delete(request):
        await thread.delete()
        return "a summary"

    await thread.append(*make_turns(12))
    await Compactor(1000, summarize_oldest(summarize_and_delete)).context(thread)
    assert sql("SELECT count(*) FROM threadstore_metadata") == [(0,)]


async def test_context_does_not_read_messages_covered_by_checkpoint(thread, make_compactor, sql):
    await thread.append(*make_turns(40))
    first = await make_compactor().context(thread)
    sql("UPDATE threadstore_messages SET body = 'damaged' WHERE body LIKE ?", "%<a3>%")
    assert (await make_compactor().context(thread)).messages == first.messages


async def test_drafts_are_excluded_from_view(thread):
    await thread.append(make_user_message("hi"))
    await thread.draft("reply", make_assistant_message("hel"))
    assert (await Compactor(1000).context(thread)).messages == [make_user_message("hi")]


async def test_fit_stores_checkpoints_in_any_metadata_object(store, make_compactor, summarize):
    for metadata in (DictMetadata(), store.metadata):
        summarize.requests.clear()
        first, *_ = await asyncio.gather(
            *(make_compactor().fit(make_turns(12), metadata, "a") for _ in range(3))
        )
        second = await make_compactor().fit([*make_turns(12), make_user_message("more")], metadata, "a")
        assert (second.messages, len(summarize.requests)) == ([*first.messages, make_user_message("more")], 1)
        assert not (await make_compactor().fit(make_turns(12), metadata, "b")).from_checkpoint
    assert not any([(await make_compactor().fit(make_turns(12))).from_checkpoint for _ in range(2)])


async def test_fit_checkpoints_in_thread_metadata_are_deleted_with_thread(thread, make_compactor, sql):
    await make_compactor().fit(make_turns(12), thread.metadata)
    assert (await make_compactor().fit(make_turns(12), thread.metadata)).from_checkpoint
    await thread.delete()
    assert sql("SELECT count(*) FROM threadstore_metadata") == [(0,)]


async def test_saving_compacted_view_is_rejected_after_system_prompt_change(thread):
    compactor = Compactor(500, lambda messages, budget: messages[-4:], strategy_key="v1")
    for minute in range(2):
        await thread.save([make_system_message(f"It is 9:0{minute}."), *make_turns(12)])
        view = await compactor.context(thread)
    with pytest.raises(InvalidMessage, match="compacted view"):
        await thread.save([*view.messages, make_user_message("next")])


@pytest.mark.parametrize("use_erase", [False, True])
async def test_fit_stores_no_summary_after_concurrent_erase_or_delete(thread, sql, use_erase):
    first_id, *_ = (await thread.append(*make_turns(12))).ids

    async def summarize_and_remove(request):
        await (thread.erase(first_id) if use_erase else thread.delete())
        return "a secret"

    with pytest.raises(Conflict, match="deleted, or one of its messages erased"):
        await Compactor(1000, summarize_oldest(summarize_and_remove)).fit(make_turns(12), thread.metadata)
    assert "secret" not in str(sql("SELECT value FROM threadstore_metadata"))
    assert (await thread.info() is not None) == use_erase


@pytest.mark.parametrize("use_thread", [True, False])
async def test_transcript_restored_to_checkpoint_is_not_summarized_again(thread, summarize, use_thread):
    compactor, metadata, views = Compactor(1000, summarize_oldest(summarize)), DictMetadata(), []
    for messages in (make_turns(30), make_turns(2), make_turns(3), make_turns(30)):
        await thread.save(messages)
        views.append(await (compactor.context(thread) if use_thread else compactor.fit(messages, metadata)))
    assert len(summarize.seen) == len(set(summarize.seen))
    assert views[-1].messages == views[0].messages


async def test_dropped_thinking_stays_dropped_when_message_is_resent(make_compactor):
    thinking_message = make_assistant_message(
        [{"type": "thinking", "thinking": "hmm", "signature": "s"}, {"type": "text", "text": "Hi."}]
    )
    compactor, metadata = make_compactor(), DictMetadata()
    history = [*make_turns(12), make_user_message("go"), thinking_message, make_user_message("more")]
    first = await compactor.fit(history, metadata)
    await compactor.fit(history[:-2], metadata)
    assert (await compactor.fit(history, metadata)).messages == first.messages
