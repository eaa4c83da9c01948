"""The routes of OpenAI's Conversations API."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from threadstore import InvalidArgument, Message, NotFound, RevisionToken, Store, Thread
from threadstore.concurrency import retry_on_conflict
from threadstore.messages.serialization import Json
from threadstore.server.bodies import open_json_body, require_json_content_type
from threadstore.server.conversations.items import (
    ItemQuery,
    generate_object_id,
    get_item_type,
    parse_item,
    render_item,
    render_item_list,
    require_item,
    validate_type,
)
from threadstore.server.encoding import build_json_response
from threadstore.server.errors import OpenAIRequestError, OpenAIRoute

_ID_PREFIX = "conv"
_METADATA_KEY = ("openai", "conversation_metadata")
_MAX_ITEMS_PER_REQUEST = 20
_MAX_METADATA_PAIRS = 16
_MAX_METADATA_KEY_LENGTH = 64
_MAX_METADATA_VALUE_LENGTH = 512


def _build_missing_error(conversation_id: str) -> OpenAIRequestError:
    return OpenAIRequestError(f"No conversation has the id {conversation_id!r:.80}.", None, None, 404)


def is_conversation_id(thread_id: str) -> bool:
    return thread_id.startswith(f"{_ID_PREFIX}_")


def get_conversation_thread(store: Store, conversation_id: str) -> Thread:
    """Return the thread of a conversation, without I/O. Raise status 404 for an id of another kind."""
    with suppress(InvalidArgument):
        if is_conversation_id(conversation_id):
            return store.thread(conversation_id)
    raise _build_missing_error(conversation_id)


async def require_conversation(thread: Thread) -> RevisionToken:
    """Raise status 404 if `thread` does not exist. A write that expects the result cannot re-create it."""
    if not (token := await thread.get_revision_token()).incarnation:
        raise _build_missing_error(thread.id)
    return token


def _reject_unknown_parameters(body: Json, *known_names: str) -> None:
    for name in body:
        if name not in known_names:
            detail = f"Unknown parameter {name!r:.80}. This route accepts {', '.join(known_names)}."
            raise OpenAIRequestError(detail, name[:80], "unknown_parameter")


def parse_metadata(metadata: Any) -> Json:
    if metadata is None:
        return {}
    validate_type(metadata, "metadata", dict)
    if len(metadata) > _MAX_METADATA_PAIRS:
        detail = f"metadata has {len(metadata):,} pairs. The limit is {_MAX_METADATA_PAIRS}."
        raise OpenAIRequestError(detail, "metadata")
    for key, value in metadata.items():
        if len(key) > _MAX_METADATA_KEY_LENGTH:
            detail = f"The metadata key {key!r:.80} has more than {_MAX_METADATA_KEY_LENGTH} characters."
            raise OpenAIRequestError(detail, "metadata")
        validate_type(value, param := f"metadata.{key}", str)
        if len(value) > _MAX_METADATA_VALUE_LENGTH:
            detail = f"{param} has {len(value):,} characters. The limit is {_MAX_METADATA_VALUE_LENGTH}."
            raise OpenAIRequestError(detail, param)
    return dict(metadata)


def _parse_items(items: Any) -> list[Message]:
    validate_type(items, "items", list)
    if len(items) > _MAX_ITEMS_PER_REQUEST:
        detail = f"items has {len(items):,} entries. The limit is {_MAX_ITEMS_PER_REQUEST} per request."
        raise OpenAIRequestError(detail, "items")
    messages: dict[str | None, Message] = {}
    for index, item in enumerate(items):
        message = parse_item(item, param := f"items[{index}]")
        if get_item_type(item) == "item_reference":
            raise OpenAIRequestError(f"{param} is an item_reference. Send the item itself.", param)
        if messages.setdefault(message.id, message) is not message:
            raise OpenAIRequestError(f"{param} repeats the id {message.id!r:.80}.", f"{param}.id")
    return list(messages.values())


async def _reject_stored_items(thread: Thread, messages: list[Message]) -> None:
    for message in messages:
        if message.id is not None and message.id == message.data.get("id"):
            with suppress(NotFound):
                await thread.get(message.id, include_branches=True)
                detail = f"The item {message.id!r:.80} is already in the conversation."
                raise OpenAIRequestError(detail, "items", "item_already_in_conversation")


async def _render_conversation(thread: Thread) -> Response:
    metadata = await thread.metadata.get(*_METADATA_KEY)
    if (info := await thread.info()) is None:
        raise _build_missing_error(thread.id)
    created_at = int(info.created_at.timestamp())
    return build_json_response(
        {"id": thread.id, "object": "conversation", "created_at": created_at, "metadata": metadata or {}}
    )


def create_conversations_router(
    resolve_store: Callable[..., Awaitable[Store]], max_body_bytes: int
) -> APIRouter:
    """Create the router. `resolve_store` is the dependency that returns the store of the request's owner."""
    router = APIRouter(prefix="/conversations", route_class=OpenAIRoute, tags=["conversations"])
    store_dependency = Depends(resolve_store)

    async def resolve_thread(store: Annotated[Store, store_dependency], conversation_id: str) -> Thread:
        return get_conversation_thread(store, conversation_id)

    async def read_body(request: Request, store: Annotated[Store, store_dependency]) -> AsyncIterator[Json]:
        # OpenAI's clients send no body if a call has no arguments.
        headers = request.headers
        if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
            yield {}
            return
        require_json_content_type(request)
        async with open_json_body(request, store.owner, max_body_bytes) as body:
            if not isinstance(body, dict):
                raise OpenAIRequestError("The request body must be a JSON object.", None, "invalid_type")
            yield body

    thread_dependency, body_dependency = Depends(resolve_thread), Depends(read_body, scope="function")

    @router.post("")
    async def create_conversation(
        store: Annotated[Store, store_dependency], body: Annotated[Json, body_dependency]
    ) -> Response:
        """Create a conversation with optional `items` and `metadata`."""
        _reject_unknown_parameters(body, "items", "metadata", "safety_identifier")
        messages = [] if body.get("items") is None else _parse_items(body["items"])
        thread = store.thread(generate_object_id(_ID_PREFIX))
        await thread.append(*messages, metadata={_METADATA_KEY: parse_metadata(body.get("metadata"))})
        return await _render_conversation(thread)

    @router.get("/{conversation_id}")
    async def get_conversation(thread: Annotated[Thread, thread_dependency]) -> Response:
        """Return a conversation's creation time and metadata."""
        return await _render_conversation(thread)

    @router.post("/{conversation_id}")
    async def update_conversation(
        thread: Annotated[Thread, thread_dependency], body: Annotated[Json, body_dependency]
    ) -> Response:
        """Replace a conversation's `metadata`. Null clears it."""
        _reject_unknown_parameters(body, "metadata")
        if "metadata" not in body:
            raise OpenAIRequestError("metadata is required.", "metadata", "missing_required_parameter")
        metadata = {_METADATA_KEY: parse_metadata(body["metadata"])}

        async def write_metadata() -> None:
            await thread.append(expected_revision=await require_conversation(thread), metadata=metadata)

        await retry_on_conflict(write_metadata, None)
        return await _render_conversation(thread)

    @router.delete("/{conversation_id}")
    async def delete_conversation(thread: Annotated[Thread, thread_dependency]) -> Response:
        """Permanently delete a conversation and its items."""
        if not await thread.delete():
            raise _build_missing_error(thread.id)
        return build_json_response({"id": thread.id, "object": "conversation.deleted", "deleted": True})

    @router.post("/{conversation_id}/items")
    async def create_conversation_items(
        thread: Annotated[Thread, thread_dependency], body: Annotated[Json, body_dependency]
    ) -> Response:
        """Append up to 20 `items` atomically."""
        _reject_unknown_parameters(body, "items")
        messages = _parse_items(body.get("items"))

        async def append_items() -> list[str]:
            token = await require_conversation(thread)
            await _reject_stored_items(thread, messages)
            return (await thread.append(*messages, expected_revision=token)).skipped_ids

        erased_ids = await retry_on_conflict(append_items, thread.revision)
        return build_json_response(render_item_list([item for item in messages if item.id not in erased_ids]))

    @router.get("/{conversation_id}/items")
    async def list_conversation_items(
        request: Request, thread: Annotated[Thread, thread_dependency]
    ) -> Response:
        """Return a page of items, selected by the query parameters `after`, `limit` and `order`."""
        query = ItemQuery.from_request(request)
        await require_conversation(thread)
        return build_json_response(await query.read_page(thread))

    @router.get("/{conversation_id}/items/{item_id}")
    async def get_conversation_item(thread: Annotated[Thread, thread_dependency], item_id: str) -> Response:
        """Return one item."""
        return build_json_response(render_item(await require_item(thread, item_id)))

    @router.delete("/{conversation_id}/items/{item_id}")
    async def delete_conversation_item(
        thread: Annotated[Thread, thread_dependency], item_id: str
    ) -> Response:
        """Remove an item, and return the conversation. The thread's earlier revisions keep the item."""
        await require_item(thread, item_id)
        await thread.remove(item_id)
        return await _render_conversation(thread)

    return router
