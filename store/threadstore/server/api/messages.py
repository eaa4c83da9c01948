"""Routes that read and write a thread's transcript, messages and drafts."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse
from msgspec import UNSET, UnsetType

from threadstore import Message, Thread, WriteResult
from threadstore.messages.serialization import Json
from threadstore.server.api.envelopes import convert_envelopes, restore_bytes
from threadstore.server.api.routing import (
    IfMatch,
    LeafIdQuery,
    LimitQuery,
    NonNegativeQuery,
    RouteRegistry,
    build_etag_header,
    require_revision,
    run_conditional_write,
)
from threadstore.server.api.schemas import (
    Envelope,
    ReadableList,
    RequestBody,
    RevisionedResponse,
    RevisionNumber,
    StoredMessage,
    build_readable_list,
    get_read_revision,
    to_stored_messages,
)
from threadstore.server.encoding import PRIVATE_HEADERS, encode_json_bytes

_ENCODING_BATCH_SIZE = 500


class Append(RequestBody):
    messages: list[Envelope]


class Save(RequestBody):
    messages: list[Envelope]
    revision: RevisionNumber | None = None


class MessageChange(RequestBody):
    data: Json | UnsetType = UNSET
    pinned: bool | UnsetType = UNSET
    fields: Json | UnsetType = UNSET


@dataclass
class Transcript(RevisionedResponse):
    messages: list[StoredMessage]


@dataclass
class MessagePage(Transcript):
    next: str | None
    previous: str | None


@dataclass
class OneMessage(RevisionedResponse):
    message: StoredMessage


@dataclass
class DraftList(ReadableList):
    parent_ids: list[str | None]


async def _stream_transcript(revision: int, messages: list[Message]) -> AsyncIterator[bytes]:
    """Yield the JSON of a `Transcript` in batches, so that encoding does not block the event loop."""
    yield b'{"revision":%d,"messages":[' % revision
    for start in range(0, len(messages), _ENCODING_BATCH_SIZE):
        json_array = encode_json_bytes(to_stored_messages(messages[start : start + _ENCODING_BATCH_SIZE]))
        yield (b"," if start else b"") + json_array[1:-1]
        await asyncio.sleep(0)
    yield b"]}"


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("GET", "/threads/{thread_id}/transcript", response_model=Transcript)
    async def load_transcript(
        thread: Annotated[Thread, routes.thread], at: NonNegativeQuery = None, leaf_id: LeafIdQuery = None
    ) -> Transcript | Response:
        """Return every message at the current revision, or at revision `at`. An unknown thread is empty."""
        if leaf_id is not None:
            messages = await thread.load(at, leaf_id=leaf_id)
            revision = get_read_revision(messages[0])
        elif at is None:
            snapshot = await thread.load_snapshot()
            messages, revision = snapshot.messages, snapshot.revision
        else:
            messages, revision = await thread.load(at), at
        if len(messages) <= _ENCODING_BATCH_SIZE:
            return Transcript(revision, to_stored_messages(messages))
        headers = PRIVATE_HEADERS | build_etag_header(revision)
        return StreamingResponse(_stream_transcript(revision, messages), 200, headers, "application/json")

    @routes.add("PUT", "/threads/{thread_id}/transcript")
    async def save_transcript(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Save
    ) -> WriteResult:
        """Make the transcript equal to `messages`, writing only the difference."""
        if expected_revision is None:
            expected_revision = body.revision
        if expected_revision is None and any(envelope.version for envelope in body.messages):
            raise HTTPException(
                428,
                "`messages` were read from the store, so saving them without a revision could remove "
                "messages written since. Send the transcript's revision as `revision` or in If-Match.",
            )
        messages = await convert_envelopes(thread, body.messages)
        return await run_conditional_write(thread, expected_revision, thread.save, messages)

    @routes.add("GET", "/threads/{thread_id}/messages", name="page_messages")
    async def list_messages(
        thread: Annotated[Thread, routes.thread],
        limit: LimitQuery = 50,
        after: str | None = None,
        before: str | None = None,
        newest_first: bool = False,
        role: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        include_media: bool = True,
    ) -> MessagePage:
        """Return a page of messages. `after` and `before` take a message id, or `next` or `previous`."""
        revision = await thread.revision()
        page = await thread.page(
            limit=limit,
            after=after,
            before=before,
            newest_first=newest_first,
            role=role,
            tool=tool,
            since=since,
            until=until,
            include_media=include_media,
        )
        revision = get_read_revision(page[0]) if page else revision
        return MessagePage(revision, to_stored_messages(page.items), page.next, page.previous)

    @routes.add("POST", "/threads/{thread_id}/messages")
    async def append_messages(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Append
    ) -> WriteResult:
        """Append messages. A message that is already stored under its id is skipped, so a retry is safe."""
        messages = await convert_envelopes(thread, body.messages)
        return await run_conditional_write(thread, expected_revision, thread.append, *messages)

    @routes.add("GET", "/threads/{thread_id}/messages/{message_id}")
    async def get_message(thread: Annotated[Thread, routes.thread], message_id: str) -> OneMessage:
        """Return a message, with the thread revision at which it was read."""
        message = await thread.get(message_id)
        return OneMessage(get_read_revision(message), StoredMessage.from_message(message))

    @routes.add("PATCH", "/threads/{thread_id}/messages/{message_id}")
    async def edit_message(
        thread: Annotated[Thread, routes.thread],
        message_id: str,
        expected_revision: IfMatch,
        body: MessageChange,
    ) -> WriteResult:
        """Replace each of `data`, `pinned` and `fields` that the body contains."""
        if body.fields is UNSET and body.data is UNSET and body.pinned is not UNSET:
            write = thread.pin if body.pinned else thread.unpin
            return await run_conditional_write(thread, expected_revision, write, message_id)
        await require_revision(thread, expected_revision)
        message = await thread.get(message_id)
        for name in body.__struct_fields__:
            if (value := getattr(body, name)) is not UNSET:
                setattr(message, name, restore_bytes(getattr(message, name), value))
        if body.fields is UNSET and body.pinned is UNSET and body.data is not UNSET:
            return await run_conditional_write(
                thread, expected_revision, thread.edit, message_id, message.data
            )
        if expected_revision is None:
            # The omitted attributes come from the read above, and must not overwrite a later write.
            return await thread.edit(message_id, message, expected_revision=get_read_revision(message))
        return await run_conditional_write(thread, expected_revision, thread.edit, message_id, message)

    @routes.add("DELETE", "/threads/{thread_id}/messages/{message_id}")
    async def remove_message(
        thread: Annotated[Thread, routes.thread], message_id: str, expected_revision: IfMatch
    ) -> WriteResult:
        """Remove a message from the transcript. Earlier revisions still contain it."""
        return await run_conditional_write(thread, expected_revision, thread.remove, message_id)

    @routes.add("GET", "/threads/{thread_id}/drafts")
    async def list_drafts(thread: Annotated[Thread, routes.thread]) -> DraftList:
        """List the thread's drafts, which are its unfinished replies, and the message that each continues."""
        drafts = await thread.drafts()
        readable_list = await build_readable_list(drafts)
        return DraftList(
            readable_list.messages, readable_list.readings, [draft.parent_id for draft in drafts]
        )

    @routes.add("DELETE", "/threads/{thread_id}/drafts/{message_id}", status=204)
    async def discard_draft(thread: Annotated[Thread, routes.thread], message_id: str) -> None:
        """Delete a draft."""
        await thread.discard_draft(message_id)
