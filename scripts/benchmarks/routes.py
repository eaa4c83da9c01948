"""Each HTTP route of `threadstore serve`, over loopback, beside the library call that it wraps."""

from urllib.parse import urlsplit

import msgspec

from scripts.benchmarks.call_fixture import (
    COMMON_CALLS,
    COMMON_SETUP,
    MAX_TOKENS,
    THREAD_ID,
    BenchmarkFixture,
    compare_calls,
    print_comparison_table,
)
from scripts.benchmarks.protocols import run_process
from scripts.benchmarks.provider_routes import (
    CONVERSATION_ROUTES,
    MODEL_ROUTES,
    build_response_request,
    prepare_append_request,
    prepare_history_request,
    run_library_turn,
    serve_model,
)
from scripts.benchmarks.server import open_connection, run_chat_server
from scripts.benchmarks.workloads import generate_transcript
from threadstore import Compactor, Store
from threadstore.server import create_app, inspector_router

THREAD_PATH = "/v1/threads/{thread_id}"
MESSAGE_PATH = f"{THREAD_PATH}/messages/{{message_id}}"
RUN_PATH = f"{THREAD_PATH}/runs/{{run_id}}"
CHAT_ROUTE = "POST /v1/chat/completions"


def build_metadata_routes(path, scope):
    return {
        f"{scope}.metadata.namespaces": (f"GET {path}", None),
        f"{scope}.metadata.items": (f"GET {path}/{{namespace}}", None),
        f"{scope}.metadata.get": (f"GET {path}/{{namespace}}/{{key}}", None),
        f"{scope}.metadata.set": (
            f"PUT {path}/{{namespace}}/{{key}}",
            lambda fixture: {"json": {"value": next(fixture.names)}},
        ),
        f"{scope}.metadata.delete": (f"DELETE {path}/{{namespace}}/{{key}}", None),
    }


def build_field_changes(fixture):
    return {"json": {"fields": {"key": next(fixture.names)}}}


