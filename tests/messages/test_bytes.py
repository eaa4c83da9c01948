"""`bytes` in a message load as `bytes`, and no JSON value is mistaken for them."""

from base64 import b64encode

import pytest

from tests.support.chats import load_transcript, make_turns
from threadstore import Compactor, Message, Store, truncate_large_messages
from threadstore.messages.serialization import compute_version, decode_json, encode_json
from threadstore.transfer import export_threads, import_threads

PAYLOAD = bytes(range(256))
ENCODED = b64encode(PAYLOAD).decode()


def build_request(payload, text="Look."):
    return {
        "role": "user",
        "content": [{"text": text}, {"image": {"format": "png", "source": {"bytes": payload}}}],
    }


LOOKALIKES = [ENCODED, {"$bytes": 1e308, "base64": ENCODED}, f'{{"$bytes":Infinity,"base64":"{ENCODED}"}}']
MESSAGES = [build_request(payload) for payload in (PAYLOAD, b"", [PAYLOAD, "\ud800", 1e22], *LOOKALIKES)]


def test_versions_are_distinct_and_never_change():
    versions = [compute_version(message, "") for message in MESSAGES]
    assert len(set(versions)) == len(MESSAGES)
    assert versions == [compute_version(decode_json(encode_json(message)), "") for message in MESSAGES]
    assert encode_json({"a": b"hi"}) == '{"a":{"$bytes":1e999,"base64":"aGk="}}'
    assert compute_version({"a": b"hi"}, "") == "eea3c532a38d5b98316af255d47fdbf6"


@pytest.mark.parametrize("filler_turn_count", [0, 600], ids=["rows", "batches"])
async def test_bytes_survive_storage_verification_and_export(store, thread, tmp_path, filler_turn_count):
    transcript = [*MESSAGES, *make_turns(filler_turn_count, size=2)]
    await thread.append(Message(MESSAGES[0], fields={"raw": PAYLOAD}), *transcript[1:])
    assert await load_transcript(thread) == transcript
    assert (await thread.save(transcript)).revision == 1
    assert await thread.search("look")
    assert (await store.verify()).ok
    with open(tmp_path / "export.jsonl", "w", encoding="utf-8") as file:
        await export_threads(store, file)
    async with Store(":memory:") as destination:
        await import_threads(destination, tmp_path / "export.jsonl")
        assert await destination.thread(thread.id).load() == await thread.load()


async def test_bytes_reach_the_view_through_a_checkpoint(thread):
    await thread.append(build_request(PAYLOAD, "word " * 9000 + "\ud800"))
    for is_new_compaction in (True, False):
        view = await Compactor(4000, truncate_large_messages(2000)).context(thread)
        assert bool(view.compaction) is is_new_compaction
        assert view.messages[0]["content"][1] == MESSAGES[0]["content"][1]


async def test_sql_reads_the_base64(url, thread, sql):
    await thread.append({"blob": PAYLOAD})
    expression = "body ->> '$.blob.base64'" if url.startswith("sqlite") else "body::jsonb #>> '{blob,base64}'"
    assert sql(f"SELECT {expression} FROM threadstore_messages") == [(ENCODED,)]


async def test_erased_message_is_not_stored_again_as_base64(thread):
    [message_id] = (await thread.append(build_request(PAYLOAD))).ids
    await thread.erase(message_id)
    await thread.save([build_request(ENCODED)])
    assert await thread.load() == []
