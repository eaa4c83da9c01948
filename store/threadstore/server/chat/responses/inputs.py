"""The input items of a response, and the thread and parent that they continue."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from threadstore import (
    Conflict,
    InvalidArgument,
    Message,
    NotFound,
    Store,
    Thread,
    compute_fingerprint,
    passages,
    role_of,
)
from threadstore.concurrency import BATCH_SIZE, map_in_batches, run_in_thread_if
from threadstore.messages.serialization import Json
from threadstore.server.chat.admission import InputPlan, compute_key_hash, is_run_active, plan_after_failure
from threadstore.server.chat.history import build_erased_message_error, reject_deleted_thread
from threadstore.server.chat.object_ids import find_thread, find_thread_id, format_item_id
from threadstore.server.chat.request import ChatRequest
from threadstore.server.chat.responses.compaction_items import expand_compaction_items
from threadstore.server.chat.responses.objects import (
    THREAD_PREFIX,
    build_missing_response_error,
    require_response,
)
from threadstore.server.conversations.items import get_id_prefix, get_item_type, parse_item, validate_type
from threadstore.server.conversations.routes import require_conversation
from threadstore.server.errors import OpenAIRequestError


@dataclass(slots=True)
class InputItem:
    data: Json
    """As the upstream gets it."""
    id: str | None
    """The id that the client sent."""
    source: Thread | None = None
    """The thread that has an item with that id, or from which that item was erased."""


def parse_input(value: Any) -> list[Any]:
    """Return the `input` parameter as a list."""
    if value is None:
        return []
    validate_type(value, "input", str, list)
    return [{"role": "user", "content": value}] if isinstance(value, str) else expand_compaction_items(value)


def _remove_id(data: Json) -> Json:
    return {key: value for key, value in data.items() if key != "id"}


async def _find_message(thread: Thread | None, message_id: str | None) -> Message | None:
    if thread is not None and message_id is not None:
        with suppress(NotFound, InvalidArgument):
            return await thread.get(message_id, include_branches=True)
    return None


async def resolve_items(store: Store, context_thread: Thread | None, values: list[Any]) -> list[InputItem]:
    """Validate the items, replace each reference with its item, and restore the upstream's ids."""
    messages = await map_in_batches(
        values,
        lambda batch, start: [
            parse_item(value, f"input[{index}]") for index, value in enumerate(batch, start)
        ],
    )
    items = [
        InputItem(message.data, message.id if message.id == message.data.get("id") else None)
        for message in messages
    ]
    # A re-sent history is usually the end of one transcript, which one query reads.
    recent_thread = find_thread(store, next((item.id for item in reversed(items) if item.id), None))
    recent_messages = (
        {message.id: message for message in await recent_thread.slice(-len(items))} if recent_thread else {}
    )
    for index, item in enumerate(items):
        issuing_thread = find_thread(store, item.id)
        is_reference = get_item_type(item.data) == "item_reference"
        stored = None
        for thread in (context_thread, issuing_thread) if is_reference or issuing_thread else ():
            if thread is not None and stored is None:
                is_recent = recent_thread is not None and thread.id == recent_thread.id
                if stored := (is_recent and recent_messages.get(item.id)) or await _find_message(
                    thread, item.id
                ):
                    item.source = thread
        if is_reference:
            if stored is None:
                detail = f"No item has the id {item.data.get('id')!r:.120}."
                raise OpenAIRequestError(detail, f"input[{index}].id", None, 404)
            item.data = stored.data
        elif issuing_thread is not None:
            if stored is None and await issuing_thread.revision():
                item.source = issuing_thread
            upstream_id = stored.data.get("id") if stored else None
            item.data = _remove_id(item.data) if upstream_id is None else item.data | {"id": upstream_id}
    return items


def find_continued_thread(items: list[InputItem]) -> Thread | None:
    """Return the thread of the earlier response whose items a client has sent again as its history."""
    source = next((item.source for item in reversed(items) if item.source), None)
    return source if source is not None and source.id.startswith(f"{THREAD_PREFIX}_") else None


async def find_previous_leaf(store: Store, response_id: Any) -> tuple[Thread, str | None]:
    """Return the thread and the last item of the response that `previous_response_id` names."""
    run, _ = await require_response(store, response_id, "previous_response_id")
    if is_run_active(run):
        detail = f"The previous response {response_id!r} is still in progress."
        raise OpenAIRequestError(detail, "previous_response_id")
    if run.leaf_id is not None and not await _find_message(run.thread, run.leaf_id):
        raise build_missing_response_error(response_id, "previous_response_id")
    return run.thread, run.leaf_id


