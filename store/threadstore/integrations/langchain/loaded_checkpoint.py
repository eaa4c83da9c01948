"""Inspect the LangGraph checkpoint that a run started from, for facts that the agent's state lacks.

LangGraph checkpoints a run's input before any hook runs. That input is *unclaimed* until a hook of the
middleware has checked the run's owner and written a `SyncState`.
"""

from collections.abc import Sequence
from typing import Any
from uuid import NIL

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, empty_checkpoint
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, START

from threadstore import InvalidArgument
from threadstore.integrations.blocking.event_loop import wrap_blocking_function
from threadstore.integrations.langchain.sync_record import STATE_KEY, MessageId, SyncState, decode_sync_state

OWNER_KEY = "threadstore_owner"
"""The state key with which `update_state` and `Command(update=)` name the owner of their messages."""
_COMMAND_TASK_ID = str(NIL)


class LoadedCheckpoint:
    """The checkpoint that the run with `config` loaded. `is_blocking` selects the checkpointer's sync API."""

    def __init__(self, config: RunnableConfig, *, is_blocking: bool) -> None:
        self._config, self._is_blocking = config, is_blocking
        configurable = config["configurable"]
        self._checkpointer = configurable.get(CONFIG_KEY_CHECKPOINTER)
        # LangGraph copies the checkpoint_id that the caller passed to the metadata.
        self.is_time_travel = bool(config.get("metadata", {}).get("checkpoint_id"))
        self._namespace: str = configurable["checkpoint_ns"].rpartition("|")[0]
        self.has_parent_state = bool(self._namespace) and self._checkpointer is not None
        # Both keys are private to LangGraph. A run stops at the loaded step + recursion_limit + 2.
        self.is_resuming = bool(configurable.get("__pregel_resuming"))
        self.step: int = configurable["__pregel_scratchpad"].stop - config["recursion_limit"] - 2

    async def find_unclaimed_ids(self, sync: SyncState) -> set[MessageId] | None:
        """Return the ids of its messages if it has input that `sync.owner` never claimed, otherwise None."""
        if sync.step is not None and sync.step >= self.step:
            return None  # No step has run since the last hook, other than those of this run.
        unclaimed = []
        for candidate in await self._list_candidates():
            checkpoint = candidate.checkpoint
            # New input replaces the input of a checkpoint that precedes its run's first step.
            is_pending = self.is_resuming and START in checkpoint["channel_values"]
            version = checkpoint["channel_versions"][START] if is_pending else _get_input_version(checkpoint)
            saved_sync = decode_sync_state(checkpoint["channel_values"], sync.owner)
            if saved_sync.step == sync.step and not _is_claimed(checkpoint, version):
                unclaimed.append((checkpoint, version))
        if unclaimed:
            # After time travel, the claim is in a later checkpoint.
            claimed_versions = {
                version
                for checkpoint, saved_sync in await self._list_sync_states(sync.owner)
                if saved_sync.owner == sync.owner
                and (saved_sync.revision is not None or STATE_KEY not in checkpoint["channel_values"])
                and _is_claimed(checkpoint, version := _get_input_version(checkpoint))
            }
            unclaimed = [each for each in unclaimed if each[1] not in claimed_versions]
        messages = (checkpoint["channel_values"].get("messages", ()) for checkpoint, _ in unclaimed)
        return {message.id for each in messages for message in each} if unclaimed else None

    async def has_unowned_update(self, sync: SyncState, messages: Sequence[BaseMessage]) -> bool:
        """Return True if an update that does not name `sync.owner` changed `messages` since the last hook."""
        last_step = -2 if sync.step is None else sync.step
        if last_step > self.step:
            return False
        # A plain turn adds one message, which is its input, and does not read the checkpointer.
        is_first_hook = self._config["metadata"]["langgraph_node"].endswith(".before_agent")
        input_count = int(is_first_hook and last_step == self.step and not self.is_resuming)
        if sync.has_recorded(messages, max_new_count=input_count):
            return False
        requested_id = self._config.get("metadata", {}).get("checkpoint_id")
        candidates = await self._list_candidates()
        requested = [each for each in candidates if each.checkpoint["id"] == requested_id]
        saved = next(iter(requested or candidates), None)
        while saved and saved.metadata["step"] >= last_step:
            if _has_unowned_command(saved, sync.owner) or _has_refused_messages(saved, sync):
                return True
            if saved.metadata["step"] == last_step:
                break
            parent_config = saved.parent_config
            parent = await self._call_checkpointer("get_tuple", parent_config) if parent_config else None
            if _is_unowned_update(saved, parent, sync.owner):
                return True
            saved = parent
        return False

    async def find_first_owner(self, default: str, *, all_namespaces: bool = False) -> str:
        """Return the owner of the oldest `SyncState` under the run's `thread_id`, or `default`."""
        states = await self._list_sync_states(default, all_namespaces=all_namespaces)
        states.sort(key=lambda state: state[0]["id"])
        return next((sync.owner for saved, sync in states if STATE_KEY in saved["channel_values"]), default)

    async def is_fork(self) -> bool:
        """Return True if `update_state` created it from a checkpoint that was not the latest."""
        candidates = await self._list_candidates()
        if not candidates or (newest := candidates[0]).metadata.get("source") != "update":
            return False
        parent_id = (newest.parent_config or {}).get("configurable", {}).get("checkpoint_id")
        previous = await self._list_checkpoints(before=newest.config, limit=1)
        return any(each.checkpoint["id"] != parent_id for each in previous)

    async def list_metadata(self, namespace: str) -> list[Any]:
        """Return what `put_metadata` saved in `namespace`, newest first."""
        return [saved.metadata for saved in await self._list_namespace(namespace)]

    async def put_metadata(self, namespace: str, metadata: dict[str, Any]) -> None:
        """Save `metadata` in an empty checkpoint, in a `namespace` that no graph reads."""
        metadata = {"source": "update", "step": -1, "parents": {}, **metadata}
        await self._call_checkpointer("put", self._build_query(namespace), empty_checkpoint(), metadata, {})

    async def _list_candidates(self) -> list[CheckpointTuple]:
        """Return the checkpoints that have the loaded one's step number, newest first."""
        return await self._list_checkpoints(filter={"step": self.step}) if self.step >= -1 else []

    async def _list_sync_states(
        self, default_owner: str, *, all_namespaces: bool = False
    ) -> list[tuple[Checkpoint, SyncState]]:
        return [
            (saved.checkpoint, decode_sync_state(saved.checkpoint["channel_values"], default_owner))
            for saved in await self._list_namespace(None if all_namespaces else self._namespace)
        ]

    async def _list_checkpoints(self, **options: Any) -> list[CheckpointTuple]:
        return await self._list_namespace(self._namespace, **options)

    async def _list_namespace(self, namespace: str | None, **options: Any) -> list[CheckpointTuple]:
        if (checkpointer := self._checkpointer) is None:
            return []
        query = self._build_query(namespace)
        if self._is_blocking:
            return list(await wrap_blocking_function(lambda: list(checkpointer.list(query, **options)))())
        return [each async for each in checkpointer.alist(query, **options)]

    def _build_query(self, namespace: str | None) -> RunnableConfig:
        """Return the config of one namespace of the run's `thread_id`, or with None, of all."""
        query = {"thread_id": self._config["configurable"]["thread_id"]}
        return {"configurable": query if namespace is None else query | {"checkpoint_ns": namespace}}

    async def _call_checkpointer(self, method_name: str, *arguments: Any) -> Any:
        if self._is_blocking:
            return await wrap_blocking_function(getattr(self._checkpointer, method_name))(*arguments)
        return await getattr(self._checkpointer, f"a{method_name}")(*arguments)


