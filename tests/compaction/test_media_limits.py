"""`max_bytes` and `max_media_count`, configured or learned from a refusal."""

import json
from itertools import pairwise

import pytest

from tests.support.chats import ScriptedSummarizer, make_turns, make_user_message
from tests.support.media import make_data_url, make_messages_by_format, make_photo, make_photo_message
from threadstore import Compactor, ContextTooLarge, InvalidArgument, Message, passages, summarize_oldest
from threadstore.compaction.overflow import MediaRefusal, classify_overflow, parse_media_refusal

REPLY = {"role": "assistant", "content": "A cat."}


def count_bytes(messages):
    return len(json.dumps(messages, ensure_ascii=False, separators=(",", ":")).encode())


def list_photo_seeds(messages):
    text = json.dumps(messages)
    return [seed for seed in range(20) if make_data_url(make_photo(seed)) in text]


def make_photo_turns(count):
    return [message for seed in range(count) for message in (make_photo_message(make_photo(seed)), REPLY)]


@pytest.mark.parametrize("limit", [{"max_media_count": 6}, {"max_bytes": 55_000}])
async def test_oldest_media_is_replaced_in_batches(thread, limit):
    summarizer, views = ScriptedSummarizer(), []
    compactor = Compactor(100_000, summarize_oldest(summarizer), **limit)
    for seed in range(16):
        await thread.append(make_photo_message(make_photo(seed)))
        views.append((await compactor.context(thread)).messages)
        await thread.append(REPLY)

        seeds = list_photo_seeds(views[-1])
        assert seeds == list(range(seeds[0], seed + 1))
        assert (len(seeds) <= 6, len(views[-1])) == (True, 2 * seed + 1)
        assert count_bytes(views[-1]) <= limit.get("max_bytes", 10**6)

    assert 1 <= sum(view[: len(previous)] != previous for previous, view in pairwise(views)) <= 3
    assert summarizer.requests == []
    other_process = Compactor(100_000, summarize_oldest(summarizer), **limit)
    assert (await other_process.context(thread)).messages == [*views[-1], REPLY]
    unlimited = Compactor(100_000, summarize_oldest(summarizer))
    assert (await unlimited.context(thread)).messages == make_photo_turns(16)


async def test_limit_applies_in_every_format():
    for name, message in make_messages_by_format(make_photo(1)).items():
        if name in ("anthropic_result", "responses_generation"):
            continue  # These are not requests.
        view = await Compactor(None, max_media_count=2).fit([message] * 5)
        kinds = [passage.kind for data in view.messages for passage in passages(data)]
        assert (kinds.count("media"), kinds[-1]) == (1, "media"), name


async def test_request_over_limit_keeps_its_last_media():
    compactor = Compactor(None, max_media_count=2)

    view = await compactor.fit([make_photo_message(*map(make_photo, range(5)))])
    assert list_photo_seeds(view.messages) == [3, 4]
    view = await compactor.fit([{"role": "user", "content": "Compare.", "images": ["AA", "BB", "CC"]}])
    [message] = view.messages
    assert (message["images"], message["content"].count("left out")) == (["BB", "CC"], 1)


async def test_text_over_max_bytes_is_compacted_before_latest_media(thread):
    await thread.append(
        *[make_user_message("Grüße aus Köln. " * 50), REPLY] * 40, make_photo_message(make_photo(1))
    )

    view = await Compactor(None, max_bytes=20_000).context(thread)

    assert 10_000 < count_bytes(view.messages) <= 20_000
    assert list_photo_seeds(view.messages) == [1]


async def test_pinned_media_and_veto_raise(thread):
    await thread.append(*(Message(data, pinned=True) for data in make_photo_turns(2)))

    for limit in ({"max_media_count": 1}, {"max_bytes": 10_000}):
        with pytest.raises(ContextTooLarge, match=r"max_bytes=.*unpin"):
            await Compactor(100_000, **limit).context(thread)
    with pytest.raises(ContextTooLarge, match="vetoed"):
        await Compactor(100_000, max_media_count=1, before_compact=lambda _: False).context(thread)
    with pytest.raises(InvalidArgument, match="max_bytes"):
        Compactor(100_000, max_bytes=0)


async def test_checkpoint_without_limits_stays_valid(thread):
    summarizer = ScriptedSummarizer()
    await thread.append(*make_turns(60))
    expected = await Compactor(1000, summarize_oldest(summarizer)).context(thread)
    summarizer.requests.clear()

    view = await Compactor(1000, summarize_oldest(summarizer), max_bytes=10**6).context(thread)

    assert (view.messages, view.from_checkpoint, summarizer.requests) == (expected.messages, True, [])


@pytest.mark.parametrize(
    "error_text",
    ["too many images and documents: 9 + 0 > 6", "Error code: 413 - Request exceeds the maximum size"],
)
async def test_limit_is_learned_from_refusal(thread, error_text):
    refusals = []

    def send_request(messages):
        if len(seeds := list_photo_seeds(messages)) > 6:
            refusals.append(seeds)
            raise RuntimeError(error_text)
        return seeds

    await thread.append(*make_photo_turns(8))
    for seed in range(8, 20):
        await thread.append(make_photo_message(make_photo(seed)))
        assert (await Compactor(100_000).call(thread, send_request))[-1] == seed
        await thread.append(REPLY)

    assert len(refusals) == 1
    assert len((await Compactor(100_000).context(thread)).messages) == 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Too much media: 0 document pages + 107 images > 100", ("media", 100)),
        ("messages: too many images: image_count > 20", ("media", 20)),
        ("Too many images in request. Max is 10.", ("media", 10)),
        ("Request contains 52 images, exceeding the maximum of 50 allowed per request", ("media", 50)),
        ("Request payload size exceeds the limit: 20971520 bytes.", ("bytes", 20971520)),
        ("Request entity too large", ("bytes", None)),
        ("prompt is too long: 210000 tokens > 200000 maximum", None),
    ],
)
def test_refusal_is_parsed(text, expected):
    assert classify_overflow(RuntimeError(text)) is not None
    assert parse_media_refusal(RuntimeError(text)) == (expected and MediaRefusal(*expected))
