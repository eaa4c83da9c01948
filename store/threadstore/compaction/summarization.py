"""Merge the oldest messages into a running summary, in chunks that fit the summarizer's context window."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from threadstore.compaction.budget import find_max_length, find_summary_length
from threadstore.compaction.models import Summarizer, SummaryRequest
from threadstore.compaction.overflow import classify_overflow
from threadstore.compaction.plan import Plan
from threadstore.compaction.ranges import IndexRanges, build_ranges, merge_ranges
from threadstore.compaction.sources import TranscriptSource, read_ranges
from threadstore.compaction.summary_prompt import build_prompt, render_message, truncate_rendered_message
from threadstore.compaction.summary_response import extract_summary_text
from threadstore.compaction.thresholds import (
    MAX_INLINE_COMPACTION_BYTES,
    MAX_INLINE_COPY_BYTES,
    MESSAGE_OVERHEAD_BYTES,
)
from threadstore.compaction.usage_recording import record_summary_usage
from threadstore.concurrency import await_if_needed, run_in_thread_if
from threadstore.database.protocol import Rows
from threadstore.formats.tokens import estimate_text_tokens
from threadstore.formats.transforms import truncate_text
from threadstore.invalidation import ContentCache
from threadstore.messages.serialization import decode_json
from threadstore.storage.reads import decode_body
from threadstore.storage.snapshots import count_body_bytes
from threadstore.telemetry import logger, start_span

_DEFAULT_MAX_SUMMARY_TOKENS = 4096
_MIN_SUMMARY_TOKENS = 16
_MAX_DEFAULT_INPUT_TOKENS = 100_000
"""Most models accept this many tokens, and summaries of longer inputs are poor."""
_MIN_DEFAULT_INPUT_TOKENS = 2500
"""A smaller budget says little about the summarizer's window. If that overflows, the chunk size is halved."""
_MIN_CHUNK_TOKENS = 128
_MAX_PENDING_BYTES = 2**28
"""Media is a few tokens in a prompt, so a token limit alone does not bound the memory of a chunk."""
_MAX_CHARACTERS_PER_TOKEN = 32
_INTERRUPTED_CACHE_CHARACTERS = 4 * 2**20


class _SummaryScope(NamedTuple):
    """The messages to summarize in one compaction, and the size of the summary."""

    ranges: IndexRanges
    keep_offset: int
    """The offset of the oldest group that stays in the view."""
    max_summary_tokens: int
    """In tokens of the budget's estimator."""
    estimator_ratio: float


class _SummarizerFailed(Exception):
    """The summarizer raised an exception, which is in `Plan.summarizer_error`."""


class _PendingMessage(msgspec.Struct, gc=False):
    index: int
    body: str
    text: str
    tokens: int


