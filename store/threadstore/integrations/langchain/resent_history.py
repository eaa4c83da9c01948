"""Resolve a history that a client re-sends, to which LangGraph has assigned new message ids."""

from typing import NamedTuple

from threadstore import Conflict, Message, MessageMatch, Thread
from threadstore.integrations.langchain.recording import locate_superseded


class ResolvedHistory(NamedTuple):
    copy_ids: list[str | None]
    """The messages that the thread supplies, or that repeat a removed or erased message."""
    leaf_id: str | None
    """The stored message that the history's new messages continue, or None if no message determines one."""


async def resolve_history(
    thread: Thread, transcript: list[Message], history: list[Message], *, has_checkpoint: bool
) -> ResolvedHistory:
    """Match `history` to the tree, and store the new messages that precede its last stored message.

    With `has_checkpoint`, the history must start as the transcript does. Otherwise its last turns suffice.

    Raises:
        Conflict: `history` continues a deleted conversation.
    """
    transcript_ids = {message.id for message in transcript}
    preserves_ids = any(message.id in transcript_ids and _is_human(message) for message in history)
    # An id that the client did not choose would make the matcher report its message as new.
    candidates = [
        message
        if message.id in transcript_ids or (preserves_ids and _is_human(message))
        else Message(message.data)
        for message in history
    ]
    if (repeated := _find_repeated_transcript(transcript, history[:-1])) is not None:
        # In an ordinary turn only the last message needs matching, which reads no other row.
        _, last_match = await thread.match_messages(
            [Message(repeated[-1].data, repeated[-1].id), candidates[-1]], partial=True
        )
        matches = [*(MessageMatch("current", message.id) for message in repeated), last_match]
    else:
        matches = await thread.match_messages(candidates)
    if transcript and not has_checkpoint and all(match.status == "new" for match in matches):
        # The last turns of a history, sent again to regenerate a reply, lack only that reply.
        *extended, _ = await thread.match_messages([*candidates, transcript[-1]])
        matches = extended if all(match.status == "current" for match in extended) else matches
    matches = await locate_superseded(thread, matches)
    has_known_reply = any(
        match.status != "new" and message.data["type"] == "ai"
        for message, match in zip(history, matches, strict=True)
    )
    if not has_known_reply and await thread.was_deleted():
        raise Conflict(
            f"Thread {thread.id!r} was deleted, and the run's `messages` continue a conversation. Use a new "
            "thread_id, or delete the graph's checkpoints and send only the new question."
        )
    stored_indexes = [
        index
        for index, match in enumerate(matches)
        if match.status in ("current", "inactive") and history[index].data["type"] != "system"
    ]
    if has_checkpoint and stored_indexes and _skips_first_message(transcript, matches, stored_indexes):
        return ResolvedHistory([], None)
    copy_ids = [
        message.id
        for message, match in zip(history, matches, strict=True)
        if match.status != "new" and match.id != message.id
    ]
    # LangGraph merges a message into the checkpointed one with its id, so that history is incomplete here.
    if not stored_indexes or (has_checkpoint and preserves_ids):
        return ResolvedHistory(copy_ids, None)
    stored_count = stored_indexes[-1] + 1
    leaf_id = matches[stored_count - 1].id
    if inserted_ids := [history[index].id for index in range(stored_count) if matches[index].status == "new"]:
        await thread.create_branch(parent_id=leaf_id)
        path = await thread.load(leaf_id=leaf_id)
        await thread.save(_merge_new_messages(path, history[:stored_count], matches))
    return ResolvedHistory(copy_ids + inserted_ids, leaf_id)


def _is_human(message: Message) -> bool:
    return message.data.get("type") == "human"


def _find_repeated_transcript(transcript: list[Message], history: list[Message]) -> list[Message] | None:
    """Return the messages of `transcript` if `history` has exactly their types, contents and tool calls.

    `history` may omit all tool steps. Return None if it differs in any other way.
    """

    def get_content(message: Message) -> tuple[object, ...]:
        fields = message.data.get("data", {})
        return message.data.get("type"), *map(fields.get, ("content", "tool_calls", "tool_call_id"))

    repeated = transcript
    if len(transcript) != len(history):
        repeated = [message for message in transcript if not _is_tool_step(message)]
    is_equal = list(map(get_content, repeated)) == list(map(get_content, history))
    return repeated if is_equal and repeated and repeated[-1] is transcript[-1] else None


def _skips_first_message(
    transcript: list[Message], matches: list[MessageMatch], stored_indexes: list[int]
) -> bool:
    """Return True if the matches are a later part of the transcript, without its first turn."""
    first_ids = [message.id for message in transcript if message.data.get("type") != "system"][:2]
    first_match = matches[stored_indexes[0]]
    return first_match.status == "current" and first_match.id not in first_ids


def _merge_new_messages(
    path: list[Message], history: list[Message], matches: list[MessageMatch]
) -> list[Message]:
    """Return `path` with each new message of `history` before the stored message that follows it there.

    New messages replace the stored messages that the client omitted at the same location. Tool calls and
    results stay, because many clients never keep them.
    """
    new_messages_by_next_id: dict[str | None, list[Message]] = {}
    new_messages: list[Message] = []
    for message, match in zip(history, matches, strict=False):
        if match.status == "new":
            new_messages.append(message)
        elif match.status in ("current", "inactive"):
            new_messages_by_next_id[match.id], new_messages = new_messages, []
    merged: list[Message] = []
    omitted: list[Message] = []
    for message in path:
        if message.id not in new_messages_by_next_id:
            omitted.append(message)
            continue
        new_messages = new_messages_by_next_id[message.id]
        tool_steps = [each for each in omitted if _is_tool_step(each)]
        if len(omitted) - len(tool_steps) <= len(new_messages):
            omitted = tool_steps
        # Tool steps follow the question that caused them.
        is_question = all(each.data["type"] != "ai" for each in new_messages) and omitted == tool_steps
        merged += [*new_messages, *omitted] if is_question else [*omitted, *new_messages]
        merged.append(message)
        omitted = []
    return merged + omitted


def _is_tool_step(message: Message) -> bool:
    return message.data.get("type") == "tool" or bool(message.data.get("data", {}).get("tool_calls"))
