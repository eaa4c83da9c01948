"""The routes of a stored response: retrieve, resume, cancel, delete, and list its input items."""

import re
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from threadstore import NotFound, Run, Store
from threadstore.server.chat.delivery import build_follower_response
from threadstore.server.chat.request import ChatRequest
from threadstore.server.chat.responses.adapter import ResponsesAdapter
from threadstore.server.chat.responses.objects import (
    RECORD_NAMESPACE,
    THREAD_PREFIX,
    StoredResponse,
    load_output,
    render_stored_response,
    require_response,
)
from threadstore.server.conversations.items import ItemQuery
from threadstore.server.conversations.routes import is_conversation_id
from threadstore.server.encoding import build_json_response
from threadstore.server.errors import OpenAIRequestError, OpenAIRoute
from threadstore.server.limits import get_owner_limiter


def _is_streamed(request: Request) -> bool:
    return request.query_params.get("stream", "false").lower() in ("true", "1")


def _parse_starting_after(request: Request) -> int:
    if not re.fullmatch("-1|[0-9]{1,18}", value := request.query_params.get("starting_after", "-1")):
        detail = f"starting_after must be a sequence number, not {value!r:.80}."
        raise OpenAIRequestError(detail, "starting_after")
    return int(value)


async def _destroy_response(run: Run) -> None:
    """Destroy a response and its own items. A conversation keeps them, because they are its items too."""
    thread = run.thread
    await run.cancel()
    is_unnamed = thread.id.startswith(f"{THREAD_PREFIX}_")
    if is_unnamed and (await thread.metadata.items(RECORD_NAMESPACE, limit=2)).keys() == {run.id}:
        await thread.delete()
        return
    if not is_conversation_id(thread.id):
        for item_id in [*run.input_ids, *(str(message.id) for message in await load_output(run))]:
            with suppress(NotFound):
                await thread.erase(item_id)
    await thread.metadata.delete(RECORD_NAMESPACE, run.id)


def create_responses_router(store_dependency: Any) -> APIRouter:
    """Create the router. `store_dependency` is the `Depends` that returns the caller's store."""
    router = APIRouter(prefix="/responses/{response_id}", route_class=OpenAIRoute, tags=["responses"])

    async def resolve_response(store: Annotated[Store, store_dependency], response_id: str) -> StoredResponse:
        return await require_response(store, response_id)

    response_dependency = Depends(resolve_response)

    async def reserve_stream(
        request: Request, store: Annotated[Store, store_dependency]
    ) -> AsyncIterator[None]:
        # An owner at the limit must still be able to poll a background response.
        with (
            get_owner_limiter(request).reserve_stream(store.owner) if _is_streamed(request) else nullcontext()
        ):
            yield

    @router.get("", dependencies=[Depends(reserve_stream)])
    async def get_response(
        request: Request, stored: Annotated[StoredResponse, response_dependency]
    ) -> Response:
        """Return a response. With `stream=true`, return a background one's events after `starting_after`."""
        run, record = stored
        if not _is_streamed(request):
            return build_json_response(await render_stored_response(run, record))
        after = _parse_starting_after(request)
        if not run.fields.get("resumable"):
            raise OpenAIRequestError("Only a response with background=true can be streamed again.", "stream")
        adapter = ResponsesAdapter(ChatRequest.from_http({}, {"stream": True}), run.id, record)
        return build_follower_response(adapter, run, None if after < 0 else after)

    @router.post("/cancel")
    async def cancel_response(stored: Annotated[StoredResponse, response_dependency]) -> Response:
        """Stop a response in any process, and return it with its output so far."""
        await stored.run.cancel()
        return build_json_response(await render_stored_response(*stored))

    @router.delete("")
    async def delete_response(stored: Annotated[StoredResponse, response_dependency]) -> Response:
        """Permanently delete a response."""
        await _destroy_response(stored.run)
        return build_json_response({"id": stored.run.id, "object": "response", "deleted": True})

    @router.get("/input_items")
    async def list_input_items(
        request: Request, stored: Annotated[StoredResponse, response_dependency]
    ) -> Response:
        """Return a page of the items that the response was generated from, including inherited ones."""
        query, run = ItemQuery.from_request(request), stored.run
        # The last input item may have been erased.
        for leaf_id in filter(None, reversed([run.parent_id, *run.input_ids])):
            with suppress(NotFound):
                return build_json_response(query.select_page(await run.thread.load(leaf_id=leaf_id)))
        return build_json_response(query.select_page([]))

    return router
