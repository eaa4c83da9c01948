"""Calibration of token estimates from a provider's usage reports and overflow errors, per model and thread.

An "estimated" count comes from the estimator. An "actual" count comes from the provider.
"""

import time
from typing import Annotated, Any, NamedTuple, Self

import msgspec
from msgspec import field
from msgspec.structs import replace

from threadstore.compaction.overflow import Overflow

_INFERRED_LIMIT_TTL_SECONDS = 7 * 24 * 3600
"""Providers raise their context limits, and inferring a limit again costs only one rejected request."""
_MAX_INITIAL_RATIO = 1.35
"""A first report above this ratio more probably includes tool schemas than shows a denser tokenizer."""
_MIN_SAMPLE_DISTANCE_TOKENS = 1000
"""Two reports must differ by this many tokens to separate the ratio from the overhead."""
_MAX_TOKEN_RATIO = 3
"""No tokenizer counts this many times the estimate."""
_MIN_CONTEXT_WINDOW_TOKENS = 256

type _BoundedInt = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class MediaLimits(NamedTuple):
    """The limits of a view other than its tokens. None is unlimited."""

    max_bytes: int | None = None
    max_media_count: int | None = None

    def intersect(self, other: MediaLimits) -> MediaLimits:
        return MediaLimits._make(
            min((limit for limit in pair if limit is not None), default=None)
            for pair in zip(self, other, strict=True)
        )

    def allows(self, byte_count: int, media_count: int, fill_ratio: float = 1) -> bool:
        return (self.max_bytes is None or byte_count <= self.max_bytes * fill_ratio) and (
            self.max_media_count is None or media_count <= self.max_media_count * fill_ratio
        )


NO_MEDIA_LIMITS = MediaLimits()


