"""One compaction, in phases: create a plan, apply the strategy, enforce the budget, save the checkpoint.

The phases that change the plan are synchronous functions without I/O. For a large view, each runs on a
worker thread. The caller's hooks run between the phases.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from threadstore.cache import LRUCache
from threadstore.compaction.budget import (
    convert_malformed_groups,
    convert_to_text,
    enforce_budget,
    evict_oldest_groups,
)
from threadstore.compaction.calibration import NO_MEDIA_LIMITS, MediaLimits
from threadstore.compaction.checkpoints import PlanResult, finish_plan, save_result
from threadstore.compaction.entries import EntryFactory, copy_messages
from threadstore.compaction.lookup import find_shared_summary
from threadstore.compaction.media_limits import enforce_media_limits, reduce_media
from threadstore.compaction.models import Compaction, Event, Trigger
from threadstore.compaction.overflow import MediaRefusal
from threadstore.compaction.plan import TARGET_FILL_RATIO, UNLIMITED, Plan
from threadstore.compaction.ranges import build_ranges, count_indexes, subtract_ranges
from threadstore.compaction.sources import TranscriptSource
from threadstore.compaction.state import ViewState
from threadstore.compaction.state_cache import ViewStateCache
from threadstore.compaction.strategies import Strategy
from threadstore.compaction.tails import TailReadLimit
from threadstore.concurrency import await_if_needed, run_in_thread_if
from threadstore.formats.transforms import truncate_text
from threadstore.namespaces import CHECKPOINTS
from threadstore.telemetry import log_failure, logger, start_span

type Hook = Callable[[Any], Any]

_NOMINAL_BUDGET_TOKENS = 100_000
"""Determines the size of a summary when there is no budget."""
_MIN_AVAILABLE_TOKENS = 64
"""The tokens that a view needs in addition to its immutable messages."""
_MAX_ERROR_CHARACTERS = 300


@dataclass(slots=True, kw_only=True)
class PipelineContext:
    """The settings and the shared state of one `Compactor`."""

    strategy: Strategy
    entry_factory: EntryFactory
    checkpoint_key: str
    is_stateless: bool
    """Whether checkpoints are disabled, because no key can identify a function of the caller's."""
    recall_hint: str
    prepare_at: float | None
    tail_read_limit: TailReadLimit | None
    media_limits: MediaLimits
    before_compact: Hook | None
    on_compact: Hook | None
    on_event: Hook | None
    state_cache: ViewStateCache
    background_tasks: dict[Any, asyncio.Task[None]] = field(default_factory=dict)
    """The running background compactions, by source address."""
    background_attempt_tokens: LRUCache[Any, int] = field(default_factory=lambda: LRUCache(4096))
    """The size of the view at the last unsuccessful background compaction, by source address."""
    has_warned_stateless: bool = False


class CompactionGoal(msgspec.Struct, frozen=True):
    """The reason for a compaction, and its limits in estimated tokens of messages."""

    trigger: Trigger
    budget_tokens: int | None
    configured_budget_tokens: int | None
    """The budget before calibration."""
    threshold_tokens: int | None
    """The size that starts a compaction. With `prepare_at`, it is below the budget."""
    instructions: str | None = None
    on_event: Hook | None = None
    media_limits: MediaLimits = NO_MEDIA_LIMITS
    refusal: MediaRefusal | None = None
    """The provider's refusal of the previous view, if its media was the cause."""
    is_media_only: bool = False
    """Whether the view is within its token budget, so that replacing media may suffice."""


class CompactionVetoed(Exception):
    """The `before_compact` hook returned False."""


async def run_compaction(
    context: PipelineContext, source: TranscriptSource, state: ViewState, goal: CompactionGoal
) -> tuple[ViewState, Compaction | None]:
    """Compact `state`, and return the new state and the record.

    If the view fits and the strategy changes nothing, return `state`, with a record only of a failure.

    Raises:
        CompactionVetoed: The `before_compact` hook returned False.
        ContextTooLarge: No view fits the budget.
        ContentDestroyed: A message was erased, or the thread deleted, during the compaction.
        ThreadRewritten: The transcript was rewritten while its messages were read for the summarizer.
    """
    initial_attributes = {
        "thread": source.thread_id,
        "strategy": context.strategy.name,
        "trigger": goal.trigger,
    }
    with start_span("compaction", initial_attributes) as attributes:
        new_state, record = await _run_phases(context, source, state, goal)
        attributes.update(
            budget=goal.budget_tokens, tokens_before=state.tokens, tokens_after=new_state.tokens
        )
    if new_state is not state:
        logger.info(
            "Compacted thread %r from %d to %d tokens (%s).",
            source.thread_id,
            state.tokens,
            new_state.tokens,
            goal.trigger,
        )
    return new_state, record


