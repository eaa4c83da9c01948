import gzip
import io
import json
import zipfile

import pytest

from tests.support.chats import make_turns
from threadstore import InvalidArgument, InvalidMessage
from threadstore.transfer import files, import_threads


def encode_conversations(*ids):
    return json.dumps([{"id": id, "messages": make_turns(1)} for id in ids])


def build_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


async def test_zip_shards_are_read_past_a_damaged_one(store, write_input_file):
    members = {
        "export/user.json": "{}",
        "export/shared_conversations.json": encode_conversations("shared"),
        "export/conversations-000.json": encode_conversations("a", "b"),
        "export/conversations-001.json": encode_conversations("corrupt"),
        "export/conversations-002.json": encode_conversations("c"),
    }
    content = build_zip(members, zipfile.ZIP_STORED).replace(b"corrupt", b"CORRUPT")
    result = await import_threads(store, write_input_file(content, name="download"), raise_on_skip=False)
    assert {info.id for info in await store.threads()} == {"a", "b", "c"}
    [reason] = result.skip_reasons
    assert "download/export/conversations-001.json is damaged" in reason


async def test_gzip_is_read_and_named_like_its_content(store, write_input_file):
    await import_threads(
        store, write_input_file(gzip.compress(json.dumps(make_turns(1)).encode()), name="a.json.gz")
    )
    assert [info.id for info in await store.threads()] == ["a"]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (gzip.compress(encode_conversations("a").encode())[:-12], "damaged or unreadable"),
        (build_zip({"conversations.json": "[]"})[:-30], "incomplete zip"),
        (build_zip({"chat.html": ""}), "no .json or .jsonl file"),
    ],
    ids=["gzip", "zip", "no_json"],
)
async def test_unusable_archive_is_reported(store, write_input_file, content, expected_error):
    with pytest.raises(InvalidMessage, match=expected_error):
        await import_threads(store, write_input_file(content))


@pytest.mark.parametrize("ending", ["", '{"id": "c", "mess'])
async def test_truncated_gzip_keeps_the_conversations_before_the_cut(store, write_input_file, ending):
    lines = [json.dumps({"id": id, "messages": make_turns(1)}) for id in "ab"]
    content = gzip.compress("\n".join([*lines, ending]).encode())[:-8]
    with pytest.raises(InvalidMessage, match="damaged or unreadable"):
        await import_threads(store, write_input_file(content))
    assert sorted(info.id for info in await store.threads()) == ["a", "b"]


@pytest.mark.parametrize("compress", [gzip.compress, lambda content: build_zip({"a.json": content})])
@pytest.mark.parametrize("limit_name", ["_UNCHECKED_BYTES", "MAX_EXPANDED_BYTES"])
async def test_archive_that_expands_past_the_limit_is_refused(
    store, write_input_file, monkeypatch, compress, limit_name
):
    path = write_input_file(compress(b" " * 2**21 + encode_conversations("a").encode()))
    with monkeypatch.context() as patch:
        patch.setattr(files, limit_name, 2**20)
        with pytest.raises(InvalidArgument, match="The limit is 500 times"):
            await import_threads(store, path)
    assert (await import_threads(store, path)).threads == 1