# By library call: the route, and a function that returns overrides for the defaults in `build_sender`.
ROUTES = {
    "threads": ("GET /v1/threads", None),
    "stats": ("GET /v1/stats", None),
    "info": (f"GET {THREAD_PATH}", None),
    "update": (f"PATCH {THREAD_PATH}", lambda fixture: {"json": {"title": next(fixture.names)}}),
    "update_fields": (f"PATCH {THREAD_PATH}/fields", build_field_changes),
    "update_fields, message": (f"PATCH {MESSAGE_PATH}/fields", build_field_changes),
    "load": (f"GET {THREAD_PATH}/transcript", None),
    "save": (
        f"PUT {THREAD_PATH}/transcript",
        lambda fixture: {"json": {"messages": [{"data": data} for data in fixture.transcript]}},
    ),
    "page": (f"GET {THREAD_PATH}/messages", None),
    "slice": (f"GET {THREAD_PATH}/excerpt", None),
    "get": (f"GET {MESSAGE_PATH}", None),
    "log": (f"GET {THREAD_PATH}/revisions", None),
    "versions": (f"GET {MESSAGE_PATH}/versions", None),
    "store.search": ("GET /v1/search", lambda fixture: {"query": "?q=parcel+refund"}),
    "thread.search": (f"GET {THREAD_PATH}/search", lambda fixture: {"query": "?q=parcel+refund"}),
    "peek": (f"GET {THREAD_PATH}/view", None),
    "compactions": (f"GET {THREAD_PATH}/compactions", None),
    **build_metadata_routes("/v1/metadata", "store"),
    **build_metadata_routes(f"{THREAD_PATH}/metadata", "thread"),
    "list_runs": (f"GET {THREAD_PATH}/runs", None),
    "get_run": (f"GET {RUN_PATH}", lambda fixture: {"run_id": fixture.run.id}),
    "run.stream_events": (f"GET {RUN_PATH}/events", lambda fixture: {"run_id": fixture.run.id}),
    "run.cancel": (f"POST {RUN_PATH}/cancel", lambda fixture: {"run_id": fixture.run.id}),
    "get_usage": ("GET /v1/usage", None),
    "drafts": (f"GET {THREAD_PATH}/drafts", None),
    "discard_draft": (f"DELETE {THREAD_PATH}/drafts/{{message_id}}", lambda fixture: {"message_id": "d"}),
    "edit": (
        f"PATCH {MESSAGE_PATH}",
        lambda fixture: {"message_id": fixture.message_ids[-1], "json": {"data": next(fixture.new_messages)}},
    ),
    "remove": (f"DELETE {MESSAGE_PATH}", lambda fixture: {"message_id": fixture.added_id}),
    "rewind": (f"POST {THREAD_PATH}/rewind", lambda fixture: {"json": {"to": fixture.message_ids[-1]}}),
    "restore": (
        f"POST {THREAD_PATH}/restore",
        lambda fixture: {"json": {"revision": fixture.previous_revision}},
    ),
    "compact": (f"POST {THREAD_PATH}/compactions", lambda fixture: {"json": {}}),
    "erase": (f"POST {THREAD_PATH}/erase", lambda fixture: {"json": {"id": fixture.added_id}}),
    "append": (
        f"POST {THREAD_PATH}/messages",
        lambda fixture: {"json": {"messages": [{"data": next(fixture.new_messages)}]}},
    ),
    "create_branch": (
        f"POST {THREAD_PATH}/branches",
        lambda fixture: {
            "json": {
                "parent_id": fixture.branch_parent_id,
                "messages": [{"data": next(fixture.new_messages)}],
            }
        },
    ),
    "switch_branch": (f"POST {THREAD_PATH}/switch", lambda fixture: {"json": {"to": fixture.branch_id}}),
    "list_siblings": (f"GET {MESSAGE_PATH}/siblings", lambda fixture: {"message_id": fixture.branch_id}),
    "list_branch_points": (f"GET {THREAD_PATH}/branch-points", None),
    "list_leaves": (f"GET {THREAD_PATH}/leaves", None),
    "load_window": (f"GET {THREAD_PATH}/parts", None),
    "sample_token_totals": (f"GET {THREAD_PATH}/token-totals", None),
    "match_messages": (
        f"POST {THREAD_PATH}/match",
        lambda fixture: {"json": {"messages": [{"data": data} for data in fixture.transcript]}},
    ),
    "delete": (f"DELETE {THREAD_PATH}", lambda fixture: {"thread_id": fixture.fork.id}),
    "fork": (f"POST {THREAD_PATH}/fork", lambda fixture: {"json": {"id": next(fixture.names)}}),
    "get_attachment": (
        f"GET {THREAD_PATH}/attachments/{{attachment_id}}",
        lambda fixture: {"attachment_id": fixture.attachment_id},
    ),
}
# Routes whose library call already has a route in `ROUTES`: the call's name, the route and the overrides.
ROUTE_VARIANTS = (
    ("peek", f"GET {THREAD_PATH}/view/parts", None),
    ("run.stream_events", f"GET {RUN_PATH}/parts", lambda fixture: {"run_id": fixture.run.id}),
    *CONVERSATION_ROUTES,
)
ROUTES_WITHOUT_STORE = (
    "GET /health",
    "GET /v1/config",
    "GET /v1/models",
    "GET /openapi.json",
    "GET /",
    "GET /inspector/{name}",
)


def build_sender(connection, route, get_overrides=None):
    """Return a function of a fixture that sends one request to `route` and checks its status."""
    method, path_template = route.split()

    def send_request(fixture):
        parameters = {
            "thread_id": THREAD_ID,
            "conversation_id": THREAD_ID,
            "message_id": fixture.message_ids[0],
            "namespace": "app",
            "key": "key",
            "name": "main.js",
        }
        parameters |= get_overrides(fixture) if get_overrides else {}
        headers = {"Authorization": "Bearer t", "Content-Type": "application/json", "X-Thread-Id": THREAD_ID}
        body = msgspec.json.encode(parameters["json"]) if "json" in parameters else None
        path = path_template.format(**parameters) + parameters.get("query", "")
        connection.request(method, path, body, headers | parameters.get("headers", {}))
        response = connection.getresponse()
        response_body = response.read()
        assert response.status < 300, (route, response_body)
        return response_body

    return send_request


