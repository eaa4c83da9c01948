import pytest

from tests.support.chats import load_transcript, make_user_message


@pytest.mark.parametrize("command", ["delete support-42", "delete --all", "prune --threads-older-than 0s"])
async def test_deletion_requires_confirmation_and_preserves_other_owners(
    run_with_database, store, thread, command
):
    other_owner_thread = store.scoped("ann").thread(thread.id)
    await thread.append(make_user_message("mine"))
    await other_owner_thread.append(make_user_message("hers"))
    for answer in ("", "\n", "n\n"):
        await run_with_database(*command.split(), input=answer, exit_code=1)
        assert await thread.load()
    assert "Deleted 1 thread" in (await run_with_database(*command.split(), input="y\n")).stdout
    assert await thread.info() is None
    assert await load_transcript(other_owner_thread) == [make_user_message("hers")]


async def test_delete_erases_a_message_and_prune_covers_all_owners(run_with_database, store):
    thread = store.scoped("ann").thread("a")
    ids = (await thread.append(make_user_message("secret"), make_user_message("old"))).ids
    await thread.edit(ids[1], make_user_message("new"))
    await run_with_database("delete", "a", "--message", ids[0], "--owner", "ann", "--yes")
    assert await load_transcript(thread) == [make_user_message("new")]
    assert (
        "not an age"
        in (await run_with_database("prune", "--versions-older-than", "6m", "-y", exit_code=1)).stderr
    )
    pruned = await run_with_database("prune", "--versions-older-than", "0s", "--all-owners", "-y", "--json")
    assert pruned == {"threads": 0, "versions": 1, "inactive_messages": 0}


async def test_unknown_thread_id_aborts_the_entire_delete(run_with_database, thread):
    await thread.append(make_user_message("mine"))
    await run_with_database("delete", thread.id, "typo", "-y", exit_code=1)
    assert await thread.load()
