"""The search routes."""

from tests.support.chats import make_assistant_message, make_tool_calls, make_user_message


async def test_filters_and_paging_apply_to_both_routes(api, thread):
    await thread.append(
        make_user_message("walrus"), make_assistant_message("walrus"), make_tool_calls("c", name="walrus")
    )
    await thread.update(title="Sea life")

    async def find_roles(path, **params):
        response = await api.get(path, params={"q": "walrus", **params})
        return [hit["role"] for hit in response.json()["hits"]]

    for path in ("/search", f"/threads/{thread.id}/search"):
        assert await find_roles(path, role="user", since="2020-01-01T00:00:00Z") == ["user"]
        assert await find_roles(path, tool="walrus") == ["assistant"]
        assert await find_roles(path, until="2020-01-01T00:00:00Z") == []
        assert await find_roles(path, offset=1) == (await find_roles(path))[1:] != []
        assert "'User'" in (await api.get(path, params={"q": "walrus", "role": "User"})).json()["detail"]
    assert [hit["is_title"] for hit in (await api.get("/search?q=sea")).json()["hits"]] == [True]
