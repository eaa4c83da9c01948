"""Schemathesis fuzzing of the HTTP API."""

from tests.support.chats import make_turns, make_user_message
from tests.support.servers import run_schemathesis, run_test_server
from threadstore import Message

# Most generated ids exist, so that requests reach the store instead of returning 404.
SCHEMATHESIS_CONFIG = """
[dictionaries.threads]
values = ["a:b"]
[dictionaries.messages]
values = ["m"]
[parameters]
"path.thread_id" = { dictionary = "threads", probability = 0.8 }
"path.message_id" = { dictionary = "messages", probability = 0.8 }
"query.leaf_id" = { dictionary = "messages", probability = 0.8 }
[[operations]]
include-path-regex = "/changes$"  # A watch never ends.
enabled = false
"""


async def test_schemathesis_finds_no_server_error(host_app, store, tmp_path):
    thread = store.thread("a:b")

    async def serve_request(scope, receive, send):
        if not any(message.id == "m" for message in await thread.load()):
            await thread.delete()
            await thread.append(*make_turns(10), Message(make_user_message("hello"), "m"))
            await thread.create_branch(make_user_message("hi") | {"audio": b"\xff"}, parent_id="m")
            await thread.create_branch(make_user_message("hello again"), parent_id="m", activate=False)
        # A random If-Match value would reject nearly every write before it runs.
        headers = [header for header in scope["headers"] if header[0] != b"if-match"]
        await host_app({**scope, "headers": headers}, receive, send)

    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    async with run_test_server(serve_request, lifespan="off") as url:
        report = await run_schemathesis(
            url, SCHEMATHESIS_CONFIG, tmp_path, "-HX-User: operator", "--max-examples=6", f"--checks={checks}"
        )
    paths = host_app.openapi()["paths"]
    assert f"Tested: {sum(len(paths[path]) for path in paths if not path.endswith('/changes'))}" in report
