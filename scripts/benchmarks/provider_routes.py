"""The Conversations, Responses and Messages requests of the `routes` benchmark, and their mock model."""

import json
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from scripts.benchmarks.call_fixture import COMMON_CALLS, THREAD_ID
from scripts.benchmarks.server import JSON_RESPONSE, REPLY
from tests.support.upstream_protocols import make_anthropic_message, make_output_message, make_response_object

CONVERSATION_PATH = "/v1/conversations/{conversation_id}"
RESPONSE_PATH = "/v1/responses/{response_id}"
MODEL_RESPONSES = {
    "models": json.dumps({"object": "list", "data": []}),
    "chat/completions": JSON_RESPONSE,
    "responses": json.dumps(make_response_object([make_output_message(REPLY["content"])], 0)),
    "messages": json.dumps(make_anthropic_message([{"type": "text", "text": REPLY["content"]}], 0)),
    "messages/count_tokens": json.dumps({"input_tokens": 10}),
}


def serve_model(listener):
    async def send_reply(request):
        await request.read()
        return web.Response(body=MODEL_RESPONSES[request.match_info["path"]], content_type="application/json")

    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/v1/{path:.*}", send_reply)
    web.run_app(app, sock=listener, print=None, access_log=None)


def build_items_request(fixture):
    return {"json": {"items": [next(fixture.new_messages)]}}


# The library call, the route, and the function that returns the request's overrides.
CONVERSATION_ROUTES = (
    ("append", "POST /v1/conversations", build_items_request),
    ("info", f"GET {CONVERSATION_PATH}", None),
    (
        "thread.metadata.set",
        f"POST {CONVERSATION_PATH}",
        lambda fixture: {"json": {"metadata": {"key": next(fixture.names)}}},
    ),
    ("delete", f"DELETE {CONVERSATION_PATH}", lambda fixture: {"conversation_id": fixture.fork.id}),
    ("append", f"POST {CONVERSATION_PATH}/items", build_items_request),
    ("page", f"GET {CONVERSATION_PATH}/items", None),
    (
        "get",
        f"GET {CONVERSATION_PATH}/items/{{item_id}}",
        lambda fixture: {"item_id": fixture.message_ids[0]},
    ),
    (
        "remove",
        f"DELETE {CONVERSATION_PATH}/items/{{item_id}}",
        lambda fixture: {"item_id": fixture.added_id},
    ),
)


async def prepare_history_request(fixture):
    history = [message.data for message in await fixture.thread.load()]
    fixture.request_messages = [*history, {**next(fixture.new_messages), "role": "user"}]


async def prepare_append_request(fixture):
    fixture.request_messages = [{**next(fixture.new_messages), "role": "user"}]


async def run_library_turn(fixture, request_write):
    await request_write
    await fixture.compactor.context(fixture.thread)
    await fixture.thread.append(REPLY)


def run_append_turn(fixture):
    return run_library_turn(fixture, fixture.thread.append(*fixture.request_messages))


def build_append_request(fixture, parameter="input", **parameters):
    body = {"model": "m", parameter: fixture.request_messages, **parameters}
    return {"json": body, "headers": {"X-Thread-Mode": "append"}}


def build_messages_request(fixture):
    return build_append_request(fixture, "messages", max_tokens=1000)


async def add_response(fixture, **parameters):
    """Store a response through the server, or a run if `fixture` is the baseline, which has no server."""
    await prepare_append_request(fixture)
    if hasattr(fixture, "post_response"):
        fixture.response_parameters = parameters
        fixture.response_id = json.loads(fixture.post_response(fixture))["id"]
    else:
        await fixture.add_run()


async def add_chained_response(fixture):
    """Continue a response by its id, which forks the conversation, so that the timed turn does not."""
    await add_response(fixture)
    await add_response(fixture, previous_response_id=getattr(fixture, "response_id", None))


def build_response_request(fixture):
    return build_append_request(fixture, **fixture.response_parameters)


def get_response_id(fixture):
    return {"response_id": fixture.response_id}


class RouteCase(NamedTuple):
    route: str
    get_overrides: Callable
    baseline_call: Callable
    setup: Callable


_STATEFUL_CASES = {
    "conversation": RouteCase(
        "POST /v1/responses",
        lambda fixture: build_append_request(fixture, conversation=THREAD_ID),
        run_append_turn,
        prepare_append_request,
    ),
    "previous_response_id": RouteCase(
        "POST /v1/responses",
        lambda fixture: build_append_request(fixture, previous_response_id=fixture.response_id),
        run_append_turn,
        add_chained_response,
    ),
}
_CASES = (
    RouteCase("POST /v1/messages", build_messages_request, run_append_turn, prepare_append_request),
    RouteCase(
        "POST /v1/messages/count_tokens", build_messages_request, lambda _: None, prepare_append_request
    ),
    RouteCase(
        "POST /v1/responses/compact",
        lambda fixture: {"json": {"model": "m", "input": fixture.transcript}},
        lambda fixture: fixture.compactor.fit(fixture.transcript),
        None,
    ),
    RouteCase("POST /v1/responses", build_append_request, run_append_turn, prepare_append_request),
    RouteCase(f"GET {RESPONSE_PATH}", get_response_id, COMMON_CALLS["get_run"], add_response),
    RouteCase(f"GET {RESPONSE_PATH}/input_items", get_response_id, COMMON_CALLS["page"], add_response),
    RouteCase(f"POST {RESPONSE_PATH}/cancel", get_response_id, COMMON_CALLS["run.cancel"], add_response),
    RouteCase(f"DELETE {RESPONSE_PATH}", get_response_id, COMMON_CALLS["run.cancel"], add_response),
)
MODEL_ROUTES = {case.route: case for case in _CASES} | {
    f"{case.route}, {parameter}": case for parameter, case in _STATEFUL_CASES.items()
}
"""By row name, in execution order."""
