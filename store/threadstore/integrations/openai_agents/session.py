"""`ThreadSession`: an Agents SDK session that stores its items in a thread."""

import json
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, override
from uuid import uuid4

import msgspec
from agents import SessionABC, SessionSettings, TResponseInputItem
from agents.memory import await_session_mutation, coerce_session_settings, resolve_session_limit

# Private to the SDK, and covered by a contract test.
from agents.run_internal.items import strip_internal_input_item_metadata

from threadstore import Compactor, Conflict, InvalidArgument, Message, NotFound, Thread, WriteResult, role_of
from threadstore.concurrency import retry_on_conflict
from threadstore.integrations.errors import build_deleted_thread_error
from threadstore.integrations.openai_agents.callers import is_sub_agent_run, register_run_thread

_RESUME_POINT_KEY = ("openai-agents", "started")
"""The metadata namespace and key of the entry that `RunHistory.save_resume_point` writes."""


@dataclass
class RunHistory:
    """The runner's copy of the thread: the items that it read from the session, and those it added since."""

    revision: int
    """The thread's revision at the time of the read."""
    message_count: int
    """The transcript's length at `revision`. It differs from `len(read_items)` if the runner read a view."""
    read_items: list[Any]
    added_items: list[Any] = field(default_factory=list)
    write_count: int = 0
    """The number of revisions since `revision` that this run accounts for."""

    def is_prefix_of(self, input_items: list[Any]) -> bool:
        """Return True if `input_items` starts with `read_items`."""
        prefix = input_items[: len(self.read_items)]
        return prefix == self.read_items or _normalize_items(prefix) == _normalize_items(self.read_items)

    async def save_resume_point(self, thread: Thread) -> None:
        """Record what this run read, when it compacts or pauses. A resumed run's input starts with it."""
        value = [self.revision, self.message_count, len(self.read_items), _compute_digest(self.read_items)]
        await thread.metadata.set(*_RESUME_POINT_KEY, value)


