"""The routes that create, switch, list and read branches, and the match route."""

import pytest

from tests.support.chats import load_transcript, make_assistant_message, make_user_message
from tests.support.servers import make_messages_body
from threadstore import Message

THREAD_PATH = "/threads/support-42"
QUESTION, FIRST_REPLY, SECOND_REPLY = (
    make_user_message("Which?"),
    *map(make_assistant_message, ("Walrus.", "Seal.")),
)


@pytest.fixture(autouse=True)
async def populate_thread(api, thread):
    """Store the question `q` with the inactive reply `a` and the active reply `b`."""
    await thread.append(Message(QUESTION, "q"), Message(FIRST_REPLY, "a"))
    body = {"parent_id": "q", "messages": [{"id": "b", "data": SECOND_REPLY}]}
    response = await api.post(f"{THREAD_PATH}/branches", json=body, headers={"If-Match": '"1"'})
    assert (response.headers["ETag"], response.json()["ids"]) == (await get_etag(api), ["b"])


async def get_etag(api):
    return (await api.get(THREAD_PATH)).headers["ETag"]


async def test_alternatives_are_listed_and_switched(api, thread):
    response = await api.get(f"{THREAD_PATH}/branch-points")
    assert (response.headers["ETag"], response.json()["branch_points"]) == (
        await get_etag(api),
        {"b": ["a", "b"]},
    )
    response = await api.get(f"{THREAD_PATH}/messages/a/siblings")
    assert response.headers["ETag"] == await get_etag(api)
    assert [message["data"] for message in response.json()["messages"]] == [FIRST_REPLY, SECOND_REPLY]
    assert (await api.post(f"{THREAD_PATH}/switch", json={"to": "a"})).json()["ids"] == ["a"]
    assert await load_transcript(thread) == [QUESTION, FIRST_REPLY]
    await api.post(f"{THREAD_PATH}/branches", json={"parent_id": "q"})
    assert await load_transcript(thread) == [QUESTION]


async def test_inactive_root_branch_is_counted_and_leaves_the_transcript(api, thread):
    body = make_messages_body(QUESTION, FIRST_REPLY) | {"parent_id": None, "activate": False}
    await api.post(f"{THREAD_PATH}/branches", json=body)
    assert await load_transcript(thread) == [QUESTION, SECOND_REPLY]
    stats = (await api.get("/stats")).json()
    assert (stats["branches"], stats["inactive_messages"]) == (2, 3)
    revisions = (await api.get(f"{THREAD_PATH}/revisions")).json()["revisions"]
    assert [revision["deactivated"] for revision in revisions] == [2, 1, 0]


async def test_leaf_id_reads_a_branch_without_switching(api, thread):
    assert [leaf["id"] for leaf in (await api.get(f"{THREAD_PATH}/leaves")).json()["messages"]] == ["a"]
    response = await api.get(f"{THREAD_PATH}/transcript?leaf_id=a")
    assert [message["id"] for message in response.json()["messages"]] == ["q", "a"]
    assert response.headers["ETag"] == await get_etag(api)
    for query in ("leaf_id=a", "leaf_id=a&last=true"):
        assert (await api.get(f"{THREAD_PATH}/view?{query}")).json()["messages"] == [QUESTION, FIRST_REPLY]
    assert await load_transcript(thread) == [QUESTION, SECOND_REPLY]


async def test_invalid_requests_return_problem_details_and_write_nothing(api, thread):
    for method, route, body, status, expected_detail in [
        ("POST", "/branches", make_messages_body(QUESTION) | {"parent_id": "unknown"}, 404, "unknown"),
        ("POST", "/branches", make_messages_body(QUESTION), 422, "parent_id"),
        ("POST", "/branches", {"parent_id": ""}, 400, "parent_id"),
        ("POST", "/branches", {"parent_id": "q", "messages": [{"id": "a", "data": QUESTION}]}, 409, "'a'"),
        ("POST", "/switch", {"to": "unknown"}, 404, "unknown"),
        ("GET", "/messages/unknown/siblings", None, 404, "unknown"),
        ("GET", "/transcript?leaf_id=unknown", None, 404, "unknown"),
        ("GET", "/transcript?leaf_id=a&at=1", None, 400, "not both"),
        ("GET", "/view?leaf_id=unknown", None, 404, "unknown"),
    ]:
        response = await api.request(method, THREAD_PATH + route, json=body)
        assert (response.status_code, response.headers["Content-Type"]) == (
            status,
            "application/problem+json",
        )
        assert expected_detail in response.json()["detail"]
    assert await thread.revision() == 2


async def test_match_reports_each_status(api, thread):
    async def post_match(*messages, **options):
        response = await api.post(f"{THREAD_PATH}/match", json=make_messages_body(*messages) | options)
        return [
            (match["status"], match["id"], match["stored"] and match["stored"]["data"])
            for match in response.json()["matches"]
        ]

    assert await post_match(QUESTION, FIRST_REPLY | {"refusal": None}, make_user_message("Why?")) == [
        ("current", "q", None),
        ("inactive", "a", FIRST_REPLY),
        ("new", None, None),
    ]
    assert await post_match(SECOND_REPLY, partial=True) == [("current", "b", None)]
    await thread.edit("q", make_user_message("Which one?"))
    await thread.erase("b")
    assert await post_match(QUESTION, SECOND_REPLY) == [
        ("superseded", "q", make_user_message("Which one?")),
        ("erased", "b", None),
    ]


async def test_writes_report_skipped_ids(api, thread):
    await thread.erase("b")
    body = {"messages": [{"id": "b", "data": SECOND_REPLY}]}
    for method, route, options in [
        ("POST", "/messages", {}),
        ("POST", "/branches", {"parent_id": "q"}),
        ("PUT", "/transcript", {}),
    ]:
        response = await api.request(method, THREAD_PATH + route, json=body | options)
        assert response.json()["skipped_ids"] == ["b"]


@pytest.mark.parametrize("path", ["/search", f"{THREAD_PATH}/search"])
async def test_search_includes_branches_on_request(api, path):
    assert (await api.get(f"{path}?q=walrus")).json()["hits"] == []
    [hit] = (await api.get(f"{path}?q=walrus&include_branches=true")).json()["hits"]
    assert (hit["message"]["id"], hit["is_active"]) == ("a", False)


async def test_drafts_have_parent_ids(api, thread):
    await thread.draft("d1", FIRST_REPLY, parent_id="a")
    await thread.draft("d2", FIRST_REPLY, parent_id=None)
    assert (await api.get(f"{THREAD_PATH}/drafts")).json()["parent_ids"] == ["a", None]