class _ChunkedSummarizer:
    """Sends messages to the summarizer one chunk at a time, and records each result in the plan."""

    def __init__(
        self,
        plan: Plan,
        scope: _SummaryScope,
        source: TranscriptSource,
        request_summary: Callable[[SummaryRequest], Awaitable[str]],
        max_input_tokens: int | None,
    ) -> None:
        self._plan = plan
        self._source = source
        self._thread_id = source.thread_id or ""
        self._request_summary = request_summary
        self._max_summary_tokens = scope.max_summary_tokens
        # The summarizer counts model tokens, whatever unit a custom estimator uses.
        self._max_output_tokens = round(scope.max_summary_tokens * scope.estimator_ratio)
        # A larger budget may have written the previous summary.
        previous_tokens = estimate_text_tokens(plan.summary or "") if max_input_tokens else 0
        if not max_input_tokens:
            budget_tokens = round(plan.budget_tokens * scope.estimator_ratio)
            max_input_tokens = min(max(budget_tokens, _MIN_DEFAULT_INPUT_TOKENS), _MAX_DEFAULT_INPUT_TOKENS)
        empty_prompt = build_prompt([], "-", self._max_output_tokens, plan.summary_instructions)
        # The window also holds the previous summary and the new one.
        summary_tokens = max(previous_tokens, self._max_output_tokens) + self._max_output_tokens
        overhead_tokens = estimate_text_tokens(empty_prompt) + summary_tokens
        self._max_chunk_tokens = max(max_input_tokens - overhead_tokens, _MIN_CHUNK_TOKENS)
        self._pending: list[_PendingMessage] = []
        self._pending_tokens = 0
        self._tool_names: dict[str, str] = {}

    async def add_rows(self, start_index: int, rows: Rows) -> None:
        """Queue `rows`, and summarize every full chunk."""
        is_slow = count_body_bytes(rows) + MESSAGE_OVERHEAD_BYTES * len(rows) > MAX_INLINE_COMPACTION_BYTES
        await run_in_thread_if(is_slow, self._render_rows, start_index, rows)
        while len(self._pending) > 1 and (
            self._pending_tokens > self._max_chunk_tokens
            or sum([len(message.body) for message in self._pending]) > _MAX_PENDING_BYTES
        ):
            await self._summarize_next_chunk()

    async def summarize_remainder(self) -> None:
        while self._pending:
            await self._summarize_next_chunk()

    def _render_rows(self, start_index: int, rows: Rows) -> None:
        for index, (message_id, _, _, _, body) in zip(count(start_index), rows):
            text = render_message(decode_body(body, self._thread_id, message_id), self._tool_names)
            tokens = estimate_text_tokens(text) + 1
            self._pending.append(_PendingMessage(index, body, text, tokens))
            self._pending_tokens += tokens

    def _select_chunk(self) -> tuple[list[_PendingMessage], int]:
        """Return the oldest pending messages that fit in one chunk, at least one, and their token count."""
        pending = self._pending
        length, tokens = 1, pending[0].tokens
        while length < len(pending) and tokens + pending[length].tokens <= self._max_chunk_tokens:
            length, tokens = length + 1, tokens + pending[length].tokens
        return pending[:length], tokens

    def _truncate_to_chunk(self, text: str) -> str:
        def is_within_limit(length: int) -> bool:
            return estimate_text_tokens(truncate_rendered_message(text, length)) <= self._max_chunk_tokens

        max_length = min(self._max_chunk_tokens * _MAX_CHARACTERS_PER_TOKEN, len(text))
        return truncate_rendered_message(text, find_max_length(is_within_limit, max_length))

    async def _build_request(self, chunk: list[_PendingMessage], chunk_tokens: int) -> SummaryRequest:
        texts = [message.text for message in chunk]
        if chunk_tokens > self._max_chunk_tokens:
            [text] = texts
            is_slow = len(text) > MAX_INLINE_COMPACTION_BYTES
            texts = [await run_in_thread_if(is_slow, self._truncate_to_chunk, text)]
        bodies = [message.body for message in chunk]
        is_slow = sum(map(len, bodies)) + MESSAGE_OVERHEAD_BYTES * len(bodies) > MAX_INLINE_COPY_BYTES
        messages = await run_in_thread_if(is_slow, lambda: [decode_json(body) for body in bodies])
        previous_summary, instructions = self._plan.summary, self._plan.summary_instructions
        prompt = build_prompt(texts, previous_summary, self._max_output_tokens, instructions)
        return SummaryRequest(prompt, previous_summary, messages, self._max_output_tokens, instructions)

    async def _summarize_next_chunk(self) -> None:
        """Summarize one chunk. If the summarizer's window overflows, halve the chunk size instead."""
        plan = self._plan
        chunk, chunk_tokens = self._select_chunk()
        request = await self._build_request(chunk, chunk_tokens)
        await self._source.require_intact(plan.state.header)
        sent_tokens = min(chunk_tokens, self._max_chunk_tokens)
        try:
            with start_span("summarize", {"messages": len(chunk), "tokens": sent_tokens}):
                summary = await self._request_summary(request)
        except Exception as error:
            overflow = classify_overflow(error)
            if overflow is None or not overflow.shrink_helps or sent_tokens // 2 < _MIN_CHUNK_TOKENS:
                plan.summarizer_error = error
                raise _SummarizerFailed from error
            self._max_chunk_tokens = sent_tokens // 2
            return
        max_note_tokens = self._max_summary_tokens + plan.build_summary_note("").tokens
        length = find_summary_length(plan, summary, max_note_tokens)
        plan.summary = summary if length is None else truncate_text(summary, length)
        chunk_ranges = build_ranges([message.index for message in chunk])
        plan.summarized_ranges = merge_ranges(plan.summarized_ranges + chunk_ranges)
        del self._pending[: len(chunk)]
        self._pending_tokens -= chunk_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class SummaryStep:
    """The implementation of `summarize_oldest`, whose docstring describes the fields."""

    summarize: Summarizer
    keep_recent_tokens: int | None
    summary_role: str
    instructions: str | None
    max_summary_tokens: int | None
    max_input_tokens: int | None
    timeout: float
    _interrupted_summaries: ContentCache[str, str] = field(
        default_factory=lambda: ContentCache(_INTERRUPTED_CACHE_CHARACTERS, len)
    )
    """The chunk summaries of compactions that stored no checkpoint, by the hash of their prompt."""

    async def summarize_plan(self, plan: Plan, source: TranscriptSource) -> None:
        """Summarize the original messages of the oldest groups, and drop those groups from `plan`."""
        is_slow = plan.state.is_slow_to_compact
        plan.summary_role = self.summary_role
        plan.summary_instructions = (
            "\n".join(filter(None, (self.instructions, plan.summary_instructions))) or None
        )
        scope = await run_in_thread_if(is_slow, self._select_scope, plan)
        completed_summaries: dict[str, str] = {}

        async def request_summary(request: SummaryRequest) -> str:
            key = xxh3_128_hexdigest(request.prompt.encode())
            summary = self._interrupted_summaries.get(key) or await self._call_summarizer(request, source)
            completed_summaries[key] = summary
            return summary

        summarizer = _ChunkedSummarizer(plan, scope, source, request_summary, self.max_input_tokens)
        previous_ranges = plan.summarized_ranges
        try:
            async for start_index, rows in read_ranges(source, plan.state.header, scope.ranges):
                await summarizer.add_rows(start_index, rows)
            await summarizer.summarize_remainder()
        except _SummarizerFailed:
            # The error's text may quote the conversation, so it goes to the hooks and not to the log.
            logger.warning(
                "The summarizer failed with %s. It is called again at the next compaction.",
                type(plan.summarizer_error).__name__,
            )
            if (
                plan.summarized_ranges is previous_ranges
                and plan.view_tokens <= plan.budget_tokens
                and plan.target_tokens < plan.budget_tokens
            ):
                return  # The view already fits, so no message needs to be dropped without a summary.
        except BaseException:
            # No checkpoint is stored, but the next attempt need not request these summaries again.
            for key, summary in completed_summaries.items():
                self._interrupted_summaries.put(key, summary, source.content_token)
            raise
        plan.summary_instructions = None
        await run_in_thread_if(is_slow, plan.drop_groups, scope.keep_offset)

    def _select_scope(self, plan: Plan) -> _SummaryScope:
        available_tokens = max(plan.budget_tokens - plan.irreducible_tokens, 0)
        estimator_ratio = plan.compute_estimator_ratio()
        limit_tokens = self.max_summary_tokens or int(_DEFAULT_MAX_SUMMARY_TOKENS / estimator_ratio)
        preferred_tokens = available_tokens // (2 if self.max_summary_tokens else 5)
        # A turn with few available tokens shows less of the summary, but must not shrink the stored one.
        max_summary_tokens = max(
            min(limit_tokens, max(preferred_tokens, plan.budget_tokens // 10)),
            math.ceil(_MIN_SUMMARY_TOKENS / estimator_ratio),
        )
        note_tokens = max_summary_tokens + plan.build_summary_note("").tokens
        keep_offset = plan.find_keep_offset(self.keep_recent_tokens, note_tokens)
        plan.adopt_shared_summary(keep_offset)
        return _SummaryScope(
            plan.find_omitted_ranges(keep_offset), keep_offset, max_summary_tokens, estimator_ratio
        )

    async def _call_summarizer(self, request: SummaryRequest, source: TranscriptSource) -> str:
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                # On the event loop, a blocking client would stall other requests and could not time out.
                if inspect.iscoroutinefunction(self.summarize):
                    response = self.summarize(request)
                else:
                    response = await asyncio.to_thread(self.summarize, request)
                response = await await_if_needed(response)
        except TimeoutError as error:
            if deadline.expired():
                raise TimeoutError(
                    f"The summarizer did not answer within timeout={self.timeout} seconds."
                ) from error
            raise
        # A summary that is rejected has been paid for too.
        await record_summary_usage(source, response)
        return extract_summary_text(response)