async def _run_phases(
    context: PipelineContext, source: TranscriptSource, state: ViewState, goal: CompactionGoal
) -> tuple[ViewState, Compaction | None]:
    is_slow, strategy = state.is_slow_to_compact, context.strategy
    plan = await run_in_thread_if(is_slow, _create_plan_for_goal, context, state, goal)
    record = _create_record(context, source, state, goal)
    if context.before_compact is not None and await await_if_needed(context.before_compact(record)) is False:
        raise CompactionVetoed

    async def emit_event(event: Event) -> None:
        await _invoke_hook(context.on_event, event)
        await _invoke_hook(goal.on_event, event)

    started_at = time.monotonic()
    failure: BaseException | None = None
    try:
        await emit_event(Event("compaction:started", record))
        needs_strategy = await run_in_thread_if(is_slow, _replace_media, plan, goal)
        if needs_strategy and await run_in_thread_if(is_slow, _prepare_plan, plan, strategy):
            if strategy.summarizes and not context.is_stateless:
                plan.shared_summary = await find_shared_summary(
                    source, context.checkpoint_key, state.header, state.checkpoint
                )
            await strategy._apply(plan, source)
        kept_count = sum(map(len, plan.groups))
        await run_in_thread_if(is_slow, _enforce_goal, plan, strategy, goal, needs_strategy)
        record = replace(record, used_fallback_eviction=sum(map(len, plan.groups)) < kept_count)
        failure = plan.summarizer_error
        if failure is not None:
            description = truncate_text(f"{type(failure).__name__}: {failure}", _MAX_ERROR_CHARACTERS)
            record = replace(record, error=description)
        if state.tokens <= plan.budget_tokens and not plan.is_modified and not plan.has_new_summary:
            return state, record if failure else None

        result, record = await run_in_thread_if(
            is_slow, _finish_compaction, plan, goal, record, source.is_thread_scoped
        )
        record = replace(record, seconds=time.monotonic() - started_at)
        await _save_and_cache(context, source, result, record)
        if context.on_event or goal.on_event or context.on_compact:
            await source.require_intact(state.header)
        if context.on_event or goal.on_event:
            await emit_event(Event("compaction:state", record, copy_messages(result.state.entries)))
        await _invoke_hook(context.on_compact, record)
        return result.state, record
    except BaseException as error:
        failure = error
        raise
    finally:
        await emit_event(Event("compaction:ended", record, error=failure))


async def save_changed_pins(
    context: PipelineContext, source: TranscriptSource, state: ViewState
) -> ViewState:
    """Store a checkpoint with the current pins of `state`. This is not a compaction, and calls no hook."""

    def build_result() -> PlanResult:
        plan = create_plan(context, state)
        return finish_plan(plan, state.checkpoint.min_transcript_tokens, source.is_thread_scoped)

    result = await run_in_thread_if(state.is_slow_to_compact, build_result)
    await _save_and_cache(context, source, result)
    return result.state


async def remove_signed_thinking(
    context: PipelineContext, source: TranscriptSource, state: ViewState, budget_tokens: int | None
) -> ViewState:
    """Store a checkpoint whose view has no signed thinking. This is not a compaction, and calls no hook."""

    def build_result() -> PlanResult:
        # A new plan has no thinking before the active tool loop. The loop requires it, and so becomes text.
        plan = create_plan(context, state, budget_tokens or UNLIMITED)
        start = plan.find_active_tool_loop_start()
        plan.groups[start:] = [
            [convert_to_text(entry, plan)] for group in plan.groups[start:] for entry in group
        ]
        enforce_budget(plan, require_headroom=False)
        return finish_plan(plan, 0, source.is_thread_scoped)

    result = await run_in_thread_if(state.is_slow_to_compact, build_result)
    await _save_and_cache(context, source, result)
    await source.require_intact(state.header)
    return result.state


def create_plan(context: PipelineContext, state: ViewState, budget_tokens: int | None = None) -> Plan:
    """Return a plan for `state`. Without `budget_tokens`, it has a budget that the view already fits."""
    if budget_tokens is None:
        budget_tokens = max(state.tokens, _NOMINAL_BUDGET_TOKENS)
    plan = Plan(state, context.entry_factory, budget_tokens, context.strategy._marker, context.recall_hint)
    plan.is_self_contained = not context.strategy._is_custom
    return plan


def _create_plan_for_goal(context: PipelineContext, state: ViewState, goal: CompactionGoal) -> Plan:
    plan = create_plan(context, state, goal.budget_tokens)
    convert_malformed_groups(plan)
    # Calibration is an estimate, so only the provider may decide that the system prompt is too long.
    min_tokens = plan.immutable_tokens + _MIN_AVAILABLE_TOKENS
    if plan.budget_tokens < min_tokens:
        configured_tokens = goal.configured_budget_tokens
        plan.budget_tokens = min_tokens if configured_tokens is None else min(min_tokens, configured_tokens)
    plan.summary_instructions = goal.instructions
    plan.requires_summarizer_call = bool(goal.instructions)
    plan.has_pending_summary &= bool(plan.state.checkpoint.cut_index and plan.find_omitted_ranges())
    return plan