class ThreadSession(SessionABC):
    """A session that stores its items in a thread.

    Args:
        thread: A thread of an async store.
        compactor: If given, a run starts from the view instead of the transcript.
        session_settings: The SDK's settings, whose `limit` is the default for `get_items`.

    Raises:
        InvalidArgument: `thread` or `compactor` has the wrong type.
    """

    # Private to the SDK, and covered by a contract test. It declares that add_items never evicts old items.
    _preserves_history_on_append = True

    def __init__(
        self,
        thread: Thread,
        compactor: Compactor | None = None,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(thread, Thread):
            raise InvalidArgument(f"thread must be a Thread from store.thread(id), not {thread!r:.80}.")
        if not isinstance(compactor, Compactor | None):
            raise InvalidArgument(f"compactor must be a Compactor, not {compactor!r:.80}.")
        self.thread = thread
        self.compactor = compactor
        self.session_id = thread.id
        self.session_settings = coerce_session_settings({} if session_settings is None else session_settings)
        # CompactingModel sets the first of these, and reads the second.
        self._has_compacting_model = False
        self._run_history: RunHistory | None = None
        self._active_run: object | None = None
        """The SDK's token for the run that first called a `CompactingModel`, until that run ends."""
        self._last_write: WriteResult | None = None
        """The last append, whose messages show whether the thread still exists."""

    @override
    async def get_items(self, limit: int | None = None) -> list[Any]:
        """Return the session's items, oldest first.

        Args:
            limit: The number of most recent items to return. A negative value returns the whole transcript,
                as in `SQLiteSession`. Defaults to `session_settings.limit`.

        Returns:
            The view if the session has a compactor and no limit applies, otherwise items of the transcript.
        """
        if is_sub_agent_run(self.thread):
            return []
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is not None:
            if limit < 0:
                messages = await self.thread.load()
            else:
                messages = await self.thread.slice(-limit, None if limit else 0)
            return [message.data for message in messages]
        if self.compactor is not None:
            # Leave compaction to a CompactingModel, which knows the size of the instructions and tools.
            get_view = self.compactor.peek if self._has_compacting_model else self.compactor.context
            view = await get_view(self.thread)
            items, revision, message_count = view.messages, view.revision, view.transcript_messages
        else:
            snapshot = await self.thread.load_snapshot()
            items = [message.data for message in snapshot.messages]
            revision, message_count = snapshot.revision, len(items)
        if self._has_compacting_model or self.compactor is not None:
            read_items = msgspec.to_builtins(strip_runner_metadata(items))
            self._run_history = RunHistory(revision, message_count, read_items)
        return items

    @override
    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append `items` to the thread in one revision.

        Raises:
            Conflict: `items` continue a run whose thread has been deleted.
        """
        if is_sub_agent_run(self.thread):
            return
        register_run_thread(self.thread)
        # An item id can occur many times in a session, so it cannot serve as the message id.
        messages = [
            Message(dict(item), uuid4().hex) if isinstance(item, dict) and "id" in item else item
            for item in items
        ]
        if not messages:
            return
        await await_session_mutation(self._append_messages(items, messages))
        if (history := self._run_history) is not None:
            history.added_items += deepcopy(strip_runner_metadata(items))
            history.write_count += 1
            if self._has_compacting_model and _is_awaiting_approval(items):
                await history.save_resume_point(self.thread)

    @override
    async def pop_item(self) -> TResponseInputItem | None:
        """Remove and return the last item, or None if there is none. It becomes an inactive branch."""
        if is_sub_agent_run(self.thread):
            return None
        item: TResponseInputItem | None = await await_session_mutation(self._remove_last_item())
        return item

    @override
    async def clear_session(self) -> None:
        """Remove all items. They become an inactive branch."""
        if is_sub_agent_run(self.thread):
            return
        self._last_write = None
        await await_session_mutation(self.thread.save([]))

    async def _append_messages(self, items: list[Any], messages: list[Any]) -> None:
        roles = [role_of(item) if isinstance(item, dict) else None for item in items]
        last_write = self._last_write
        try:
            if "user" in roles:
                result = await self.thread.append(*messages)
            else:
                result = await self._continue_run(messages, last_write, starts_with_output=roles[0] == "tool")
        except Conflict:
            self._last_write = None
            raise
        if result.skipped_ids and set(roles) <= {"user", "system"}:
            result = await self._store_skipped_input(messages, result)
        self._last_write = result if result.inserted else last_write

    async def _continue_run(
        self, messages: list[Any], last_write: WriteResult | None, *, starts_with_output: bool
    ) -> WriteResult:
        """Append a run's replies or tool outputs, unless the thread was deleted since the run started."""
        is_deleted = False
        if last_write is not None:
            with suppress(Conflict):
                return await self.thread.append(*messages, expected_revision=last_write.revision)
            [match] = await self.thread.match_messages([Message({}, last_write.ids[-1])], partial=True)
            is_deleted = match.status == "new"
        elif starts_with_output:  # A run that is resumed from a RunState.
            is_deleted = not await self.thread.revision()
        if is_deleted:
            raise build_deleted_thread_error(self.thread)
        return await self.thread.append(*messages)

    async def _store_skipped_input(self, messages: list[Any], result: WriteResult) -> WriteResult:
        """Store the items of a run's input that `append` took for copies of erased messages.

        The runner adds each item once, so input without any model output is not a re-sent history.
        """
        skipped_ids = set(result.skipped_ids)
        stored_ids = set(result.ids) - skipped_ids
        batch = [
            Message(
                getattr(message, "data", message), uuid4().hex if message_id in skipped_ids else message_id
            )
            for message, message_id in zip(messages, result.ids, strict=True)
        ]

        async def try_save() -> WriteResult:
            transcript = await self.thread.load()
            others = [message for message in transcript if message.id not in stored_ids]
            indexes = (index for index, message in enumerate(transcript) if message.id in stored_ids)
            start = next(indexes, len(others))
            return await self.thread.save([*others[:start], *batch, *others[start:]])

        return await retry_on_conflict(try_save, self.thread.revision, max_attempts=None)

    async def _restore_run_history(self, input_items: list[Any]) -> None:
        """Rebuild `_run_history` for a run resumed after an approval, which does not call `get_items`."""
        await self.get_items()
        current = self._run_history
        if current is None or current.is_prefix_of(input_items):
            return
        if resume_point := await self.thread.metadata.get(*_RESUME_POINT_KEY):
            revision, message_count, read_count, digest = resume_point
            if _compute_digest(input_items[:read_count]) == digest:
                added_messages = await self.thread.slice(message_count)
                self._run_history = RunHistory(
                    revision=revision,
                    message_count=message_count,
                    read_items=deepcopy(input_items[:read_count]),
                    added_items=strip_runner_metadata([message.data for message in added_messages]),
                    write_count=current.revision - revision,
                )

    async def _remove_last_item(self) -> Any:
        async def try_remove() -> Any:
            snapshot = await self.thread.load_snapshot(-2)
            if not snapshot.messages:
                return None
            *parents, message = snapshot.messages
            parent_id = parents[0].id if parents else None
            try:
                await self.thread.create_branch(parent_id=parent_id, expected_revision=snapshot.revision)
            except NotFound as error:
                raise Conflict(f"Message {parent_id!r} was removed by a concurrent writer.") from error
            return message.data

        # Any number of concurrent pops must all succeed.
        return await retry_on_conflict(try_remove, None, max_attempts=None)


def strip_runner_metadata(items: list[Any]) -> list[Any]:
    """Return `items` without the keys that the runner stores in a session but never sends to a model."""
    return list(map(strip_internal_input_item_metadata, items))


def _normalize_items(items: list[Any]) -> list[Any]:
    """Return `items` as they are after `RunState.to_json`, which rewrites assistant messages."""

    def normalize_item(item: Any) -> Any:
        if not isinstance(item, dict) or item.get("role") != "assistant":
            return item
        if isinstance(text := item.get("content"), str):
            item = {**item, "content": [{"type": "output_text", "text": text}]}
        return {"status": "completed", **item}

    return list(map(normalize_item, items))


def _compute_digest(items: list[Any]) -> str:
    return sha256(json.dumps(_normalize_items(items), sort_keys=True, default=repr).encode()).hexdigest()


def _is_awaiting_approval(items: list[Any]) -> bool:
    """Return True if `items` has an approval request, or a tool call without its output.

    The runner saves a call together with its output, unless it pauses for an approval.
    """
    dict_items = [item for item in items if isinstance(item, dict)]
    call_id_counts = Counter(item["call_id"] for item in dict_items if isinstance(item.get("call_id"), str))
    has_unpaired_call = 1 in call_id_counts.values()
    return has_unpaired_call or any(item.get("type") == "mcp_approval_request" for item in dict_items)
