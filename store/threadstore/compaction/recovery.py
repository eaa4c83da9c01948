"""Handle a provider's response to a view: store its usage, or build the view to retry with after an error."""

from collections.abc import Callable
from dataclasses import replace

from threadstore.compaction.calibration import ModelCalibration, parse_calibration
from threadstore.compaction.entries import has_part_kind
from threadstore.compaction.media_limits import infer_media_limits
from threadstore.compaction.models import View
from threadstore.compaction.overflow import (
    Overflow,
    classify_overflow,
    is_thinking_mismatch,
    parse_media_refusal,
)
from threadstore.compaction.pipeline import (
    CompactionVetoed,
    PipelineContext,
    create_plan,
    remove_signed_thinking,
)
from threadstore.compaction.views import build_view, can_store_checkpoints, get_view
from threadstore.concurrency import run_in_thread_if
from threadstore.errors import ContextTooLarge, Unavailable
from threadstore.namespaces import CALIBRATIONS
from threadstore.storage.snapshots import ContentDestroyed
from threadstore.telemetry import log_failure


async def record_usage(view: View, actual_tokens: int) -> None:
    """Update the stored calibration with the prompt size that the provider reported for `view`."""
    max_prompt_tokens = view._request.limits.max_prompt_tokens

    def apply_usage(calibration: ModelCalibration) -> ModelCalibration:
        return calibration.apply_usage(view._estimated_tokens, actual_tokens, max_prompt_tokens)

    if apply_usage(view._calibration) != view._calibration:
        try:
            await _update_calibration(view, apply_usage)
        except Unavailable as error:
            # The model call succeeded, so its reply must reach the caller.
            log_failure("Storing the reported usage", error)


async def build_retry_view(context: PipelineContext, view: View, error: Exception) -> View:
    """Return the view to send after the provider rejected `view` with `error`.

    Raises:
        ContextTooLarge: `error` is an overflow, and `view` was already a retry or the compaction failed.
        Exception: `error` itself, if no other view can avoid it.
    """
    overflow = classify_overflow(error)
    if overflow is not None and overflow.shrink_helps:
        return await _recover_from_overflow(context, view, error, overflow)
    if has_part_kind(view._state.entries, "thinking") and is_thinking_mismatch(error):
        return await _recover_from_thinking_mismatch(context, view, error)
    raise error


async def _recover_from_overflow(
    context: PipelineContext, view: View, error: Exception, overflow: Overflow
) -> View:
    def build_error(reason: str) -> ContextTooLarge:
        message = f"The conversation is too large to compact: {reason}"
        return ContextTooLarge(message, tokens=overflow.actual or view.tokens, budget=overflow.limit)

    try:
        refusal = parse_media_refusal(error)
        if limits := refusal and infer_media_limits(refusal, view._state.entries):
            await _update_calibration(view, lambda stored: stored.apply_media_limits(limits))
            calibration = view._calibration.apply_media_limits(limits)
        else:
            refusal, calibration = None, await _infer_token_limit(context, view, overflow)
        if not view.retry:
            calibrated_view = replace(view, _calibration=calibration)
            return await get_view(
                context, view._request, "overflow", rejected_view=calibrated_view, refusal=refusal
            )
    except CompactionVetoed:
        raise build_error("the before_compact hook vetoed the recovery.") from error
    except ContentDestroyed:
        raise
    except Exception as failure:
        raise build_error(f"the recovery failed with {type(failure).__name__}: {failure}") from error
    raise build_error(f"the provider rejected the compacted view too, at {view.tokens} tokens.") from error


async def _recover_from_thinking_mismatch(context: PipelineContext, view: View, error: Exception) -> View:
    request = view._request
    state, calibration = await context.state_cache.read_state(request.source, request.model)
    # Without a stored checkpoint, only the rejected view has the result of the compaction.
    if not can_store_checkpoints(context, request.source):
        state = view._state
    state = await remove_signed_thinking(context, request.source, state, view.budget)
    if has_part_kind(state.entries, "thinking"):
        raise error
    return await build_view(request, state, calibration, is_retry=view.retry)


async def _infer_token_limit(context: PipelineContext, view: View, overflow: Overflow) -> ModelCalibration:
    """Return the calibration of `view` with the limit that `overflow` implies. Store it if it is reliable."""
    state, limits, calibration = view._state, view._request.limits, view._calibration

    def measure_view() -> tuple[float, int]:
        plan = create_plan(context, state)
        return plan.compute_estimator_ratio(), plan.protected_tokens

    estimator_ratio, protected_tokens = await run_in_thread_if(state.is_slow_to_compact, measure_view)
    safe_tokens = calibration.estimate_safe_token_count(
        overflow,
        rejected_tokens=max(state.tokens, 1) * estimator_ratio,
        protected_tokens=protected_tokens * estimator_ratio,
        non_message_tokens=limits.non_message_tokens * estimator_ratio,
        reserved_tokens=round(limits.reserved_tokens * estimator_ratio),
    )
    # Media may exceed a limit in bytes, or its estimate by far. Neither implies a limit for text.
    has_media = has_part_kind(state.entries, "media")
    if safe_tokens is None or (has_media and overflow.limit is None):
        return calibration
    limit_tokens = (
        max(min(int(safe_tokens / estimator_ratio), state.tokens - 1), 1) + limits.non_message_tokens
    )
    if not has_media:
        await _update_calibration(view, lambda stored: stored.apply_inferred_limit(limit_tokens))
    return calibration.apply_inferred_limit(limit_tokens)


async def _update_calibration(view: View, update: Callable[[ModelCalibration], ModelCalibration]) -> None:
    source = view._request.source
    metadata_key = source.build_metadata_key(CALIBRATIONS, view._request.model)
    await source.update_metadata(
        view._state.header, {metadata_key: lambda value: update(parse_calibration(value)).to_json()}
    )