def build_chat_sender(connection, mode):
    def get_overrides(fixture):
        return {
            "json": {"model": "m", "messages": fixture.request_messages},
            "headers": {"X-Thread-Mode": mode},
        }

    return build_sender(connection, CHAT_ROUTE, get_overrides)


# By `X-Thread-Mode`: the setup function, and the library calls that are the baseline.
CHAT_MODES = {
    "history": (
        prepare_history_request,
        lambda fixture: run_library_turn(fixture, fixture.thread.save(fixture.request_messages)),
    ),
    "append": (
        prepare_append_request,
        lambda fixture: run_library_turn(fixture, fixture.thread.append(*fixture.request_messages)),
    ),
}


def require_every_route():
    """Exit if the server has a route that this benchmark does not time."""
    paths = create_app(Store("unopened.db"), tokens={"t": "owner"}).openapi()["paths"]
    served = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    served |= {f"GET {route.path_format}" for route in inspector_router().routes}
    # A watch never ends. The `runs` benchmark measures it.
    served -= {"GET /v1/changes", f"GET {THREAD_PATH}/changes"}
    timed = {CHAT_ROUTE, *ROUTES_WITHOUT_STORE, *(route for route, _ in ROUTES.values())}
    timed.update(route for _, route, _ in ROUTE_VARIANTS)
    timed.update(case.route for case in MODEL_ROUTES.values())
    if missing := served - timed:
        raise SystemExit(f"These routes are not timed: {', '.join(sorted(missing))}. Add them to ROUTES.")


async def measure_routes(session, backend, message_count):
    transcript, url, results = generate_transcript(message_count), session.create_database(backend), {}
    async with Store(url) as served_store, Store(session.create_database(backend)) as baseline_store:
        fixtures = [
            await BenchmarkFixture(store, Compactor(MAX_TOKENS), transcript).populate()
            for store in (served_store, baseline_store)
        ]
        with (
            run_process(serve_model) as (model_url, _),
            run_chat_server(url, urlsplit(model_url).port) as server,
            open_connection(server.port) as connection,
        ):
            for route in ROUTES_WITHOUT_STORE:
                results[route] = await compare_calls(
                    [build_sender(connection, route), lambda _: None], fixtures
                )
            for name, route, get_overrides in (
                *((name, *request) for name, request in ROUTES.items()),
                *ROUTE_VARIANTS,
            ):
                # Reconnect, because the server closes a connection that was idle during a slow baseline.
                connection.close()
                calls = [build_sender(connection, route, get_overrides), COMMON_CALLS[name]]
                results[route] = await compare_calls(calls, fixtures, COMMON_SETUP.get(name))
            for mode, (setup, baseline_call) in CHAT_MODES.items():
                calls = [build_chat_sender(connection, mode), baseline_call]
                results[f"{CHAT_ROUTE}, {mode}"] = await compare_calls(calls, fixtures, setup)
            fixtures[0].post_response = build_sender(connection, "POST /v1/responses", build_response_request)
            for name, case in MODEL_ROUTES.items():
                connection.close()
                calls = [build_sender(connection, case.route, case.get_overrides), case.baseline_call]
                results[name] = await compare_calls(calls, fixtures, case.setup)
    return {f"`{route.replace(THREAD_PATH, '…')}`": medians for route, medians in results.items()}


async def run_benchmark(session):
    require_every_route()
    title = f"Each route by messages in the thread, median ms (and its library call); … is {THREAD_PATH}"
    await print_comparison_table(session, measure_routes, title, "Route")
