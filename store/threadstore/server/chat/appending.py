"""Input that is only the client's new messages, which follow the transcript's end."""

from collections.abc import Sequence
from contextlib import suppress

from threadstore import Message, MessageMatch, NotFound, Thread, compute_fingerprint
from threadstore.concurrency import NonRetryableConflict
from threadstore.messages.serialization import Json
from threadstore.server.chat.admission import InputPlan, plan_after_failure
from threadstore.server.chat.echoes import adopt_interrupted_reply, is_truncated_reply, merge_echo
from threadstore.server.chat.history import build_erased_message_error, extract_data, reject_deleted_thread
from threadstore.server.chat.request import ChatRequest, count_system_messages, is_reply


def _has_decisive_id(message: Json) -> bool:
    return "id" in message and not is_reply(message)


def _remove_reply_id(message: Json) -> Json:
    """A completion's message has no id, so a client's own id for it would make a re-sent reply look new."""
    if "id" in message and is_reply(message):
        return {key: value for key, value in message.items() if key != "id"}
    return message


async def plan_append(thread: Thread, request: ChatRequest, expected_revision: int | None) -> InputPlan:
    """Plan a run for the messages that the transcript does not already end with. It waits for active runs.

    Raises:
        NonRetryableConflict: If the last message was erased or already answered under its id, or if the
            messages continue a deleted thread.
    """
    sent = request.messages
    if any(not isinstance(data.get("content"), str) or data["role"] != "user" for data in sent) and not (
        await thread.revision()
    ):
        await reject_deleted_thread(thread, sent)
    # Clients prepend their system prompt to every request, even one that has only new messages.
    if start := count_system_messages(sent) % len(sent):
        expected_revision = await _update_system_messages(thread, sent[:start], expected_revision)
    is_plain_input = all(data["role"] == "user" and "id" not in data for data in sent[start:])
    if is_plain_input and len(sent) == start + 1:
        last_messages = await thread.slice(-1)
        if all(is_reply(last.data) and not last.fields.get("interrupted") for last in last_messages):
            return InputPlan(sent[start:], on_conflict="enqueue", expected_revision=expected_revision)

    # The revision is read first, so that a run which starts after the next read causes a conflict.
    revision = await thread.get_revision_token() if expected_revision is None else expected_revision
    if active_runs := await thread.list_runs(active_only=True, limit=1):
        if not is_reply(sent[start]):
            # The transcript ends with another request's input, so an equal message is a new one.
            return InputPlan(sent[start:], on_conflict="enqueue", expected_revision=expected_revision)
        await active_runs[0].wait()  # This client has stopped a reply that is not stored yet.
        revision = await thread.get_revision_token() if expected_revision is None else expected_revision
    for latest_run in await thread.list_runs(limit=1):
        if plan := await plan_after_failure(thread, request, latest_run):
            return plan
    return await _plan_overlapping_input(thread, sent, start, revision)


async def _plan_overlapping_input(thread: Thread, sent: list[Json], start: int, revision: int) -> InputPlan:
    tail = await thread.slice(-len(sent) - 1)
    match_list = await thread.match_messages(map(_remove_reply_id, sent[start:]), partial=True)
    matches = dict(enumerate(match_list, start))
    erased_indexes = [index for index, match in matches.items() if match.status == "erased"]
    if (last_match := match_list[-1]).status == "erased":
        raise build_erased_message_error(thread)

    kept = [sent[index] for index, match in matches.items() if match.status != "erased"]
    if _has_resent_tool_results(extract_data(tail), kept):
        return InputPlan([], tail[-2].id, "branch", revision, erased_indexes)
    if tail and last_match.status == "current" and last_match.id == tail[-1].id:
        if last_match.stored is None or not _has_decisive_id(sent[-1]):
            return InputPlan([], tail[-1].id, "branch", revision, erased_indexes)
    elif last_match.status == "current":
        await _reject_answered_message(thread, str(last_match.id))

    messages: dict[int, Message | Json] = {
        index: sent[index]
        for index, match in matches.items()
        # The append skips a stored id too, but it also rejects one that has other content.
        if match.status != "erased" and (match.status != "current" or _has_decisive_id(sent[index]))
    } or {len(sent) - 1: sent[-1]}
    if tail and (edited := await _resolve_echo(thread, sent, matches, messages, tail[-1])):
        revision = (await thread.edit(str(edited.id), edited, expected_revision=revision)).revision
    return InputPlan(list(messages.values()), ..., "enqueue", revision, erased_indexes)


