"""The view and compaction routes."""

from tests.support.chats import load_transcript, make_turns
from tests.support.servers import make_messages_body

THREAD_PATH = "/threads/support-42"


async def test_only_a_post_request_compacts(api, thread, summarizer):
    await thread.append(*make_turns(30))
    for query in ("", "?last=true"):
        assert (await api.get(f"{THREAD_PATH}/view{query}")).json()["messages"] == make_turns(30)
    assert (summarizer.requests, await thread.metadata.namespaces()) == ([], [])

    view = (await api.post(f"{THREAD_PATH}/compactions", json={"instructions": "Keep the dates."})).json()
    assert "Keep the dates." in summarizer.requests[0].prompt
    assert view["tokens"] <= view["budget"] == 1000
    assert [span["visibility"] for span in view["spans"]] == ["summarized", "verbatim"]
    assert (await api.get(f"{THREAD_PATH}/compactions")).json()["compactions"] == [view["compaction"]]
    assert (await api.get(f"{THREAD_PATH}/view?last=true")).json()["messages"] == view["messages"]
    assert (
        await api.put(f"{THREAD_PATH}/transcript", json=make_messages_body(*view["messages"]))
    ).status_code == 422
    assert await load_transcript(thread) == make_turns(30)
