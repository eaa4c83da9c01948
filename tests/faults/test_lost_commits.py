"""A promoted asynchronous standby lacks commits that a server has cached."""

import pytest

from tests.support.chats import make_assistant_message, make_user_message
from threadstore import Compactor, Message, Store

QUESTION = make_user_message("Question")


@pytest.mark.parametrize("first_call", ["context", "path", "append"])
async def test_caches_do_not_serve_or_extend_a_lost_commit(url, store, thread, sql, first_call):
    compactor, next_question = Compactor(1000), make_user_message("Next")
    await thread.append(QUESTION)
    sql("CREATE TABLE standby_threads AS SELECT * FROM threadstore_threads")
    await thread.append(Message(make_assistant_message("Lost"), "reply"))
    options = {"leaf_id": "reply"} if first_call == "path" else {}
    await compactor.context(thread, **options)
    sql("DELETE FROM threadstore_messages WHERE id = 'reply'")
    sql("DELETE FROM threadstore_threads")
    sql("INSERT INTO threadstore_threads SELECT * FROM standby_threads")
    sql("DROP TABLE standby_threads")
    expected = [QUESTION, make_assistant_message("Other")]
    async with Store(url) as other_store:
        await other_store.thread(thread.id).append(Message(expected[1], "reply"))
    if first_call == "append":
        await thread.append(next_question)
        expected.append(next_question)
    assert (await compactor.context(thread, **options)).messages == expected
    assert (await store.verify()).problems == []
