"""Input that is the client's whole history: the transcript becomes that history.

`thread.match_messages` decides which messages are re-sent. Each write expects the revision that was read
before the match.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from threadstore import Conflict, Message, MessageMatch, NotFound, Thread, compute_fingerprint, role_of
from threadstore.concurrency import NonRetryableConflict, run_in_thread_if
from threadstore.messages.serialization import Json
from threadstore.server.chat.admission import InputPlan
from threadstore.server.chat.echoes import adopt_interrupted_reply, is_truncated_reply, merge_echo
from threadstore.server.chat.request import ChatRequest, count_system_messages, is_reply

_MAX_SEARCHED_BRANCHES = 20
_MAX_INLINE_MESSAGES = 500


def extract_data(messages: Sequence[Message]) -> list[Json]:
    return [message.data for message in messages]


def _normalize_reply(message: Json) -> Json:
    """Remove the empty fields that SDKs add to a reply, so that it matches its stored form exactly."""
    if not is_reply(message) or (len(message) == 2 and "content" in message):
        return message
    return {key: value for key, value in message.items() if key != "id" and (value or key == "content")}


def build_erased_message_error(thread: Thread, alternative: str = "") -> NonRetryableConflict:
    return NonRetryableConflict(
        f"The request's last message was erased from thread {thread.id!r}, so it cannot be answered. "
        f"Send another message{alternative}."
    )


async def reject_deleted_thread(thread: Thread, sent: list[Json]) -> None:
    """Raise `NonRetryableConflict` if `sent` continues a deleted conversation instead of starting one."""
    if any(role_of(message) in ("assistant", "tool") for message in sent) and await thread.was_deleted():
        raise NonRetryableConflict(
            f"Thread {thread.id!r} was deleted, and the request continues a conversation. Start a new "
            "conversation, or use a new X-Thread-Id, or store the history with `X-Thread-Mode: replace`."
        )


async def plan_history(thread: Thread, request: ChatRequest, expected_revision: int | None) -> InputPlan:
    """Plan a run that answers the request's history, whose re-sent messages keep their ids on any branch.

    Raises:
        NonRetryableConflict: If the last message was erased. Unless the mode is `replace`, also if the
            history is another conversation than the thread's, or continues a deleted thread.
    """
    sent = request.messages
    normalized = list(map(_normalize_reply, sent))
    info = await thread.info()
    revision, stored_count = (info.revision, info.message_count) if info else (0, 0)
    if expected_revision is None:
        expected_revision = revision
    elif expected_revision != revision:
        raise Conflict(f"Thread {thread.id!r} is no longer at revision {expected_revision}.")
    matches = await thread.match_messages(normalized)
    if matches[-1].status == "erased":
        alternative = ", or store this one as a new message with `X-Thread-Mode: append`"
        raise build_erased_message_error(thread, alternative)
    if not _is_related_by_reply(sent, matches) and (
        leaf_id := await _find_trimmed_branch(thread, normalized, matches)
    ):
        result = await thread.create_branch(parent_id=leaf_id, expected_revision=expected_revision)
        if result.revision != revision:
            return await plan_history(thread, request, result.revision)
    if request.mode != "replace":
        if not revision or await _has_only_unknown_replies(thread, sent, matches):
            await reject_deleted_thread(thread, sent)
        if stored_count:
            await _reject_unrelated_history(thread, sent, matches)

    messages = await _resolve_history(thread, sent, normalized, matches)
    skipped_indexes = await _find_unlocated_erased_messages(thread, sent, matches)
    for index in skipped_indexes:
        del messages[index]
    is_extension = revision and _is_extension(messages, matches, stored_count)
    if is_extension:  # An ordinary turn: the run's own commit stores the new messages.
        parent_id = matches[stored_count - 1].id
        plan = InputPlan(list(messages.values())[stored_count:], parent_id, "branch", expected_revision)
    elif not revision and not await thread.was_deleted():
        plan = InputPlan(list(messages.values()), None, "branch", expected_revision)
    else:
        # Without an expected revision, a save refuses the opening of the deleted conversation.
        may_be_stale = not revision and request.mode != "replace"
        result = await thread.save(messages.values(), None if may_be_stale else expected_revision)
        skipped_ids = set(result.skipped_ids)
        if result.ids[-1] in skipped_ids:
            raise build_erased_message_error(thread)
        ids = zip(messages, result.ids, strict=True)
        skipped_indexes |= {index for index, message_id in ids if message_id in skipped_ids}
        plan = InputPlan([], result.ids[-1], skipped_indexes=sorted(skipped_indexes))
    stored_indexes = (index for index in messages if index not in skipped_indexes)
    plan.foreign_echoes = {
        transcript_index: (_get_data(messages[index]), normalized[index])
        for transcript_index, index in enumerate(stored_indexes)
        if (stored := matches[index].stored) and stored.fields.get("model") != request.model
    }
    return plan


def _get_data(message: Message | Json) -> Json:
    return message.data if isinstance(message, Message) else message


def _is_extension(
    messages: dict[int, Message | Json], matches: list[MessageMatch], stored_count: int
) -> bool:
    """Return True if `messages` are the unchanged transcript, followed only by messages that are new."""
    return (
        0 < stored_count <= len(messages) == len(matches)
        and all(
            match.status == "current"
            and isinstance(message, dict)
            and "id" not in message  # Messages that match by id may have been reordered.
            and (match.stored is None or match.stored.data == message)
            for message, match in zip(messages.values(), matches[:stored_count], strict=False)
        )
        and all(match.status == "new" and not match.equals_erased for match in matches[stored_count:])
    )


def _is_related_by_reply(sent: list[Json], matches: list[MessageMatch]) -> bool:
    """Return False if `sent` has replies, and the matcher has found none of them."""
    statuses = {match.status for data, match in zip(sent, matches, strict=True) if is_reply(data)}
    return statuses != {"new"}


async def _find_trimmed_branch(thread: Thread, sent: list[Json], matches: list[MessageMatch]) -> str | None:
    """Return the last message that a history without its start shares with an inactive branch, or None.

    The matcher follows an inactive branch only from the point where it leaves the transcript.
    """
    window = sent[(system_count := count_system_messages(sent)) :]
    if matches[system_count].status == "current" and matches[system_count].id == next(
        (first.id for first in await thread.slice(system_count, system_count + 1)), None
    ):
        return None
    if not (leaves := await thread.list_leaves()):
        return None

    async def compute_keys(messages: list[Json]) -> list[str]:
        is_large = len(messages) > _MAX_INLINE_MESSAGES
        return await run_in_thread_if(is_large, lambda: list(map(compute_fingerprint, messages)))

    keys = await compute_keys(window)
    index_by_key = {key: index for index, key in enumerate(keys) if is_reply(window[index])}
    leaf_keys = await compute_keys(extract_data(leaves))
    # A client that continues a branch sends its leaf. Otherwise the newest branches are the likeliest.
    order = sorted(range(len(leaves)), key=lambda index: (leaf_keys[index] in index_by_key, index))
    for leaf_index in reversed(order[-_MAX_SEARCHED_BRANCHES:]):
        path = await thread.load(leaf_id=leaves[leaf_index].id)
        path_keys = await compute_keys(extract_data(path))
        for end in reversed(range(len(path))):
            if (index := index_by_key.get(path_keys[end])) is not None:
                previous_key = keys[max(index - 1, 0) : index]
                if path_keys[end - len(previous_key) : end] == previous_key:
                    return path[end].id
    return None


async def _has_only_unknown_replies(thread: Thread, sent: list[Json], matches: list[MessageMatch]) -> bool:
    """Return True if `sent` has replies, and the thread has none of them, even as an interrupted reply.

    A conversation that reuses a deleted thread's id can start with the same message as the deleted one.
    """
    if any(match.status != "new" and is_reply(data) for data, match in zip(sent, matches, strict=True)):
        return False
    if (first_reply := next(filter(is_reply, sent), None)) is None:
        return False
    stored = [*await thread.drafts(), *await thread.slice(-1)]
    return not any(
        is_truncated_reply(message.data, first_reply) or is_truncated_reply(first_reply, message.data)
        for message in stored
    )


async def _find_unlocated_erased_messages(
    thread: Thread, sent: list[Json], matches: list[MessageMatch]
) -> set[int]:
    """Return the indexes of erased messages whose location the matcher lost, as a trimmed history causes.

    A message up to the last reply was sent before, unless it follows the whole transcript: a client may have
    continued that with another server.
    """
    if not (
        indexes := {index for index, match in enumerate(matches) if match.equals_erased and not match.id}
    ):
        return indexes
    end = max((index + 1 for index, data in enumerate(sent[:-1]) if is_reply(data)), default=0)
    if min(indexes) < end:
        transcript = await _load_without_system_messages(thread)
        index_by_id = {match.id: index for index, match in enumerate(matches)}
        matched_indexes = [index_by_id.get(message.id, -1) for message in transcript]
        if transcript and all(previous < index for previous, index in pairwise([-1, *matched_indexes])):
            end = min(end, matched_indexes[-1])
    return {index for index in indexes if index < end}


async def _load_without_system_messages(thread: Thread) -> list[Message]:
    transcript = await thread.load()
    return transcript[count_system_messages(extract_data(transcript)) :]


async def _reject_unrelated_history(thread: Thread, sent: list[Json], matches: list[MessageMatch]) -> None:
    """Catch a client that sends only its new message without append mode, or that reuses a thread id."""
    system_count = count_system_messages(sent)
    for message, match in zip(sent[system_count:], matches[system_count:], strict=True):
        if match.status != "new" and (is_reply(message) or match.status != "current"):
            return
    first_messages = (await _load_without_system_messages(thread))[:1]
    if first_messages and all(match.id != first_messages[0].id for match in matches):
        raise NonRetryableConflict(
            f"`messages` contains neither the first message nor a reply of thread {thread.id!r}. Send the "
            "complete history, or only new messages with `X-Thread-Mode: append`, or use a new X-Thread-Id. "
            "To start another branch of this thread, send `X-Thread-Mode: replace`."
        )


async def _resolve_history(
    thread: Thread, sent: list[Json], normalized: list[Json], matches: list[MessageMatch]
) -> dict[int, Message | Json]:
    """Return the message to save for each index of `sent`. A plain dict keeps its stored pin and fields."""
    messages: dict[int, Message | Json] = {}
    parent_id, has_seen_new_reply = None, False
    for index, (data, match) in enumerate(zip(sent, matches, strict=True)):
        if match.is_exact and match.status == "current":
            messages[index], parent_id = normalized[index], match.id
            continue
        stored = match.stored
        if match.status == "superseded" and stored is None:
            with suppress(NotFound):
                stored = (await thread.versions(str(match.id)))[-1]
        if match.status == "erased":
            messages[index] = Message(data, match.id)  # The save skips it, and records its new location.
            continue
        if stored is not None:
            echo = normalized[index]
            messages[index] = _resolve_changed_copy(echo, stored, is_current=match.status == "current")
        elif match.status == "new" and is_reply(data) and not has_seen_new_reply:
            has_seen_new_reply = True
            candidates = await _list_interrupted_replies(thread, parent_id)
            messages[index] = adopt_interrupted_reply(candidates, data) or data
        else:
            messages[index] = data if match.status == "new" else normalized[index]
        resolved = messages[index]
        parent_id = resolved.id if isinstance(resolved, Message) else match.id
    return messages | await _edit_system_messages(thread, sent, matches)


async def _list_interrupted_replies(thread: Thread, parent_id: str | None) -> list[Message]:
    """Return the drafts below `parent_id`, and the transcript's last message if it is below `parent_id`."""
    # A draft that 0.1.0 stored has no parent.
    drafts = [draft for draft in reversed(await thread.drafts()) if draft.parent_id in (None, parent_id)]
    tail = await thread.slice(-2)
    return drafts + (tail[1:] if tail and tail[0].id == parent_id else [])


def _resolve_changed_copy(sent: Json, stored: Message, *, is_current: bool) -> Message | Json:
    """Merge the echo of a reply with its stored form. Any other change is an edit, as of `cache_control`."""
    if is_reply(sent) and (is_current or compute_fingerprint(sent) == compute_fingerprint(stored.data)):
        sent = merge_echo(stored.data, sent)
    if is_current and sent == stored.data and "id" not in stored.data:
        return stored.data  # A save of plain dicts that only appends reads no stored row.
    return Message(sent, stored.id, stored.pinned, stored.fields)


async def _edit_system_messages(
    thread: Thread, sent: list[Json], matches: list[MessageMatch]
) -> dict[int, Message]:
    """Give each changed system message the id of the stored one at its index, if their number is the same."""
    system_count = count_system_messages(sent)
    new_indexes = [index for index in range(system_count) if matches[index].id is None]
    stored = await thread.slice(0, system_count + 1) if new_indexes else []
    if count_system_messages(extract_data(stored)) != system_count:
        return {}
    matched_ids = {match.id for match in matches}
    return {
        index: Message(sent[index], stored[index].id, stored[index].pinned, stored[index].fields)
        for index in new_indexes
        if stored[index].id not in matched_ids
    }