def _replace_media(plan: Plan, goal: CompactionGoal) -> bool:
    """Replace the media that `goal` excludes. Return False if the view needs no other reduction."""
    if goal.trigger == "overflow" and goal.refusal is None:
        plan.map_entries(plan.entry_factory.strip_media)
    if goal.media_limits == NO_MEDIA_LIMITS:
        return True
    # There is only one retry, so it cannot depend on a guess at the limit.
    is_limit_unknown = goal.refusal is not None and goal.refusal.limit is None
    reduce_media(plan, goal.media_limits, replace_all_old=is_limit_unknown)
    return not goal.is_media_only or plan.view_tokens > plan.budget_tokens


def _prepare_plan(plan: Plan, strategy: Strategy) -> bool:
    """Set the target size. Return True if `strategy` should run."""
    is_over_budget = plan.state.tokens > plan.budget_tokens
    plan.target_tokens = plan.budget_tokens if is_over_budget else min(plan.budget_tokens, plan.view_tokens)
    # Do not request a summary that no view could hold.
    return (
        not strategy.summarizes
        or plan.immutable_tokens + plan.build_summary_note("").tokens * 2 < plan.budget_tokens
    )


def _enforce_goal(plan: Plan, strategy: Strategy, goal: CompactionGoal, needs_strategy: bool) -> None:
    omitted_ranges = plan.find_omitted_ranges() if strategy.summarizes else None
    enforce_budget(plan, require_headroom=needs_strategy and not strategy._is_custom)
    # A view that the provider rejected may be within the budget, and must become smaller all the same.
    if goal.trigger == "overflow" and goal.refusal is None and plan.view_tokens >= plan.state.tokens:
        evict_oldest_groups(plan)
        view_tokens, immutable_tokens = plan.view_tokens, plan.immutable_tokens
        available_tokens = int((view_tokens - immutable_tokens) * TARGET_FILL_RATIO)
        if view_tokens >= plan.state.tokens and available_tokens > 4 * _MIN_AVAILABLE_TOKENS:
            plan.budget_tokens = immutable_tokens + available_tokens
            enforce_budget(plan, require_headroom=False)
    if goal.media_limits != NO_MEDIA_LIMITS:
        enforce_media_limits(plan, goal.media_limits)
    plan.has_pending_summary |= strategy.summarizes and plan.find_omitted_ranges() != omitted_ranges


def _create_record(
    context: PipelineContext, source: TranscriptSource, state: ViewState, goal: CompactionGoal
) -> Compaction:
    message_count = len(state.entries) + count_indexes(state.discarded.ranges)
    _, key = source.build_metadata_key(CHECKPOINTS, context.checkpoint_key)
    return Compaction(
        thread=source.thread_id,
        strategy=context.strategy.name,
        trigger=goal.trigger,
        budget=goal.budget_tokens,
        tokens_before=state.tokens,
        tokens_after=state.tokens,
        messages_before=message_count,
        messages_after=message_count,
        revision=state.header.revision,
        transcript_messages=state.header.message_count,
        transcript_tokens=state.transcript_tokens,
        started_at=datetime.now(UTC),
        key=key,
    )


def _finish_compaction(
    plan: Plan, goal: CompactionGoal, record: Compaction, needs_fingerprints: bool
) -> tuple[PlanResult, Compaction]:
    """Return the result of `plan`, and `record` completed with the changes to the view."""
    old_state = plan.state
    min_transcript_tokens = 0
    if goal.is_media_only:
        min_transcript_tokens = old_state.checkpoint.min_transcript_tokens
    elif goal.trigger == "threshold":
        min_transcript_tokens = min((goal.threshold_tokens or 0) + 1, old_state.transcript_tokens)
    result = finish_plan(plan, min_transcript_tokens, needs_fingerprints)

    old_entries, new_entries = (
        {entry.index: entry for entry in state.entries if entry.index is not None}
        for state in (old_state, result.state)
    )
    message_count = old_state.header.message_count
    already_absent = subtract_ranges(0, message_count, build_ranges(old_entries) + old_state.discarded.ranges)
    return result, replace(
        record,
        tokens_after=result.state.tokens,
        messages_after=len(result.state.entries),
        removed=subtract_ranges(0, message_count, already_absent + build_ranges(new_entries)),
        shortened=build_ranges(
            index
            for index, entry in new_entries.items()
            if entry.kind != "verbatim"
            and index in old_entries
            and entry.body_length < old_entries[index].body_length
        ),
        summary=result.state.checkpoint.summary,
    )


async def _save_and_cache(
    context: PipelineContext, source: TranscriptSource, result: PlanResult, record: Compaction | None = None
) -> None:
    checkpoint_key = None if context.is_stateless else context.checkpoint_key
    if (saved_state := await save_result(source, checkpoint_key, result, record)) is not None:
        context.state_cache.put_state(source, saved_state)


async def _invoke_hook(hook: Hook | None, argument: object) -> None:
    """Call an observer hook. Its exception is logged, because it must not fail the user's turn."""
    try:
        if hook is not None:
            await await_if_needed(hook(argument))
    except Exception as error:
        log_failure("A compaction hook", error)
