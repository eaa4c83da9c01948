"""The metadata routes of an owner and of a thread."""

import pytest

THREAD_PATH = "/threads/support-42"


@pytest.mark.parametrize("scope", ["", THREAD_PATH])
async def test_metadata_is_set_compared_listed_and_deleted(api, scope):
    path = f"{scope}/metadata/prefs"
    for key in "ab":
        await api.put(f"{path}/{key}", json={"value": 1})
    responses = [await api.put(f"{path}/a", json={"value": 2, "expected": 1}) for _ in range(2)]
    assert [response.status_code for response in responses] == [204, 409]
    assert (await api.get(f"{path}?limit=1")).json() == {"items": {"a": 2}, "next": "a"}
    assert (await api.get(f"{path}?after=a")).json() == {"items": {"b": 1}, "next": None}
    assert (await api.get(f"{scope}/metadata")).json() == {"namespaces": ["prefs"]}
    await api.delete(f"{path}/a")
    assert (await api.get(f"{path}/a")).status_code == 404
    assert (
        await api.put(f"{scope}/metadata/threadstore.checkpoints/x", json={"value": 1})
    ).status_code == 403