@dataclass(frozen=True, slots=True)
class InputPlanner:
    """Each `plan_` method is the `InputSource.plan_input` of one kind of request."""

    thread: Thread
    request: ChatRequest
    items: list[InputItem]
    response_id: str

    async def plan_branch(self, parent_id: str | None, expected_revision: int | None) -> InputPlan:
        """The items follow `parent_id`, which is None in a new thread."""
        messages = await self._build_messages(self.items, is_new_thread=parent_id is None)
        return InputPlan(messages, parent_id, "branch", expected_revision)

    async def plan_append(self, expected_revision: int | None) -> InputPlan:
        """The items follow the transcript of the thread that the header names."""
        if not await self.thread.revision():
            await reject_deleted_thread(self.thread, [item.data for item in self.items])
        for latest_run in await self.thread.list_runs(limit=1):
            if plan := await plan_after_failure(self.thread, self.request, latest_run):
                return plan
        return InputPlan(await self._build_messages(self.items), ..., "enqueue", expected_revision)

    async def plan_conversation(self, expected_revision: int | None) -> InputPlan:
        """The items follow the transcript of a conversation, which admits one response at a time."""
        revision = await require_conversation(self.thread)
        for latest_run in await self.thread.list_runs(limit=1):
            if is_run_active(latest_run):
                if latest_run.fields.get("key_hash") == compute_key_hash(self.request):
                    raise Conflict(f"Run {latest_run.id!r} has just taken the Idempotency-Key.")
                detail = f"The conversation {self.thread.id!r} has a response in progress. Retry shortly."
                raise OpenAIRequestError(detail, "conversation", "conversation_locked")
            if plan := await plan_after_failure(self.thread, self.request, latest_run):
                return plan
        # An item that the conversation already has is not added again.
        items = [item for item in self.items if not await self._is_in_transcript(item)]
        messages = await self._build_messages(items)
        return InputPlan(
            messages, ..., "reject", revision if expected_revision is None else expected_revision
        )

    async def plan_history(self, expected_revision: int | None) -> InputPlan:
        """The items are a whole history. It branches from the stored path, and never edits that path."""
        thread = self.thread
        revision = await thread.get_revision_token()
        # Only the ids that we issued are stable. A Conversations session gives the other items new ones.
        own_ids = {item.id for item in self.items if item.id and find_thread_id(item.id) == thread.id}
        copies = []
        for item in self.items:
            copies.append(Message(_remove_id(item.data), item.id if item.id in own_ids else None))
            own_ids.discard(item.id or "")
        matches = await thread.match_messages(copies)
        # A conversation that reuses a deleted thread's id has none of the deleted one's replies.
        if self.request.mode != "replace" and not any(
            match.status != "new" and role_of(item.data) == "assistant"
            for item, match in zip(self.items, matches, strict=True)
        ):
            await reject_deleted_thread(thread, [item.data for item in self.items])
        if matches[-1].status == "erased":
            raise build_erased_message_error(thread)
        skipped_indexes = [index for index, match in enumerate(matches) if match.status == "erased"]
        items = [item for item, match in zip(self.items, matches, strict=True) if match.status != "erased"]
        stored_ids = (match.id for match in reversed(matches) if match.status in ("current", "inactive"))
        try:
            path = await thread.load(leaf_id=next(stored_ids, None))
        except NotFound as error:
            raise Conflict(str(error)) from None
        shared_count = await run_in_thread_if(len(items) > BATCH_SIZE, _count_shared_items, path, items)
        return InputPlan(
            await self._build_messages(items[shared_count:]),
            path[shared_count - 1].id if shared_count else None,
            "branch",
            revision if expected_revision is None else expected_revision,
            skipped_indexes,
        )

    async def _is_in_transcript(self, item: InputItem) -> bool:
        with suppress(NotFound):
            return item.id is not None and _is_same_item(await self.thread.get(item.id), item)
        return False

    async def _build_messages(self, items: list[InputItem], *, is_new_thread: bool = False) -> list[Message]:
        """An item keeps the id that the client chose, unless the thread has that id already."""
        messages, used_ids = [], set()
        for index, item in enumerate(items):
            item_id = item.id
            if (
                item_id is None
                or item_id in used_ids
                or find_thread_id(item_id) is not None
                or (not is_new_thread and await _find_message(self.thread, item_id))
            ):
                # The leading zero distinguishes the label from that of an output item.
                item_id = format_item_id(f"{get_id_prefix(item.data)}_0{index}", self.response_id)
            used_ids.add(item_id)
            messages.append(Message(item.data, item_id))
        return messages


def _is_same_item(stored: Message, item: InputItem) -> bool:
    # The fingerprint of an item without text, such as reasoning, covers fields that a client may drop.
    if stored.data == item.data or (stored.id == item.id and not passages(stored.data)):
        return True
    return compute_fingerprint(stored.data) == compute_fingerprint(item.data)


def _count_shared_items(path: list[Message], items: list[InputItem]) -> int:
    pairs = enumerate(zip(path, items, strict=False))
    return next((index for index, pair in pairs if not _is_same_item(*pair)), min(len(path), len(items)))
