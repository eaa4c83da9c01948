"""Compare a state's messages with a thread's tree by id, and store the differences on the right branch."""

from contextlib import suppress
from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from threadstore import Message, MessageMatch, NotFound, Thread, compute_fingerprint


async def locate_superseded(thread: Thread, matches: list[MessageMatch]) -> list[MessageMatch]:
    """Give each match of an edited message that message's status. Only removed messages stay `superseded`."""
    latest = {match.id: match.stored for match in matches if match.status == "superseded" and match.stored}
    if not latest:
        return matches
    located = {
        match.id: match
        for match in await thread.match_messages(latest.values(), partial=True)
        if match.status != "superseded"
    }
    return [located.get(match.id, match) for match in matches]


async def match_by_id(thread: Thread, messages: list[Message], loaded: list[Message]) -> list[MessageMatch]:
    """Return a match for each of `messages`. `loaded` is an end of the transcript, which needs no lookup."""
    data_by_id = {message.id: message.data for message in loaded}
    differing = [message for message in messages if data_by_id.get(message.id) != message.data]
    matches = await locate_superseded(thread, await thread.match_messages(differing, partial=True))
    matches_by_id = {message.id: match for message, match in zip(differing, matches, strict=True)}
    return [matches_by_id.get(message.id) or MessageMatch("current", message.id) for message in messages]


@dataclass
class StateChanges:
    """How a state's messages differ from the tree."""

    new_messages: list[Message]
    edits: list[Message]
    """The messages whose id is stored, with content that it never had."""
    inactive_ids: list[str | None]
    current_ids: set[str | None]
    missing_ids: list[str | None]
    """The messages that were erased, removed or deleted, which the state must not store again."""

    def discard_new_messages(self, message_ids: list[str | None]) -> None:
        missing_ids = dict.fromkeys([*self.missing_ids, *message_ids])
        self.missing_ids = list(missing_ids)
        self.new_messages = [message for message in self.new_messages if message.id not in missing_ids]


def classify_messages(
    messages: list[Message], matches: list[MessageMatch], recorded_count: int, unchanged_count: int
) -> StateChanges:
    """Sort `messages` by their `matches`.

    The state stored the first `recorded_count` messages earlier, and has not changed the first
    `unchanged_count`. For those, any difference is a change that was made in the thread.
    """
    changes = StateChanges([], [], [], set(), [])
    for index, (message, match) in enumerate(zip(messages, matches, strict=True)):
        if match.status == "new" and index >= unchanged_count:
            changes.new_messages.append(message)
        elif match.status in ("current", "inactive"):
            if match.status == "current":
                changes.current_ids.add(message.id)
            else:
                changes.inactive_ids.append(message.id)
            # A client's copy of a stored message often lacks its metadata, which is no edit.
            if (
                match.stored
                and index >= unchanged_count
                and (
                    index < recorded_count
                    or compute_fingerprint(message.data) != compute_fingerprint(match.stored.data)
                )
            ):
                changes.edits.append(message)
        else:
            changes.missing_ids.append(message.id)
    return changes


async def find_leaf_id(thread: Thread, changes: StateChanges, last_id: str | None) -> str | None:
    """Return the deepest stored message of the state, or None. `last_id` ends the transcript."""
    if changes.inactive_ids:
        return changes.inactive_ids[-1]
    if last_id in changes.current_ids:
        return last_id
    if changes.current_ids:
        async for message in thread.iterate(newest_first=True):
            if message.id in changes.current_ids:
                return message.id
    return None


async def read_parent_id(thread: Thread, message_id: str | None) -> str | None:
    """Return the id of a message's parent, or None for a first message or a missing one."""
    with suppress(NotFound):
        if message_id is not None and len(path := await thread.load(leaf_id=message_id)) > 1:
            return path[-2].id
    return None


async def derive_branch_ids(
    thread: Thread, messages: list[Message], changes: StateChanges, leaf_id: str | None
) -> dict[str | None, str]:
    """Return new ids for the first edited message and the stored messages after it, by their present ids.

    LangGraph edits a message under its id, but ids are unique across a tree. The new ids depend only on the
    edit, so a client that repeats it returns to the same branch.
    """
    edit = changes.edits[0]
    suffix = xxh3_64_hexdigest(f"{edit.id} {compute_fingerprint(edit.data)}".encode())
    new_ids = {edit.id: f"{edit.id!s:.100}-{suffix}"}
    path_ids = {message.id for message in await thread.load(leaf_id=leaf_id)}
    stored_ids = {*changes.current_ids, *changes.inactive_ids}
    if new_ids[edit.id] in path_ids:
        stored_ids -= path_ids
    for message in messages[messages.index(edit) + 1 :]:
        if message.id in stored_ids:
            new_ids[message.id] = f"{message.id!s:.100}-{suffix}"
    return new_ids


async def apply_edits(thread: Thread, edits: list[Message]) -> None:
    for message in edits:
        with suppress(NotFound):  # The message was erased concurrently.
            await thread.edit(str(message.id), message.data)