async def _resolve_echo(
    thread: Thread,
    sent: list[Json],
    matches: dict[int, MessageMatch],
    messages: dict[int, Message | Json],
    last_stored: Message,
) -> Message | None:
    """Handle the client's copy of the last reply. Update `messages`, and return any edit of `last_stored`."""
    for index, match in matches.items():
        if match.id == last_stored.id and match.stored and is_reply(sent[index]):
            data = merge_echo(last_stored.data, _remove_reply_id(sent[index]))
            edited = Message(data, last_stored.id, last_stored.pinned, last_stored.fields)
            return None if data == last_stored.data else edited
    if is_reply(echo := sent[index := min(messages)]):
        # A client can stop reading a reply that the server has already received completely.
        adopted = adopt_interrupted_reply([last_stored], echo)
        if len(messages) > 1 and (adopted or is_truncated_reply(last_stored.data, echo)):
            del messages[index]
            return adopted
        drafts = [draft for draft in await thread.drafts() if draft.parent_id in (None, last_stored.id)]
        messages[index] = adopt_interrupted_reply(reversed(drafts), echo) or echo
    return None


def _has_resent_tool_results(tail: Sequence[Json], sent: Sequence[Json]) -> bool:
    """Return True if `sent` is the tool results that the last reply in `tail` already answers.

    Unlike a user message, a tool result never legitimately occurs twice.
    """
    call_ids = [message.get("tool_call_id") for message in sent if message.get("role") == "tool"]
    if not call_ids or len(tail) <= len(sent) or not is_reply(tail[-1]):
        return False
    # Some models give every call the same id, so the results may belong to the last reply's calls.
    calls = tail[-1].get("tool_calls")
    if isinstance(calls, list) and any(
        isinstance(call, dict) and call.get("id") in call_ids for call in calls
    ):
        return False
    return list(map(compute_fingerprint, tail[-len(sent) - 1 : -1])) == list(map(compute_fingerprint, sent))


async def _reject_answered_message(thread: Thread, message_id: str) -> None:
    with suppress(NotFound):
        if any(is_reply(later.data) for later in (await thread.around(message_id, before=0, after=1))[1:]):
            raise NonRetryableConflict(
                f"Message {message_id!r} of thread {thread.id!r} is already answered. To ask it again, give "
                "it another id."
            )


async def _update_system_messages(
    thread: Thread, system_messages: list[Json], expected_revision: int | None
) -> int | None:
    """Make the transcript start with `system_messages`, and return what `expected_revision` has become."""
    prefix = await thread.slice(0, len(system_messages) + 1)
    if prefix and count_system_messages(extract_data(prefix)) == len(system_messages):
        assert prefix[0].origin is not None
        revision = prefix[0].origin.revision if expected_revision is None else expected_revision
        for previous, data in zip(prefix, system_messages, strict=False):
            if previous.data != data:
                revision = (await thread.edit(str(previous.id), data, expected_revision=revision)).revision
    else:
        snapshot = await thread.load_snapshot()
        other_messages = snapshot.messages[count_system_messages(extract_data(snapshot.messages)) :]
        revision = snapshot.revision if expected_revision is None else expected_revision
        revision = (await thread.save([*system_messages, *other_messages], revision)).revision
    return None if expected_revision is None else revision
