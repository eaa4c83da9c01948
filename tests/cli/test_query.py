from tests.support.chats import make_assistant_message, make_turns, make_user_message
from threadstore import Compactor


async def test_threads_are_listed_by_update_time_and_owner(run_with_database, store):
    for id in "abc":
        await store.thread(id).append(make_user_message(id))
    await store.scoped("ann").thread("hers").append(*make_turns(1))
    first_page = await run_with_database("threads", "--json", "-n", 2)
    second_page = await run_with_database("threads", "--json", "--cursor", first_page["next"])
    assert [info["id"] for info in first_page["items"] + second_page["items"]] == ["c", "b", "a"]
    assert "hers" in (await run_with_database("threads", "--owner", "ann")).stdout
    assert "no thread 'hers'" in (await run_with_database("show", "hers", exit_code=1)).stderr
    stats = await run_with_database("stats", "--json")
    assert (stats["threads"], stats["messages"], stats["owners"]["ann"]["messages"]) == (4, 5, 2)


async def test_show_prints_transcript_revisions_and_drafts(run_with_database, thread):
    ids = (await thread.append(make_user_message("one"), make_assistant_message("two"))).ids
    await thread.edit(ids[0], make_user_message("changed"))
    await thread.draft("d", make_assistant_message("thr"))

    async def read_contents(*options):
        return [
            message["data"]["content"]
            for message in await run_with_database("show", thread.id, "--json", *options)
        ]

    assert await read_contents() == ["changed", "two", "thr"]
    assert await read_contents("--at", 1) == ["one", "two"]
    assert await read_contents("--at", 0) == []
    assert await read_contents("--last", 1) == ["two", "thr"]
    assert "unfinished" in (await run_with_database("show", thread.id)).stdout
    log = await run_with_database("log", thread.id, "--json")
    assert [(entry["inserted"], entry["updated"]) for entry in log] == [(0, 1), (2, 0)]


async def test_show_view_prints_the_last_compacted_view(run_with_database, thread):
    await thread.append(*make_turns(20))
    view = await Compactor(500).context(thread)
    assert (await run_with_database("show", thread.id, "--view", "--json"))["messages"] == view.messages
    assert "for a budget of 500" in (await run_with_database("show", thread.id, "--view")).stdout


async def test_search_finds_messages_in_a_thread_and_its_fork(run_with_database, store, thread):
    ids = (
        await thread.append(make_user_message("Where is my parcel?"), make_assistant_message("In York."))
    ).ids
    assert (await run_with_database("fork", thread.id, "branch", "--at", ids[0], "--json"))[
        "message_count"
    ] == 1
    for options in ([], ["--thread", "branch"]):
        hits = await run_with_database("search", "parcels", *options, "--json")
        assert [hit["message"]["id"] for hit in hits] == ids[:1]
    assert await run_with_database("search", "York", "--thread", "branch", "--json") == []
    assert "already exists" in (await run_with_database("fork", thread.id, "branch", exit_code=1)).stderr


async def test_json_output_has_bytes_as_base64(run_with_database, thread):
    await thread.append({"blob": b"hi"})
    assert (await run_with_database("show", thread.id, "--json"))[0]["data"] == {"blob": "aGk="}


async def test_search_takes_filters_an_offset_and_all_owners(run_with_database, store, thread):
    await thread.append(make_user_message("walrus"), make_assistant_message("walrus"))
    await store.scoped("ann").thread("t").append(make_user_message("walrus"))

    async def find_owners(*options):
        return [hit["owner"] for hit in await run_with_database("search", "walrus", *options, "--json")]

    assert await find_owners("--offset", "1", "--since", "2020-01-01") == [""]
    assert await find_owners("--until", "2020-01-01") == await find_owners("--tool", "zoo") == []
    assert await find_owners("--all-owners", "--role", "user") == ["ann", ""]
    result = await run_with_database("search", "walrus", "--all-owners", "--owner", "ann", exit_code=1)
    assert "cannot be combined" in result.stderr