def _has_unowned_command(saved: CheckpointTuple, owner: str) -> bool:
    """Return True if a `Command(update=)` wrote messages to `saved`, and did not name `owner`."""
    writes = [write[1:] for write in saved.pending_writes or () if write[0] == _COMMAND_TASK_ID]
    return sum(channel == "messages" for channel, _ in writes) > writes.count((OWNER_KEY, owner))


def _has_refused_messages(saved: CheckpointTuple, sync: SyncState) -> bool:
    """Return True if a hook refused a run at `saved`, which has unrecorded messages.

    With `durability="exit"`, that error is the only trace of the run's `Command(update=)`.
    """
    errors = (value for _, channel, value in saved.pending_writes or () if channel == "__error__")
    return any(InvalidArgument.__name__ in repr(error) for error in errors) and not sync.has_recorded(
        saved.checkpoint["channel_values"].get("messages", ())
    )


def _is_unowned_update(saved: CheckpointTuple, parent: CheckpointTuple | None, owner: str) -> bool:
    """Return True if an update created `saved`, wrote messages, and did not name `owner`."""
    old_versions = parent.checkpoint["channel_versions"] if parent else {}
    versions = saved.checkpoint["channel_versions"]
    written = {channel for channel, version in versions.items() if version != old_versions.get(channel)}
    is_owned = OWNER_KEY in written and saved.checkpoint["channel_values"].get(OWNER_KEY) == owner
    return saved.metadata["source"] in ("update", "fork") and "messages" in written and not is_owned


def _get_input_version(checkpoint: Checkpoint) -> Any:
    """Return the channel version of the last input that was merged into the state, or None."""
    return checkpoint["versions_seen"].get(START, {}).get(START)


def _is_claimed(checkpoint: Checkpoint, input_version: Any) -> bool:
    """Return True if a hook wrote after `input_version`. Versions increase across all channels."""
    # In a history from before the middleware was added, a model call stands in for the hook.
    versions = [
        checkpoint["channel_versions"].get(STATE_KEY),
        *checkpoint["versions_seen"].get("model", {}).values(),
    ]
    return input_version is None or any(
        version is not None and version > input_version for version in versions
    )
