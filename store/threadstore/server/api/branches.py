"""Routes for a thread's tree: create, switch and list branches, and match a client's messages to it."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec

from threadstore import Thread, WriteResult
from threadstore.server.api.envelopes import convert_envelopes
from threadstore.server.api.routing import IfMatch, RouteRegistry, run_conditional_write
from threadstore.server.api.schemas import (
    Envelope,
    RequestBody,
    RevisionedResponse,
    StoredMessage,
    get_read_revision,
    to_stored_messages,
)


class Branch(RequestBody):
    parent_id: str | None
    messages: list[Envelope] = msgspec.field(default_factory=list)
    activate: bool = True


class Switch(RequestBody):
    to: str


class Match(RequestBody):
    messages: list[Envelope]
    partial: bool = False


@dataclass
class BranchMessages(RevisionedResponse):
    messages: list[StoredMessage]


@dataclass
class BranchPoints(RevisionedResponse):
    branch_points: dict[str, list[str]]


@dataclass
class MatchedMessage:
    status: str
    id: str | None
    stored: StoredMessage | None


@dataclass
class MatchList(RevisionedResponse):
    matches: list[MatchedMessage]


def add_routes(routes: RouteRegistry) -> None:
    @routes.add("POST", "/threads/{thread_id}/branches")
    async def create_branch(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Branch
    ) -> WriteResult:
        """Store `messages` as a new continuation of `parent_id`, or of the root if that is null.

        If `activate`, that path becomes the transcript. With no messages, the transcript ends at `parent_id`.
        """
        write = partial(thread.create_branch, parent_id=body.parent_id, activate=body.activate)
        messages = await convert_envelopes(thread, body.messages)
        return await run_conditional_write(thread, expected_revision, write, *messages)

    @routes.add("POST", "/threads/{thread_id}/switch")
    async def switch_branch(
        thread: Annotated[Thread, routes.thread], expected_revision: IfMatch, body: Switch
    ) -> WriteResult:
        """Make the transcript the path through the message `to`, down to its last active leaf."""
        return await run_conditional_write(thread, expected_revision, thread.switch_branch, body.to)

    @routes.add("GET", "/threads/{thread_id}/messages/{message_id}/siblings")
    async def list_siblings(thread: Annotated[Thread, routes.thread], message_id: str) -> BranchMessages:
        """List the messages that have the same parent as a message, including itself, oldest first."""
        siblings = await thread.list_siblings(message_id)
        return BranchMessages(get_read_revision(siblings[0]), to_stored_messages(siblings))

    # The next three routes read the revision first, so that a concurrent write makes their ETag stale.

    @routes.add("GET", "/threads/{thread_id}/branch-points")
    async def list_branch_points(thread: Annotated[Thread, routes.thread]) -> BranchPoints:
        """Map the id of each transcript message that has siblings to all of their ids, oldest first."""
        return BranchPoints(await thread.revision(), await thread.list_branch_points())

    @routes.add("GET", "/threads/{thread_id}/leaves")
    async def list_leaves(thread: Annotated[Thread, routes.thread]) -> BranchMessages:
        """List the last message of each inactive branch, oldest first. Pass its id as `leaf_id`."""
        return BranchMessages(await thread.revision(), to_stored_messages(await thread.list_leaves()))

    @routes.add("POST", "/threads/{thread_id}/match")
    async def match_messages(thread: Annotated[Thread, routes.thread], body: Match) -> MatchList:
        """Return whether each message is current, inactive, superseded, erased or new. This never writes."""
        revision = await thread.revision()
        messages = await convert_envelopes(thread, body.messages)
        matches = [
            MatchedMessage(
                match.status, match.id, StoredMessage.from_message(match.stored) if match.stored else None
            )
            for match in await thread.match_messages(messages, partial=body.partial)
        ]
        return MatchList(revision, matches)
