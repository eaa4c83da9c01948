"""The `usage` command."""

from datetime import UTC, datetime

from threadstore import Usage


async def test_usage_covers_every_owner_unless_one_is_named(store, run_with_database):
    for owner, model in (("ann", "a\x1b[0m"), ("bob", "b"), ("bob", "b")):
        await store.scoped(owner).record_usage(Usage(input_tokens=1500, output_tokens=2), model=model)
    lines = (await run_with_database("usage", "--group-by", "owner,model")).stdout.splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["1", "1,500", "0", "2", "0", "0", "ann", "a\\u001b[0m"],
        ["2", "3,000", "0", "4", "0", "0", "bob", "b"],
    ]
    [row] = await run_with_database("usage", "--owner", "bob", "--group-by", "day", "--json")
    assert row["call_count"] == 2
    assert row["day"] <= datetime.now(UTC).date().isoformat()
    assert (await run_with_database("usage", "--until", "2020-01-01", "--json"))[0]["call_count"] == 0
    assert "'soon'" in (await run_with_database("usage", "--since", "soon", exit_code=2)).stderr
    assert "'week'" in (await run_with_database("usage", "--group-by", "week", exit_code=1)).stderr
