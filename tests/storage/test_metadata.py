import asyncio

import pytest

from threadstore import Conflict, InvalidArgument, InvalidMessage


async def test_values_are_set_listed_and_deleted(store):
    metadata = store.metadata
    await metadata.set("a:b", "c", {"z": 1, "a": "\0"})
    await metadata.set("a", "b:c", 1)
    await metadata.set("a", "b:c", 2)
    await metadata.set("a", "Z", [])
    assert list((await metadata.get("a:b", "c")).items()) == [("z", 1), ("a", "\0")]
    assert await metadata.namespaces() == ["a", "a:b"]
    assert await metadata.items("a", limit=1) == {"Z": []}
    assert await metadata.items("a", after="Z") == {"b:c": 2}
    assert [await metadata.delete("a", "Z"), await metadata.delete("a", "Z")] == [True, False]
    assert await metadata.get("a", "Z") is None


async def test_compare_and_set_loses_no_update(store):
    async def increment_counter():
        while True:
            current = await store.metadata.get("counters", "n")
            if await store.metadata.compare_and_set("counters", "n", current, (current or 0) + 1):
                return

    await asyncio.gather(*(increment_counter() for _ in range(12)))
    assert await store.metadata.get("counters", "n") == 12


async def test_invalid_keys_and_values_are_rejected(store):
    with pytest.raises(InvalidArgument, match="NUL"):
        await store.metadata.set("a", "\0", 1)
    with pytest.raises(InvalidMessage, match="NaN"):
        await store.metadata.set("a", "b", [float("nan")])


STEP_KEY, HELLO_MESSAGE = ("agent", "step"), {"role": "user", "content": "Hello"}


@pytest.fixture(params=["append", "save"])
def write(request, thread):
    async def write_messages(*messages, **options):
        if request.param == "append":
            return await thread.append(*messages, **options)
        return await thread.save([*await thread.load(), *messages], **options)

    return write_messages


async def test_metadata_and_messages_are_written_atomically(thread, write):
    await write(HELLO_MESSAGE, metadata={STEP_KEY: {"a": 1, "b": 2}}, expected_metadata={STEP_KEY: None})
    with pytest.raises(Conflict, match="'agent', 'step'"):
        await write(HELLO_MESSAGE, metadata={STEP_KEY: 2}, expected_metadata={STEP_KEY: None})
    with pytest.raises(Conflict, match="revision"):
        await write(HELLO_MESSAGE, metadata={STEP_KEY: 2}, expected_revision=7)
    assert (await thread.revision(), await thread.metadata.get(*STEP_KEY)) == (1, {"a": 1, "b": 2})

    await write(HELLO_MESSAGE, metadata={STEP_KEY: None}, expected_metadata={STEP_KEY: {"b": 2, "a": 1}})
    assert (len(await thread.load()), await thread.metadata.items("agent")) == (2, {})


async def test_rejected_append_rolls_back_its_metadata(thread):
    await thread.append({**HELLO_MESSAGE, "id": "a"})
    with pytest.raises(Conflict):
        await thread.append({"id": "a"}, metadata={STEP_KEY: 1})
    assert await thread.metadata.get(*STEP_KEY) is None


async def test_metadata_write_creates_no_revision_and_a_check_creates_no_thread(thread, write):
    await write(expected_metadata={STEP_KEY: None})
    assert await thread.info() is None
    assert (await write(metadata={STEP_KEY: 1})).revision == 0
    assert await thread.metadata.get(*STEP_KEY) == 1
    assert await thread.delete()


async def test_only_one_concurrent_append_with_the_same_expected_metadata_succeeds(thread):
    await thread.append(HELLO_MESSAGE)
    appends = (
        thread.append(HELLO_MESSAGE, metadata={STEP_KEY: n}, expected_metadata={STEP_KEY: None})
        for n in range(8)
    )
    outcomes = await asyncio.gather(*appends, return_exceptions=True)
    [winner] = [n for n, outcome in enumerate(outcomes) if not isinstance(outcome, Conflict)]
    assert (len(await thread.load()), await thread.metadata.get(*STEP_KEY)) == (2, winner)


@pytest.mark.parametrize(
    "invalid_metadata", [{"step": 1}, [STEP_KEY], {("agent", ""): 1}, {STEP_KEY: float("nan")}]
)
async def test_invalid_metadata_is_rejected_before_messages_are_written(thread, write, invalid_metadata):
    with pytest.raises((InvalidArgument, InvalidMessage), match="metadata"):
        await write(HELLO_MESSAGE, metadata=invalid_metadata)
    assert await thread.info() is None


async def test_delete_requires_expected_metadata_to_match(thread):
    await thread.append({"role": "user", "content": "Hello."}, metadata={("app", "step"): 2})
    with pytest.raises(Conflict, match="step"):
        await thread.delete(expected_metadata={("app", "step"): 1})
    assert len(await thread.load()) == 1
    assert await thread.delete(expected_metadata={("app", "step"): 2})
    with pytest.raises(Conflict, match="step"):
        await thread.delete(expected_metadata={("app", "step"): 2})
