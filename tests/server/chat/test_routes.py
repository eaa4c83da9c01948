"""Request validation and authentication in the chat routes."""

import json
import random
import re
from urllib.parse import quote

import httpx
from starlette.responses import Response

from tests.support.chats import load_transcript, make_user_message
from tests.support.upstream import DEFAULT_REPLY


async def test_invalid_requests_are_rejected_before_any_write(chat, upstream, store):
    cases = [
        ("X-Thread-Id", {"headers": {"X-Thread-Id": ""}}),
        ("UTF-8", {"headers": {"X-Thread-Id": "%ff"}}),
        ("NUL", {"headers": {"X-Thread-Id": "%00"}}),
        ("X-Thread-Mode", {"mode": "merge"}),
        ("X-Max-Tokens", {"headers": {"X-Max-Tokens": "0"}}),
        ("strategy", {"headers": {"X-Strategy": "guess"}}),
        ("model", {"model": 5}),
        ("stream", {"stream": "yes"}),
        ("max_tokens", {"max_tokens": "9"}),
    ]
    rejections = [
        (expected_text, await chat.post_completion(make_user_message("a"), **options))
        for expected_text, options in cases
    ]
    rejections += [
        ("messages", await chat.post_completion()),
        ("Message 1", await chat.post_completion(make_user_message("a"), "b")),
    ]
    rejections += [
        ("X-Thread-Id", await chat.http.post("chat/completions", json={"messages": [make_user_message("a")]}))
    ]
    rejections += [
        ("JSON", await chat.http.post("chat/completions", content="{", headers={"X-Thread-Id": "t"}))
    ]
    for expected_text, response in rejections:
        assert response.status_code == 400
        assert expected_text in response.json()["error"]["message"]
    assert (list(await store.threads()), upstream.requests) == ([], [])


async def test_malformed_messages_and_replies_cause_no_server_error(chat, upstream):
    rng, upstream.requires_paired_tool_calls = random.Random(5), False
    malformed_values = [
        None,
        5,
        "",
        "\ud800",
        [],
        [5],
        [{}],
        {"a": 1},
        [{"text": 5}],
        [{"function": {"arguments": [1]}}],
    ]

    def make_message(role):
        keys = rng.sample(["content", "tool_calls", "function_call", "id", "name"], 2)
        return {"role": role, "content": "a", **{key: rng.choice(malformed_values) for key in keys}}

    for index in range(40):
        is_streaming, reply = bool(index % 2), make_message("assistant")
        completion = json.dumps(
            {"choices": [5, {"delta" if is_streaming else "message": reply, "index": None}]}
        )
        upstream.script.clear()
        upstream.script.append(
            Response(f"data: {completion}\n\n" * 2 + "data: [DONE]\n\n" if is_streaming else completion)
        )
        messages = [make_message(rng.choice(["system", "user", "assistant", "x"])) for _ in range(3)]
        response = await chat.http.post(
            "chat/completions",
            content=json.dumps(
                {"messages": messages, "stream": is_streaming, "tools": rng.choice(malformed_values)}
            ),
            headers={"X-Thread-Id": "t", "X-Thread-Mode": rng.choice(["history", "append", "replace"])},
        )
        assert response.status_code in (200, 409, 422), response.text


async def test_malformed_items_and_blocks_cause_no_server_error(chat, upstream):
    rng = random.Random(7)
    values = [
        None,
        5,
        "",
        "a",
        "\ud800",
        [],
        [5],
        [{}],
        {"a": 1},
        [{"type": 5}],
        [{"type": "text", "text": 5}],
    ]
    item_keys = ["content", "type", "id", "call_id", "encrypted_content"]
    parameter_names = [
        "thread",
        "conversation",
        "previous_response_id",
        "metadata",
        "tools",
        "system",
        "instructions",
        "input",
    ]

    def make_item(role):
        return {"role": role, "content": "a", rng.choice(item_keys): rng.choice(values)}

    for index in range(60):
        path, is_streaming = ("messages", "responses")[index % 2], rng.random() < 0.5
        reply = {"type": "message", "object": "response", "output": [make_item("assistant"), 5]}
        reply |= {"content": rng.choice(values), rng.choice(["usage", "status", "model"]): rng.choice(values)}
        events = [
            {
                "type": "response.output_item.added",
                "item": make_item("assistant"),
                "output_index": rng.choice(values),
            },
            {"type": "response.completed", "response": reply}
            if index % 2
            else {"type": "message_start", "message": reply},
            {"type": "message_stop"},
        ]
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        upstream.script.clear()
        upstream.script.append(Response(stream if is_streaming else json.dumps(reply)))
        items = [make_item(role) for role in ("user", "assistant", "user")]
        body = {"input" if index % 2 else "messages": items, "max_tokens": 9, "stream": is_streaming}
        body |= {rng.choice(parameter_names): rng.choice(values)} if rng.random() < 0.5 else {}
        headers = {
            "X-Thread-Id": path,
            "X-Thread-Mode": rng.choice(["history", "append", "replace", "ephemeral"]),
        }
        response = await chat.http.post(path, content=json.dumps(body), headers=headers)
        assert response.status_code in (200, 400, 404, 409, 422), (body, reply, response.text)
    assert len(upstream.requests) >= 15


async def test_owners_with_the_same_thread_id_are_isolated(chat, upstream, store):
    thread_id = "a/b: 50% é"
    for owner, token in (("alice", "alices"), ("bob", "bobs"), ("", chat.token)):
        headers = {"Authorization": f"Bearer {token}", "X-Thread-Id": quote(thread_id)}
        assert (await chat.http.get("threads", headers=headers)).text.count("50%") == 0
        await chat.post_completion(make_user_message(f"I am {token}."), mode="append", headers=headers)
        assert upstream.requests[-1]["messages"] == [make_user_message(f"I am {token}.")]
        owner_thread = (store.scoped(owner) if owner else store).thread(thread_id)
        assert await load_transcript(owner_thread) == [
            make_user_message(f"I am {token}."),
            DEFAULT_REPLY,
        ]


async def test_every_route_under_v1_requires_a_token(chat, upstream):
    async with httpx.AsyncClient(base_url=str(chat.http.base_url).removesuffix("/v1/")) as anonymous_client:
        assert (await anonymous_client.get("/health")).status_code == 200
        paths = (await anonymous_client.get("/openapi.json")).json()["paths"]
        assert {path for path in paths if not path.startswith("/v1/")} == {"/health"}
        for path in paths.keys() - {"/health"}:
            for method in paths[path]:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    response = await anonymous_client.request(
                        method, re.sub("{.*?}", "x", path), headers=headers
                    )
                    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert upstream.request_headers == []
