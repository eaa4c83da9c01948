"""The order and scores of hits."""

import itertools
import random

import pytest

from tests.storage.search.helpers import append_texts, make_filler_messages, search_ids
from tests.support.chats import make_assistant_message, make_user_message
from threadstore import Message
from threadstore.storage.search.ranking import _sort_lazily
from threadstore.storage.search.segments import TermHashCache


def test_lazy_sorting_equals_a_full_sort():
    rng, boosts = random.Random(2), [0.0, 0.5, 1.0]
    sums = [0] * 100 + rng.choices(range(5), k=300)
    flags = bytes(rng.choices(range(3), k=len(sums)))
    scores = [(sums[index] * boosts[flag], index) for index, flag in enumerate(flags)]
    expected = sorted((item for item in scores if item[0]), reverse=True)
    assert list(_sort_lazily(sums, flags, boosts)) == expected


async def test_rare_terms_rank_higher_and_context_alone_is_not_a_hit(thread):
    await append_texts(
        thread, **{f"m{index}": "my order" for index in range(20)}, rare="my zebra", near="Nice!"
    )
    ids = await search_ids(thread, "Where is the order with a zebra?", limit=50)
    assert (ids[0], len(ids)) == ("rare", 21)
    assert len(await search_ids(thread, "my", limit=50)) == 21


async def test_a_reply_scores_for_the_terms_of_its_question(thread):
    await thread.append(
        make_user_message("What is your puppy called?"),
        Message(make_assistant_message("His name is Rex."), "reply"),
    )
    await thread.append(
        *make_filler_messages(20),
        Message(make_user_message("My name is Jo."), "other"),
        *make_filler_messages(20),
    )
    ids = await search_ids(thread, "puppy name")
    assert ids.index("reply") < ids.index("other")


async def test_adjacent_terms_rank_higher(thread):
    await append_texts(thread, near="a support group met on our street")
    await thread.append(*make_filler_messages(10))
    await append_texts(thread, far="support met on our street a group")
    assert await search_ids(thread, "support group") == ["near", "far"]


@pytest.mark.parametrize("name_source", ["field", "label"])
async def test_messages_of_a_named_speaker_rank_higher(thread, name_source):
    def make_message(name, text):
        factory = make_user_message if name == "Ana" else make_assistant_message
        if name_source == "field":
            return {**factory(text), "name": name}
        return factory(f"{name}: {text}")

    greetings = [make_message(name, "Hello, friend.") for name in ["Ana", "Ben"] * 10]
    targets = [Message(make_message(name, "I paint lakes."), name) for name in ("Ana", "Ben")]
    await thread.append(*greetings, targets[0], *greetings, targets[1], *greetings)
    assert await search_ids(thread, "What does Ana paint?", limit=1) == ["Ana"]
    assert await search_ids(thread, "What does Ben paint?", limit=1) == ["Ben"]


async def test_context_scores_do_not_cross_threads(store):
    for id, text in {"a": "lamp", "b": "walrus", "c": "lamp", "d": "lamp"}.items():
        await append_texts(store.thread(id), **{id: text})
    top_hit, *other_hits = await store.search("walrus lamp")
    assert (top_hit.thread, len(other_hits), len({hit.score for hit in other_hits})) == ("b", 3, 1)


async def test_a_hash_collision_is_not_a_hit_and_adds_no_score(thread):
    term_codes, words_by_code = TermHashCache(), {}
    word = next(
        candidate
        for index in itertools.count()
        if words_by_code.setdefault(term_codes[candidate := f"w{index}"], candidate) != candidate
    )
    await append_texts(thread, collision=f"{words_by_code[term_codes[word]]} lamp")
    await thread.append(
        *make_filler_messages(10), Message(make_user_message("red lamp"), "plain"), *make_filler_messages(10)
    )
    assert await search_ids(thread, word) == []
    collision, control = await thread.search(f"{word} lamp")
    assert collision.score == pytest.approx(control.score, rel=1e-4)


async def test_hits_do_not_depend_on_the_scoring_batch_size(store, monkeypatch):
    rng, vocabulary = random.Random(5), [f"w{index}" for index in range(25)]
    for number in range(30):
        texts = {
            f"m{index}": " ".join(
                rng.choices(["Ana:", "Ben:"]) + rng.choices(vocabulary, k=rng.randint(1, 12))
            )
            + rng.choice(["", "?", " yesterday"])
            for index in range(rng.randint(1, 6))
        }
        await append_texts(store.thread(str(number)), **texts)
    queries = ["w1", "w2 w3", "When did Ana w4?", '"w5 w6" w7', "Ben w8 w9 w10"]
    single_batch_hits = [await store.search(query, limit=3) for query in queries]
    monkeypatch.setattr("threadstore.storage.search.retrieval._SEGMENTS_PER_READ", 7)
    for query, expected in zip(queries, single_batch_hits, strict=True):
        hits = await store.search(query, limit=3)
        assert [hit.message for hit in hits] == [hit.message for hit in expected] != []
        assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], rel=1e-4)


async def test_a_short_statement_outranks_long_replies_that_mention_its_words(thread):
    rng = random.Random(1)

    def make_long_reply(*words):
        filler = [f"filler{rng.randrange(500)}" for _ in range(300)]
        return make_assistant_message(" ".join(rng.sample([*filler, *words], len(filler) + len(words))))

    for index in range(20):
        await thread.append(
            make_user_message(f"Go on to part {index}."), make_long_reply(*["grocery", "budget"] * 2)
        )
        if index == 7:
            await append_texts(thread, fact="We agreed on a budget of 420 euros for groceries.")
    await thread.append(Message(make_long_reply("ORD-7731"), "order"))
    assert await search_ids(thread, "What is our grocery budget?", limit=1) == ["fact"]
    assert await search_ids(thread, "Which part has ORD-7731?", limit=1) == ["order"]


async def test_each_word_of_a_long_query_is_found(store, thread):
    texts = {f"m{index}": f"Restock sku{index:04}." for index in range(150)}
    await append_texts(thread, **texts, both="sku0003 sku0140")
    for scope in (thread, store):
        ids = await search_ids(scope, " ".join(f"sku{index:04}" for index in range(200)), limit=999)
        assert (ids[0], set(ids[1:])) == ("both", set(texts))
