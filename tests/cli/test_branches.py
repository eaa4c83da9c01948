"""Branches in each command, in text and as JSON."""

import json

from tests.support.chats import make_assistant_message
from tests.support.sample_trees import build_small_tree, make_message
from threadstore import Message


def list_labels(output):
    """Return what follows the role and time in each message header of `show`."""
    return [line.split("  ", 2)[2] for line in output.splitlines() if line and not line.startswith(" ")]


async def test_show_marks_branch_points_and_prints_any_path(run_with_database, thread):
    await build_small_tree(thread)
    await thread.create_branch(make_message("a3"), parent_id="q1", activate=False)

    async def show_labels(*options):
        return list_labels((await run_with_database("show", thread.id, *options)).stdout)

    assert await show_labels() == ["q1", "a2  2/3 (others: 'a1', 'a3')", "q3"]
    assert await show_labels("--leaf", "q2") == [
        "q1",
        "a1  inactive  1/3 (others: 'a2', 'a3')",
        "q2  inactive",
    ]
    assert await show_labels("--leaf", "a2", "--last", 1) == ["a2  2/3 (others: 'a1', 'a3')"]
    assert await show_labels("--leaves") == ["q2  inactive", "a3  inactive"]
    assert await show_labels("--at", 1) == ["q1", "a1", "q2"]
    path = await run_with_database("show", thread.id, "--leaf", "a3", "--json")
    assert [(item["id"], item["is_active"], item["sibling_ids"]) for item in path] == [
        ("q1", True, ["q1"]),
        ("a3", False, ["a1", "a2", "a3"]),
    ]
    for options, error in [
        (["x"], "no message 'x'"),
        (["q2", "--at", 1], "--at 1"),
        (["q2", "--view"], "--view"),
    ]:
        assert error in (await run_with_database("show", thread.id, "--leaf", *options, exit_code=1)).stderr
    assert await thread.revision() == 3


async def test_ids_and_text_of_branches_are_escaped(run_with_database, thread):
    unsafe_id, image = "[red]a\u202e1", {"role": "user", "parts": [{"inline_data": {"data": b"hi"}}]}
    await thread.append(make_message("q1"), Message(make_assistant_message("walrus\x1b[2J"), unsafe_id))
    await thread.append(Message(image, "image"))
    await thread.create_branch(make_message("a2"), parent_id="q1")
    for arguments in (
        ["show", thread.id],
        ["show", thread.id, "--leaf", "image"],
        ["search", "walrus", "--include-branches"],
        ["export"],
    ):
        output = (await run_with_database(*arguments)).stdout
        assert "[red]a\\u202e1" in output
        assert not {"\x1b", "\u202e"} & set(output)
    path = await run_with_database("show", thread.id, "--leaf", "image", "--json")
    assert path[-1]["data"]["parts"] == [{"inline_data": {"data": "aGk="}}]


async def test_log_stats_search_and_verify_count_branches(run_with_database, thread):
    await build_small_tree(thread)
    header, latest, _ = (await run_with_database("log", thread.id)).stdout.splitlines()
    assert (header.split()[-1], latest.split()[-1]) == ("Deactivated", "2")
    assert (await run_with_database("log", thread.id, "--json"))[0]["deactivated"] == 2
    header, counts = (await run_with_database("stats")).stdout.splitlines()
    assert header.endswith("Branches  Inactive messages  Owner")
    assert counts.split()[-3:-1] == ["1", "2"]
    assert (await run_with_database("stats", "--json"))["inactive_messages"] == 2
    assert "3 messages (plus 2 inactive)" in (await run_with_database("verify")).stdout
    assert (await run_with_database("verify", "--json"))["inactive_messages"] == 2

    assert await run_with_database("search", "q2", "--json") == []
    for scope in ([], ["--thread", thread.id]):
        [hit] = await run_with_database("search", "q2", "--include-branches", "--json", *scope)
        assert (hit["message"]["id"], hit["is_active"]) == ("q2", False)
    assert "q2  inactive\n" in (await run_with_database("search", "q2", "--include-branches")).stdout


async def test_pruned_branches_can_be_restored_from_an_export(run_with_database, thread):
    await build_small_tree(thread)
    assert "3 messages (plus 2 inactive)" in (await run_with_database("export", "-o", "backup.jsonl")).stdout
    await run_with_database("prune", "--branches-older-than", "0s", input="n\n", exit_code=1)
    assert "and 0 inactive" in (await run_with_database("prune", "--branches-older-than", "1d", "-y")).stdout
    pruned = await run_with_database("prune", "--branches-older-than", "0s", "-y", "--json")
    assert pruned == {"threads": 0, "versions": 0, "inactive_messages": 2}
    assert await thread.list_branch_points() == {}
    await thread.delete()
    assert "3 messages (plus 2 inactive)" in (await run_with_database("import", "backup.jsonl")).stdout
    assert await thread.list_branch_points() == {"a2": ["a1", "a2"]}


async def test_erase_reaches_the_fork_of_a_deleted_thread(run_with_database, thread):
    fork = await (await build_small_tree(thread)).fork("fork", at="q2")
    await thread.delete()
    await run_with_database("delete", thread.id, "--message", "a1", "-y")
    assert [message.id for message in await fork.load()] == ["q1", "q2"]
    result = await run_with_database("delete", "typo", "--message", "q1", "-y", exit_code=1)
    assert "no thread 'typo'" in result.stderr


async def test_replay_leaves_a_thread_whose_missing_message_is_inactive(run_with_database, thread):
    messages = [{**make_message(message_id).data, "id": message_id} for message_id in ("q1", "a1", "q2")]
    await thread.append(messages[0])
    await thread.create_branch(messages[1], parent_id="q1", activate=False)
    conversation = json.dumps({"id": thread.id, "messages": messages})
    result = await run_with_database("replay", "-", input=conversation, exit_code=1)
    assert ("not modified" in result.stderr, await thread.revision()) == (True, 2)
