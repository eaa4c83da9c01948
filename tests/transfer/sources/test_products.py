import html
import json

import pytest

from tests.transfer.sources.helpers import (
    TREE,
    build_chatgpt,
    build_claude_ai,
    build_claude_code,
    build_librechat,
    build_open_webui,
    load_passages,
)
from threadstore.transfer import import_threads

EXCHANGE = [("q", None, "user", "Weather?"), ("a", "q", "assistant", "Dry.")]
TOOL_USE_PASSAGES = [
    ("text", "Weather?"),
    ("text", "Checking."),
    ("call", '{"city":"Oslo"}'),
    ("result", "0 mm"),
    ("text", "Dry."),
]


@pytest.fixture
def import_thread(store, write_input_file):
    async def import_records(*records):
        await import_threads(store, write_input_file(*records))
        return store.thread("c")

    return import_records


@pytest.mark.parametrize(
    ("reply", "expected_text"),
    [
        ("\ue203Dry.\ue204 \ue200cite\ue202turn0search3\ue202turn0news1\ue201 Cold.\ue206", "Dry. Cold."),
        ('In \ue200entity\ue202["city","Oslo","capital"]\ue201, dry.', "In Oslo, dry."),
        ("Dry【12:3†source】, 【注】 cold.", "Dry, 【注】 cold."),
        ("Dry. \ue200cite\ue202turn0sea", "Dry."),
    ],
)
async def test_chatgpt_markup_is_kept_only_in_fields(import_thread, reply, expected_text):
    thread = await import_thread(build_chatgpt([EXCHANGE[0], ("a", "q", "assistant", reply)]))
    _, answer = await thread.load()
    assert answer.data == {"role": "assistant", "content": expected_text}
    assert answer.fields["chatgpt"]["content"]["parts"] == [reply]


async def test_chatgpt_hidden_messages_are_kept_with_the_next_message(import_thread, store, export_to_string):
    nodes = [("s", None, "system", "Profile"), ("q", "s", "user", ""), ("t", "q", "assistant", "")]
    nodes += [("a", "t", "assistant", "A cat."), ("e", "a", "system", "")]
    image = {"content_type": "image_asset_pointer", "asset_pointer": "file-1"}
    conversation = build_chatgpt(
        nodes,
        s={"metadata": {"is_visually_hidden_from_conversation": True}},
        q={"content": {"content_type": "multimodal_text", "parts": [image, "What is it?"]}},
        t={"content": {"content_type": "reasoning_recap", "content": "Whiskers"}},
    )
    thread = await import_thread(conversation)
    assert await load_passages(thread) == [("text", "[image: file-1]\nWhat is it?"), ("text", "A cat.")]
    originals = [[conversation["mapping"][id]["message"] for id in ids] for ids in ("s", "te")]
    assert [message.fields["hidden"] for message in await thread.load()] == originals
    await thread.erase("a")
    assert "Whiskers" not in await export_to_string(store)


def build_claude_ai_tool_use():
    content = [
        {"type": "thinking", "thinking": "Pondering"},
        {"type": "text", "text": "<antThinking>Pondering</antThinking>\nChecking."},
        {"type": "tool_use", "name": "web:rain", "input": {"city": "Oslo"}},
        {"type": "tool_result", "name": "web:rain", "content": [{"type": "text", "text": "0 mm"}]},
        {"type": "text", "text": "Dry."},
        {"type": "tool_use", "name": "interrupted", "input": {}},
    ]
    return build_claude_ai(EXCHANGE, a={"content": content, "text": "Pondering Checking. 0 mm Dry."})


def build_librechat_tool_use():
    content = [
        {"type": "think", "think": "Pondering"},
        {"type": "text", "text": {"value": "Checking."}},
        {"type": "tool_call", "tool_call": {"name": "rain", "args": '{"city":"Oslo"}', "output": "0 mm"}},
        None,
        {"type": "text", "text": "Dry."},
    ]
    return build_librechat(EXCHANGE, a={"content": content, "text": ""})


def build_open_webui_markup():
    arguments, result = (html.escape(json.dumps(value)) for value in ('{"city":"Oslo"}', "0 mm"))
    content = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n'
        "> Pondering\n</details>\nChecking.\n"
        f'<details type="tool_calls" done="true" id="1" name="rain" '
        f'arguments="{arguments}" result="{result}">\n'
        "<summary>Tool Executed</summary>\n</details>\nDry."
    )
    return build_open_webui(EXCHANGE, a={"content": content})


