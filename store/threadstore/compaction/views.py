"""Return the view for a request, and decide whether to compact it first, in the background, or not at all."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec.structs import replace

from threadstore.compaction.calibration import NO_MEDIA_LIMITS, ModelCalibration
from threadstore.compaction.entries import copy_messages, has_part_kind, limit_cache_marks
from threadstore.compaction.lookup import get_strategy_hash
from threadstore.compaction.media_limits import measure_entries, require_within_limits
from threadstore.compaction.models import Compaction, Trigger, View, ViewRequest
from threadstore.compaction.overflow import MediaRefusal
from threadstore.compaction.pipeline import (
    CompactionGoal,
    CompactionVetoed,
    PipelineContext,
    run_compaction,
    save_changed_pins,
)
from threadstore.compaction.single_flight import acquire_compaction_lock
from threadstore.compaction.sources import TranscriptSource
from threadstore.compaction.state import ViewState
from threadstore.compaction.thresholds import MAX_INLINE_COPY_BYTES
from threadstore.concurrency import run_in_thread_if
from threadstore.errors import Conflict, ContextTooLarge
from threadstore.formats.cache_marks import MAX_CACHE_MARKS
from threadstore.storage.snapshots import ContentDestroyed, ThreadRewritten
from threadstore.telemetry import log_failure, logger

_MAX_ATTEMPTS = 5


async def get_view(
    context: PipelineContext,
    request: ViewRequest,
    trigger: Trigger,
    *,
    instructions: str | None = None,
    rejected_view: View | None = None,
    refusal: MediaRefusal | None = None,
    is_background: bool = False,
) -> View:
    """Return the current view, after compacting it if `trigger` or its size requires that.

    `rejected_view` is a view that overflowed, with the calibration inferred from the overflow, which
    is `refusal` if media caused it.
    With `is_background`, the view is compacted above the `prepare_at` threshold and not only the budget.
    """
    source, is_retry = request.source, rejected_view is not None
    stores_checkpoints = can_store_checkpoints(context, source)

    async def evaluate_state() -> tuple[ViewState, ModelCalibration, CompactionGoal, bool]:
        state, calibration = await context.state_cache.read_state(
            source, request.model, context.tail_read_limit
        )
        calibration = rejected_view._calibration if rejected_view else calibration
        goal = _build_goal(request, calibration, context.prepare_at, trigger, instructions)
        if state.changed_pinned_versions is not None and not state.discarded.ranges:
            state = await save_changed_pins(context, source, state)
        limit_tokens = goal.threshold_tokens if is_background else goal.budget_tokens
        should_compact = trigger == "manual" or (limit_tokens is not None and state.tokens > limit_tokens)
        media_limits = calibration.compute_media_limits(context.media_limits)
        if media_limits != NO_MEDIA_LIMITS:
            is_media_only = not should_compact and (rejected_view is None or refusal is not None)
            goal = replace(goal, media_limits=media_limits, refusal=refusal, is_media_only=is_media_only)
            should_compact |= not media_limits.allows(*measure_entries(state.entries))
        if rejected_view is not None:
            # Another request may have had the same overflow, and already recovered from it.
            should_compact |= not stores_checkpoints or state.checkpoint == rejected_view._state.checkpoint
            should_compact |= has_part_kind(state.entries, "media")
        return state, calibration, goal, should_compact and bool(state.entries)

    for _ in range(_MAX_ATTEMPTS):
        state, calibration, goal, should_compact = await evaluate_state()
        if not should_compact:
            threshold_tokens = goal.threshold_tokens
            if (
                stores_checkpoints
                and not is_background
                and threshold_tokens is not None
                and state.tokens > threshold_tokens
            ):
                _start_background_compaction(context, request, state.tokens, threshold_tokens)
            return await build_view(request, state, calibration, is_retry=is_retry)
        _warn_if_stateless(context)
        record = None
        try:
            async with _lock_compaction(context, source, state) if stores_checkpoints else nullcontext():
                if stores_checkpoints:
                    # The previous holder of the lock may have compacted the thread.
                    previous_checkpoint = state.checkpoint
                    state, calibration, goal, should_compact = await evaluate_state()
                    if trigger == "manual" and not instructions and state.checkpoint != previous_checkpoint:
                        should_compact = goal.budget_tokens is not None and state.tokens > goal.budget_tokens
                        should_compact |= not goal.media_limits.allows(*measure_entries(state.entries))
                try:
                    if should_compact:
                        state, record = await run_compaction(context, source, state, goal)
                except CompactionVetoed:
                    if is_retry:
                        raise
                    if goal.budget_tokens is not None and state.tokens > goal.budget_tokens:
                        raise _build_veto_error(state.tokens, goal.budget_tokens) from None
                    advice = "The before_compact hook vetoed the compaction."
                    require_within_limits(state.entries, goal.media_limits, advice)
            # A summarizer or a hook can take minutes, and the view must not outlive an erase.
            await source.require_intact(state.header)
        except ThreadRewritten:
            continue
        except ContentDestroyed:
            if source.can_reload:
                continue
            raise
        return await build_view(request, state, calibration, record, is_retry=is_retry)
    raise Conflict(
        f"Thread {source.thread_id!r} was rewritten during each of {_MAX_ATTEMPTS} attempts to compact it. "
        "Try again."
    )


async def build_view(
    request: ViewRequest,
    state: ViewState,
    calibration: ModelCalibration,
    record: Compaction | None = None,
    *,
    is_retry: bool = False,
) -> View:
    """Return a `View` with a copy of the messages of `state`."""
    limits = request.limits
    if state.memory_bytes > MAX_INLINE_COPY_BYTES:
        messages = await run_in_thread_if(True, copy_messages, state.entries)
    else:
        messages = copy_messages(state.entries)
    if state.has_cache_marks:
        limit_cache_marks(state.entries, messages, max(MAX_CACHE_MARKS - limits.cache_mark_count, 0))
    return View(
        messages=messages,
        tokens=calibration.predict_prompt_tokens(state.tokens),
        thread=request.source.thread_id,
        budget=calibration.compute_budget(limits.max_prompt_tokens, limits.non_message_tokens),
        compaction=record,
        retry=is_retry,
        _state=state,
        _estimated_tokens=state.tokens,
        _calibration=calibration,
        _request=request,
    )


def can_store_checkpoints(context: PipelineContext, source: TranscriptSource) -> bool:
    return not context.is_stateless and source.address is not None


def _lock_compaction(
    context: PipelineContext, source: TranscriptSource, state: ViewState
) -> AbstractAsyncContextManager[None]:
    strategy, lock_key = context.strategy, context.checkpoint_key
    if strategy.summarizes:
        lock_key = get_strategy_hash(lock_key)  # All budgets extend one summary.
    is_expensive = strategy.summarizes or strategy._is_custom
    return acquire_compaction_lock(source, state.header, lock_key, across_processes=is_expensive)


def _build_goal(
    request: ViewRequest,
    calibration: ModelCalibration,
    prepare_at: float | None,
    trigger: Trigger,
    instructions: str | None,
) -> CompactionGoal:
    max_prompt_tokens, reserved_tokens, non_message_tokens, _ = request.limits
    configured_tokens = None if max_prompt_tokens is None else max_prompt_tokens - non_message_tokens
    if configured_tokens is not None and configured_tokens <= 0:
        used_tokens = reserved_tokens + non_message_tokens
        max_tokens = configured_tokens + used_tokens
        raise ContextTooLarge(
            f"reserve, tools and system take {used_tokens} tokens of max_tokens={max_tokens}, "
            "which leaves no room for messages.",
            tokens=used_tokens,
            budget=max_tokens,
        )
    budget_tokens = calibration.compute_budget(max_prompt_tokens, non_message_tokens)
    threshold_tokens = int(budget_tokens * prepare_at) if budget_tokens and prepare_at else budget_tokens
    return CompactionGoal(
        trigger, budget_tokens, configured_tokens, threshold_tokens, instructions, request.on_event
    )


def _start_background_compaction(
    context: PipelineContext, request: ViewRequest, view_tokens: int, threshold_tokens: int
) -> None:
    address, tasks, attempt_tokens = (
        request.source.address,
        context.background_tasks,
        context.background_attempt_tokens,
    )
    # After an attempt that failed or freed too little, wait until the size of the view has changed.
    if address in tasks or abs(view_tokens - (attempt_tokens.get(address) or 0)) < threshold_tokens // 5:
        return

    async def compact_in_background() -> None:
        attempt_tokens.put(address, view_tokens)
        try:
            view = await get_view(context, request._replace(on_event=None), "threshold", is_background=True)
            attempt_tokens.put(
                address, view._estimated_tokens if view._estimated_tokens > threshold_tokens else 0
            )
        except Exception as error:
            log_failure("A compaction in the background", error)

    task = tasks[address] = asyncio.create_task(compact_in_background())
    task.add_done_callback(lambda _: tasks.pop(address))


def _warn_if_stateless(context: PipelineContext) -> None:
    if context.is_stateless and not context.has_warned_stateless:
        context.has_warned_stateless = True
        logger.warning(
            "This compactor has a custom strategy, estimator or marker function but no strategy_key, "
            "so it is stateless: it stores no checkpoints and compacts again on every turn."
        )


def _build_veto_error(view_tokens: int, budget_tokens: int) -> ContextTooLarge:
    return ContextTooLarge(
        f"The view takes {view_tokens} tokens of a budget of {budget_tokens}, and the before_compact hook "
        "vetoed the compaction. Allow it, or raise max_tokens.",
        tokens=view_tokens,
        budget=budget_tokens,
    )