class ModelCalibration(msgspec.Struct, frozen=True):
    """A linear model of the provider's token count: `ratio * estimated_tokens + overhead_tokens`.

    Each field's `name`, or else the attribute's own name, is a stored JSON key.
    """

    ratio: Annotated[float, msgspec.Meta(ge=0.25, le=4)] = 1.0
    overhead_tokens: _BoundedInt = field(default=0, name="overhead")
    smallest_sample: tuple[_BoundedInt, _BoundedInt] | None = field(default=None, name="anchor")
    """The estimated and the actual token count of the smallest recent view."""
    inferred_token_limit: _BoundedInt | None = field(default=None, name="ceiling")
    """The estimated size of the largest request that is not expected to overflow."""
    limit_inferred_at: _BoundedInt = field(default=0, name="ceiling_at")
    """A Unix timestamp, in seconds."""
    inferred_media_limits: tuple[_BoundedInt | None, _BoundedInt | None, _BoundedInt] | None = field(
        default=None, name="media"
    )
    """The `MediaLimits` that were inferred from a refusal, followed by the Unix timestamp of that refusal."""

    def compute_media_limits(self, configured: MediaLimits) -> MediaLimits:
        """Return `configured`, lowered to the inferred limits unless those have expired."""
        if self.inferred_media_limits is None:
            return configured
        max_bytes, max_media_count, inferred_at = self.inferred_media_limits
        if time.time() - inferred_at >= _INFERRED_LIMIT_TTL_SECONDS:
            return configured
        return configured.intersect(MediaLimits(max_bytes, max_media_count))

    def apply_media_limits(self, inferred: MediaLimits) -> Self:
        return replace(self, inferred_media_limits=(*self.compute_media_limits(inferred), int(time.time())))

    def predict_prompt_tokens(self, estimated_tokens: int) -> int:
        return round(self.ratio * estimated_tokens) + self.overhead_tokens

    def compute_budget(self, max_prompt_tokens: int | None, non_message_tokens: int) -> int | None:
        """Return the estimated tokens that the messages may take, or None if there is no limit."""
        budgets = []
        if max_prompt_tokens is not None:
            configured_tokens = max_prompt_tokens - non_message_tokens
            overhead_tokens = max(self.overhead_tokens, non_message_tokens)
            calibrated_tokens = int((max_prompt_tokens - overhead_tokens) / self.ratio)
            # A report can only reduce the budget, and an outlier must not reduce it to nothing.
            budgets.append(min(configured_tokens, max(calibrated_tokens, configured_tokens // 3)))
        if (
            self.inferred_token_limit is not None
            and time.time() - self.limit_inferred_at < _INFERRED_LIMIT_TTL_SECONDS
        ):
            budgets.append(max(self.inferred_token_limit - non_message_tokens, 1))
        return min(budgets, default=None)

    def apply_usage(self, estimated_tokens: int, actual_tokens: int, max_prompt_tokens: int | None) -> Self:
        """Return the calibration after one usage report. An implausible report is ignored."""
        # Zero means that usage was not reported, and a very low count that the server truncated the prompt.
        if estimated_tokens <= 0 or not estimated_tokens * 0.4 <= actual_tokens < 2**31:
            return self
        smallest_sample, ratio = self.smallest_sample, self.ratio
        if smallest_sample is None:
            smallest_sample = (estimated_tokens, actual_tokens)
            ratio = min(actual_tokens / estimated_tokens, _MAX_INITIAL_RATIO)
        else:
            smallest_estimated_tokens, smallest_actual_tokens = smallest_sample
            distance_tokens = estimated_tokens - smallest_estimated_tokens
            if distance_tokens < 0:
                smallest_sample = (estimated_tokens, actual_tokens)
            elif abs(self.predict_prompt_tokens(estimated_tokens) - actual_tokens) <= actual_tokens / 100:
                return self  # An error of 1% does not justify a write.
            elif distance_tokens >= _MIN_SAMPLE_DISTANCE_TOKENS:
                ratio = min(max((actual_tokens - smallest_actual_tokens) / distance_tokens, 0.4), 4)
        ratio = min(ratio, actual_tokens / estimated_tokens)
        overhead_tokens = max(actual_tokens - round(ratio * estimated_tokens), 0)
        if max_prompt_tokens is not None and overhead_tokens > max_prompt_tokens * 2 / 3:
            return self  # `max_tokens` cannot have been intended to include this much overhead.
        return replace(self, ratio=ratio, overhead_tokens=overhead_tokens, smallest_sample=smallest_sample)

    def apply_inferred_limit(self, limit_tokens: int) -> Self:
        return replace(self, inferred_token_limit=limit_tokens, limit_inferred_at=int(time.time()))

    def estimate_safe_token_count(
        self,
        overflow: Overflow,
        *,
        rejected_tokens: float,
        protected_tokens: float,
        non_message_tokens: float,
        reserved_tokens: int,
    ) -> float | None:
        """Return the estimated size of a view that should fit, given that one of `rejected_tokens` did not.

        Return None if the size of the view cannot be the cause of `overflow`.
        """
        floor_tokens = protected_tokens if protected_tokens < rejected_tokens * 0.8 else 0
        fallback_tokens = floor_tokens + (rejected_tokens - floor_tokens) * 0.7
        if overflow.limit is None:
            return fallback_tokens if rejected_tokens > _MIN_CONTEXT_WINDOW_TOKENS else None
        available_tokens = overflow.limit - (overflow.completion or reserved_tokens)
        overhead_tokens = max(self.overhead_tokens, non_message_tokens)
        max_actual_tokens = _MAX_TOKEN_RATIO * rejected_tokens + overhead_tokens
        if overflow.actual is None:
            if available_tokens >= max_actual_tokens:
                return None
            return min(fallback_tokens, (available_tokens * 0.9 - overhead_tokens) / max(self.ratio, 1))
        actual_tokens = max(overflow.actual - (overflow.completion or 0), 1)
        # The first size fits if the ratio explains the excess, and the smaller second if overhead does.
        tokens_if_ratio = rejected_tokens * min(available_tokens / actual_tokens, 1)
        excess_tokens = (actual_tokens - available_tokens) / min(actual_tokens / rejected_tokens, 2)
        tokens_if_overhead = rejected_tokens - excess_tokens
        min_useful_tokens = max(floor_tokens, 10 * _MIN_CONTEXT_WINDOW_TOKENS)
        if available_tokens > max_actual_tokens and tokens_if_overhead < min_useful_tokens:
            return None
        return max(tokens_if_overhead * 0.95, tokens_if_ratio / 2, min(floor_tokens + 64, tokens_if_ratio))

    def to_json(self) -> Any:
        values = msgspec.json.decode(msgspec.json.encode(self))
        if self.inferred_media_limits is None:
            del values["media"]
        return values


UNCALIBRATED = ModelCalibration()


def parse_calibration(value: Any) -> ModelCalibration:
    """Return the calibration in a metadata value, or the default if the value is missing or malformed."""
    try:
        return UNCALIBRATED if value is None else msgspec.convert(value, ModelCalibration)
    except msgspec.ValidationError:
        return UNCALIBRATED
