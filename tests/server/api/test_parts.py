"""The routes that send display parts."""

import json

from tests.support.chats import make_tool_calls, make_tool_result, make_turns, make_user_message
from threadstore import Message

PATH = "/threads/support-42"


async def test_parts_are_truncated_and_results_have_the_name_of_an_earlier_call(api, thread):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    await thread.append(make_tool_calls("c", name="read"), make_tool_result("c", "0123456789"))
    await thread.append(Message(make_user_message([image]), "m"))
    await thread.draft("d", make_user_message("Half"))
    window = (await api.get(f"{PATH}/parts?limit=2&max_characters=4")).json()
    assert (window["start"], window["count"]) == (1, 3)
    [result], [media] = (message["parts"] for message in window["messages"])
    assert (result["name"], result["text"], result["omitted_count"]) == ("read", "0123", 6)
    assert (media["url"], media["omitted_count"]) == ("", 26)
    assert [(draft["id"], draft["parent_id"]) for draft in window["drafts"]] == [("d", "m")]
    [message] = (await api.get(f"{PATH}/parts?limit=1&around=m")).json()["messages"]
    assert (message["index"], message["parts"][0]["url"]) == (2, image["image_url"]["url"])


async def test_view_parts_report_the_budget_and_the_cut(api, thread, compactor):
    await thread.append(*make_turns(20))
    view = (await api.get(f"{PATH}/view/parts?limit=2&start=3")).json()
    assert (view["is_over_budget"], view["cut_index"]) == (True, 0)
    assert [message["index"] for message in view["messages"]] == [3, 4]
    await compactor.context(thread)
    view = (await api.get(f"{PATH}/view/parts?last=true")).json()
    assert (view["is_over_budget"], view["cut_index"]) == (False, view["spans"][-1]["start"])
    assert view["messages"][0]["index"] is None


async def test_view_size_and_budget_have_the_same_unit_after_calibration(api, thread, compactor):
    await thread.append(*make_turns(5))
    view = await compactor.context(thread, model="m")
    await compactor.report_usage(view, view.tokens * 3 // 2)
    calibrated = (await api.get(f"{PATH}/view/parts?model=m")).json()
    assert calibrated["tokens"] == view.tokens
    assert calibrated["budget"] < view.budget


async def test_run_parts_are_assembled_from_chunks_and_ignore_other_events(api, thread):
    async def emit_chunks(run):
        await run.emit_event("progress")
        for text, is_thought in (("Hm.", True), ("Hel", False), ("lo", False)):
            content = {"role": "model", "parts": [{"text": text, "thought": is_thought}]}
            await run.emit_event({"candidates": [{"content": content}]})

    run = await thread.start_run(emit_chunks, make_user_message("Hi"))
    lines = (await api.get(f"{PATH}/runs/{run.id}/parts")).text.splitlines()
    *_, snapshot, ending = (json.loads(line[5:]) for line in lines if line.startswith("data:"))
    assert [(part["kind"], part["text"]) for part in snapshot["parts"]] == [
        ("reasoning", "Hm."),
        ("text", "Hello"),
    ]
    assert ending["status"] == "completed"
