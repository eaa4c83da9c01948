"""The role filter, on rows that were stored before their format was known."""

from tests.support.chats import make_user_message
from threadstore import Message


async def test_rows_stored_as_unknown_match_the_role_of_their_format(thread, sql):
    roles = ["user", "model", "user", "model", "user"]
    await thread.append(
        *(
            Message({"role": role, "parts": [{"text": "Parcel"}]}, str(index))
            for index, role in enumerate(roles)
        ),
        Message({"custom": True}, "custom"),
    )
    sql("UPDATE threadstore_messages SET role = 'unknown'")
    await thread.append(Message(make_user_message("Parcel"), "new"))

    first_page = await thread.page(role="user", limit=2)
    last_page = await thread.page(role="user", limit=2, after=first_page.next)
    assert [message.id for message in (*first_page, *last_page)] == ["0", "2", "4", "new"]
    assert last_page.next is None
    assert [message.id for message in await thread.page(role="assistant", newest_first=True)] == ["3", "1"]
    assert [message.id async for message in thread.iterate(role="unknown")] == ["custom"]
    hits = await thread.search("Parcel", role="assistant")
    assert sorted(hit.message.id for hit in hits) == ["1", "3"]
