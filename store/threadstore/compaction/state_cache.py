"""The cache of view states, which makes a turn read only the messages that are new since the last one."""

from typing import Any

from msgspec.structs import replace

from threadstore.compaction.calibration import ModelCalibration, parse_calibration
from threadstore.compaction.entries import (
    EntryFactory,
)
from threadstore.compaction.sources import TranscriptSnapshot, TranscriptSource
from threadstore.compaction.state import ViewState, apply_delta, load_state
from threadstore.compaction.tails import TailReadLimit
from threadstore.compaction.thresholds import (
    ANALYSIS_OVERHEAD_BYTES,
    MAX_INLINE_ANALYSIS_BYTES,
)
from threadstore.concurrency import run_in_thread_if
from threadstore.invalidation import ContentCache
from threadstore.namespaces import CALIBRATIONS, CHECKPOINTS
from threadstore.storage.metadata import VersionedValue
from threadstore.storage.snapshots import ThreadDelta, count_body_bytes

_CACHE_CAPACITY_BYTES = 32 * 2**20
_MAX_CACHED_THREADS = 512


def _is_slow_to_apply(state: ViewState, delta: ThreadDelta) -> bool:
    last_group = state.raw_entries[state.last_group_raw_offset :]
    body_bytes = count_body_bytes(delta.rows) + sum([entry.body_length for entry in last_group])
    overhead_bytes = ANALYSIS_OVERHEAD_BYTES * (len(delta.rows) + len(last_group))
    return body_bytes + overhead_bytes > MAX_INLINE_ANALYSIS_BYTES


def _get_cache_size(state: ViewState) -> int:
    return max(state.memory_bytes, _CACHE_CAPACITY_BYTES // _MAX_CACHED_THREADS)


class ViewStateCache:
    """The view states of recent threads. Each read is validated against the source, so none is stale.

    A thread has one state for its transcript, and one for the last other path that was requested.
    """

    def __init__(
        self,
        checkpoint_key: str,
        entry_factory: EntryFactory,
        *,
        is_stateless: bool,
        base_key: str | None = None,
    ) -> None:
        self._base_key = base_key or checkpoint_key
        """The key without media limits. Its checkpoints apply until `checkpoint_key` has any."""
        self._checkpoint_key = checkpoint_key
        self._entry_factory = entry_factory
        self._is_stateless = is_stateless
        self._states: ContentCache[Any, ViewState] = ContentCache(_CACHE_CAPACITY_BYTES, _get_cache_size)

    async def read_state(
        self, source: TranscriptSource, model: str, limit: TailReadLimit | None = None
    ) -> tuple[ViewState, ModelCalibration]:
        """Return the current view state of `source`, and its calibration for `model`.

        With `limit`, a state that is over the budget may lack the messages that no compaction would keep.
        """
        checkpoints_key = source.build_metadata_key(CHECKPOINTS, self._checkpoint_key)
        calibration_key = source.build_metadata_key(CALIBRATIONS, model)
        thread_id, entry_factory = source.thread_id or "", self._entry_factory
        for is_branch in (False,) if source.branch_leaf_id is None else (False, True):
            if (cached := self._states.get((source.address, is_branch))) is None:
                continue
            delta = await source.read_delta(
                cached.header, checkpoints_key, calibration_key, cached.branch_leaf_id
            )
            if delta is None:
                continue
            if delta.rows and _is_slow_to_apply(cached, delta):
                state = await run_in_thread_if(True, apply_delta, cached, delta, thread_id, entry_factory)
            else:
                state = apply_delta(cached, delta, thread_id, entry_factory)
            if state is not None and not state.needs_discarded_messages(limit):
                if state is not cached or state.branch_leaf_id != source.branch_leaf_id:
                    self.put_state(source, state)
                return state, parse_calibration(delta.calibration)

        async def load_from_snapshot(snapshot: TranscriptSnapshot) -> tuple[ViewState, VersionedValue]:
            checkpoints = (
                VersionedValue() if self._is_stateless else await snapshot.read_entry(checkpoints_key)
            )
            _, list_key = checkpoints_key
            if checkpoints.value is None and self._base_key != self._checkpoint_key:
                _, list_key = base_key = source.build_metadata_key(CHECKPOINTS, self._base_key)
                checkpoints = checkpoints._replace(value=(await snapshot.read_entry(base_key)).value)
            state = await load_state(snapshot, list_key, checkpoints, thread_id, entry_factory, limit)
            if state.needs_discarded_messages(limit):
                state = await load_state(snapshot, list_key, checkpoints, thread_id, entry_factory)
            return state, await snapshot.read_entry(calibration_key)

        state, calibration = await source.read_snapshot(
            load_from_snapshot, entry_keys=(checkpoints_key, calibration_key)
        )
        self.put_state(source, state)
        return state, parse_calibration(calibration.value)

    def put_state(self, source: TranscriptSource, state: ViewState) -> None:
        """Cache `state`, unless extending it could give a different view from loading it again."""
        if state.skipped_covered_count is None and state.changed_pinned_versions is None:
            leaf_id = source.branch_leaf_id
            if state.branch_leaf_id != leaf_id:
                state = replace(state, branch_leaf_id=leaf_id)
            self._states.put((source.address, leaf_id is not None), state, source.content_token)