def build_open_webui_output():
    output = [
        {"type": "reasoning", "content": [{"text": "Pondering"}]},
        {"type": "message", "content": [{"text": "Checking."}]},
        {"type": "function_call", "call_id": "1", "name": "rain", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call_output", "call_id": "1", "output": [{"text": "0 mm"}]},
        {"type": "message", "content": [{"text": "Dry."}]},
    ]
    return build_open_webui(EXCHANGE, a={"content": "", "output": output})


@pytest.mark.parametrize(
    "build_export",
    [build_claude_ai_tool_use, build_librechat_tool_use, build_open_webui_markup, build_open_webui_output],
)
async def test_tool_use_is_split_and_reasoning_is_hidden(
    import_thread, store, export_to_string, build_export
):
    thread = await import_thread(build_export())
    assert await load_passages(thread) == TOOL_USE_PASSAGES
    await thread.erase("a/1")
    exported = await export_to_string(store)
    assert "Pondering" in exported
    assert "0 mm" not in exported


async def test_claude_ai_export_without_parents_or_blocks_is_linear(import_thread):
    old_keys = {"parent_message_uuid": None, "content": None}
    attachments = [{"file_name": "log.txt", "extracted_content": "No rain"}]
    files = [{"file_name": "log.txt"}, {"file_name": "sky.png"}]
    export = build_claude_ai(EXCHANGE, q=old_keys | {"attachments": attachments, "files": files}, a=old_keys)
    assert await load_passages(await import_thread(export)) == [
        ("text", "[file: sky.png]\n\n[file: log.txt]\nNo rain\n\nWeather?"),
        ("text", "Dry."),
    ]


async def test_open_webui_follows_current_id_and_keeps_literal_markup(import_thread):
    text = "Use <details><summary>More</summary></details> and <think>tags</think>.\n"
    export = build_open_webui(leaf_id="a1-old", **{"a1-old": {"content": text}})
    thread = await import_thread(export["chat"] | {"id": "c"})
    assert await load_passages(thread) == [("text", TREE[0][3]), ("text", text)]


async def test_sharegpt_calls_are_paired_with_their_results(import_thread):
    turns = [
        ("human", "Weather?"),
        ("gpt", "Checking."),
        ("function_call", '{"name": "rain", "arguments": {"city": "Oslo"}}'),
        ("observation", "0 mm"),
        ("gpt", "Dry."),
    ]
    conversations = [{"from": speaker, "value": text} for speaker, text in turns]
    thread = await import_thread(
        [{"id": "c", "system": "Be brief.", "tools": "[]", "conversations": conversations}]
    )
    assert await load_passages(thread) == [("text", "Be brief."), *TOOL_USE_PASSAGES]
    assert (await thread.info()).fields == {"sharegpt": {"tools": "[]"}}


async def test_claude_code_parallel_calls_and_compaction_form_one_path(import_thread):
    def build_reply(call_id):
        call = {"type": "tool_use", "id": call_id, "name": "Read", "input": {}}
        return {"message": {"id": "msg", "role": "assistant", "content": [call]}}

    def build_result(call_id, output):
        return [{"type": "tool_result", "tool_use_id": call_id, "content": output}]

    nodes = [
        ("meta", None, "user", "Caveat"),
        (
            "q",
            "meta",
            "user",
            "<command-message>running</command-message>\n<command-name>/init</command-name>",
        ),
        ("call1", "q", "assistant", ""),
        ("call2", "call1", "assistant", ""),
        ("result2", "call2", "user", build_result("t2", "two")),
        ("result1", "call1", "user", build_result("t1", "one\n<system-reminder>Careful</system-reminder>")),
        ("boundary", None, "system", ""),
        ("summary", "boundary", "user", "This session is being continued"),
        ("a", "summary", "assistant", "Done."),
        ("side", None, "user", "Sub-agent task"),
    ]
    records = build_claude_code(
        nodes,
        meta={"isMeta": True, "sessionId": "earlier"},
        call1=build_reply("t1"),
        call2=build_reply("t2"),
        boundary={"logicalParentUuid": "result1"},
        summary={"isCompactSummary": True},
        side={"isSidechain": True},
    )
    thread = await import_thread(*records, {"type": "custom-title", "customTitle": "Init", "sessionId": "c"})
    assert await load_passages(thread, "anthropic") == [
        ("text", "/init"),
        *[("call", "{}")] * 2,
        ("result", "two"),
        ("result", "one"),
        ("text", "Done."),
    ]
    _, _, results, answer = await thread.load()
    assert results.fields["claude_code"][1] == records[5]
    assert (answer.fields["hidden"], answer.fields["imported_summaries"]) == ([records[6]], [records[7]])
    assert [message.id for message in await thread.list_siblings("q")] == ["q", "side"]
    assert (await thread.info()).title == "Init"


async def test_claude_code_directory_has_titles_from_other_files(store, write_input_file, tmp_path):
    (tmp_path / "project").mkdir()
    write_input_file(*build_claude_code(EXCHANGE), name="project/a.jsonl")
    write_input_file({"type": "summary", "summary": "Rain", "leafUuid": "a"}, name="project/b.jsonl")
    write_input_file("", name="project/empty.jsonl")
    write_input_file({"agentType": "Explore"}, name="project/agent-7.meta.json")
    agent_keys = {"isSidechain": True, "agentId": "7"}
    write_input_file(*build_claude_code(TREE[:1], q1=agent_keys), name="project/agent-7.jsonl")
    await import_threads(store, tmp_path / "project")
    assert {info.id: info.title for info in await store.threads()} == {"c": "Rain", "c/agent-7": None}


@pytest.mark.parametrize(("line_index", "expected_count"), [(2, 0), (6, 1)])
async def test_claude_code_session_is_skipped_if_a_parent_is_unreadable(
    store, write_input_file, line_index, expected_count
):
    lines = [json.dumps(record) for record in build_claude_code()]
    lines[line_index] = lines[line_index][:-9]
    result = await import_threads(store, write_input_file("\n".join(lines)), raise_on_skip=False)
    assert result.threads == expected_count
    assert f"line {line_index + 1}:" in result.skip_reasons[0]


async def test_log_that_only_resembles_claude_code_is_reported(store, write_input_file):
    path = write_input_file({"sessionId": "s", "type": "user", "message": "Hello"})
    result = await import_threads(store, path, raise_on_skip=False)
    assert (result.threads, result.skipped) == (0, 1)
    assert "no 'uuid'" in result.skip_reasons[0]
