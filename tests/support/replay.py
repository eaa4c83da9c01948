"""Strategies to replay a transcript with, and a checker for the invariants of each resulting view."""

import json
import re
from collections import Counter
from itertools import accumulate

from tests.support import validator
from threadstore import (
    clear_tool_results,
    compose,
    estimate_tokens,
    evict_oldest,
    strip_media,
    summarize_oldest,
    truncate_large_messages,
)

STRATEGIES = {
    "evict": lambda summarize: evict_oldest(),
    "summarize": summarize_oldest,
    "clear": lambda summarize: clear_tool_results(),
    "truncate": lambda summarize: truncate_large_messages(),
    "strip": lambda summarize: strip_media(),
    "clear+summarize": lambda summarize: compose(clear_tool_results(), summarize_oldest(summarize)),
    "strip+truncate+evict": lambda summarize: compose(
        strip_media(), truncate_large_messages(), evict_oldest()
    ),
}
INVALID_STRATEGIES = {
    "last three": lambda summarize: lambda messages, budget: messages[-3:],
    "every other": lambda summarize: lambda messages, budget: json.loads(json.dumps(messages[::2])),
    "twice": lambda summarize: lambda messages, budget: messages * 2,
    "backwards": lambda summarize: lambda messages, budget: messages[::-1][:6],
    "nothing": lambda summarize: lambda messages, budget: [],
    "drop+summarize": lambda summarize: compose(
        lambda messages, budget: messages[:1] + messages[3:], summarize_oldest(summarize)
    ),
}
NOTE_TOKEN_ALLOWANCE = 100
"""The maximum token count of an eviction marker plus one fully truncated message."""
CONTINUATION_TEXT = "[The conversation continues.]"
MIN_CROWDING_RATIO = 0.2
"""Later system messages that fill at most this fraction of the available tokens must all be in the view."""


class InMemoryMetadata:
    def __init__(self):
        self.values = {}

    def get(self, *key):
        return self.values.get(key)

    def set(self, namespace, key, value):
        self.values[namespace, key] = value

    def delete(self, *key):
        self.values.pop(key, None)


def count_view_tokens(messages):
    return sum(map(estimate_tokens, messages))


def is_within_budget(messages, budget):
    """Return True if `messages` has at most `budget` tokens. Counting stops once `budget` is exceeded."""
    return all(token_count <= budget for token_count in accumulate(map(estimate_tokens, messages)))


def find_label_set(value):
    return set(re.findall(r"<m\d+>", json.dumps(value)))


def count_common_prefix(previous_view, view):
    """Return the number of leading messages whose JSON is identical in `previous_view` and `view`."""
    matches = (json.dumps(old) == json.dumps(new) for old, new in zip(previous_view, view, strict=False))
    return next(
        (index for index, is_equal in enumerate(matches) if not is_equal), min(len(previous_view), len(view))
    )


def count_pending_calls(parsed_messages):
    """Return the number of synchronous calls in `parsed_messages`, less the number of their results."""
    async_calls, pending_call_count = set(), 0
    for parsed in parsed_messages:
        pending_call_count += len(parsed.calls) - sum(
            call_id not in async_calls for call_id in parsed.results
        )
        async_calls.update(parsed.async_calls)
    return pending_call_count


def may_compact_system_messages(format, transcript, budget, required_tokens):
    """Return True if the later system messages crowd the room that `required_tokens` leave in `budget`."""
    _, later_indexes = validator.split_system_indexes(format, transcript)
    system_tokens = count_view_tokens(transcript[index] for index in later_indexes)
    return system_tokens > (budget - required_tokens) * MIN_CROWDING_RATIO


def is_strictly_valid(format, messages):
    """Return True if `messages` is valid for every provider that could receive it.

    Only the last tool round can have pending calls. Text-only messages could be in the Anthropic format,
    so they must not be empty.
    """
    parsed_messages = [validator.parse_message(format, message) for message in messages]
    pending_call_count = count_pending_calls(parsed_messages)
    for attribute in ("results", "calls"):
        while parsed_messages and getattr(parsed_messages[-1], attribute):
            parsed_messages.pop()
    if pending_call_count and count_pending_calls(parsed_messages):
        return False
    is_text_only = all(
        message.keys() == {"role", "content"} and isinstance(message["content"], str) for message in messages
    )
    return not validator.find_violations("anthropic" if is_text_only else format, messages)


class ViewInvariantChecker:
    """Checks the successive views of one growing transcript of `Message` objects."""

    def __init__(self, format, budget, *, is_custom_strategy=False):
        self.format, self.budget, self.is_custom_strategy = format, budget, is_custom_strategy
        self.summarized_messages = []
        self.previous_view = []
        self.previous_message_count = 0
        self.dropped_signatures = set()
        self.was_last_round_dropped = False
        self.has_crowded_system = False

    async def summarize(self, request):
        self.summarized_messages += request.messages
        return "the story so far " * 8

    def count_required_tokens(self, messages, *, include_request=False):
        """Return an upper bound on the tokens that compaction cannot remove from `messages`.

        The bound covers leading system messages, settings, and pinned and native compaction messages with
        their tool calls and results. It covers the latest user request if `include_request` is True.
        """
        data = [message.data for message in messages]
        parsed_messages = [validator.parse_message(self.format, message) for message in data]
        native_indexes = [
            index
            for index, message in enumerate(data)
            if validator.is_native_compaction(self.format, message)
        ]
        request_indexes = [
            index for index, message in enumerate(parsed_messages) if message.request and include_request
        ]
        system_indexes, _ = validator.split_system_indexes(self.format, data)
        required_indexes = {index for index, message in enumerate(messages) if message.pinned}
        required_indexes |= {*system_indexes, *native_indexes[-1:], *request_indexes[-1:]}
        paired_indexes = [
            index
            for index in required_indexes
            if parsed_messages[index].results or parsed_messages[index].role == "assistant"
        ]
        allowance = NOTE_TOKEN_ALLOWANCE * (1 + 4 * len(paired_indexes))
        required_messages = validator.replace_lone_surrogates([data[index] for index in required_indexes])
        return count_view_tokens(required_messages) + allowance

    def may_raise_context_too_large(self, messages):
        """Return True if `ContextTooLarge` is an acceptable outcome for `messages`."""
        return self.count_required_tokens(messages) > self.budget

    def find_stateless_violations(self, messages, view):
        """Yield violations of the invariants that do not depend on earlier views."""
        data, view_messages = [message.data for message in messages], view.messages
        compacted = view.compaction or view.from_checkpoint
        required_tokens = self.count_required_tokens(messages, include_request=True)
        # A checkpoint does not restore a system message when a later request leaves more room.
        self.has_crowded_system |= may_compact_system_messages(
            self.format, data, self.budget, required_tokens
        )
        yield from validator.find_view_violations(
            self.format,
            data,
            view_messages,
            compacted=compacted,
            request_may_shrink=required_tokens > self.budget,
            system_may_be_compacted=self.has_crowded_system,
            pinned_indexes={index for index, message in enumerate(messages) if message.pinned},
        )
        token_count = count_view_tokens(view_messages)
        if not token_count == view.tokens <= self.budget:
            yield f"the view has {token_count} tokens; view.tokens is {view.tokens}, budget is {self.budget}"
        if (
            is_within_budget(data, self.budget)
            and is_strictly_valid(self.format, data)
            and json.dumps(view_messages) != json.dumps(data)
        ):
            yield "a valid transcript within the budget was changed"
        yield from self.find_pin_violations(messages, view_messages)

    def find_violations(self, messages, view):
        """Yield all invariant violations of `view`, and record `view` for the next call."""
        format, view_messages = self.format, view.messages
        data = [message.data for message in messages]
        is_valid_transcript = is_strictly_valid(format, data)
        yield from self.find_stateless_violations(messages, view)
        yield from self.find_thinking_violations(data, view)
        yield from self.find_accounting_violations(
            data, view_messages, is_valid_transcript and not self.was_last_round_dropped
        )
        last_message = validator.parse_message(format, data[-1])
        if is_valid_transcript and (last_message.calls or last_message.results):
            last_sent = validator.parse_message(format, view_messages[-1])
            if (last_sent.calls, last_sent.results) != (last_message.calls, last_message.results):
                # The marker does not count this round's pending results until the next compaction.
                self.was_last_round_dropped = True
                has_headroom = (
                    self.count_required_tokens(messages, include_request=True) + 3 * NOTE_TOKEN_ALLOWANCE
                    < self.budget
                )
                if has_headroom and not self.is_custom_strategy:
                    yield "the last tool round was dropped"
        # A plain empty message is left out until a later message shows that the format accepts it.
        ignored_contents = [""]
        if any(message.get("content") == "" and len(message) == 2 for message in view_messages):
            ignored_contents.append(CONTINUATION_TEXT)
        previous, current = (
            [
                message
                for message in validator.remove_cache_marks(candidates)
                if message.get("content") not in ignored_contents
            ]
            for candidates in (self.previous_view, view_messages)
        )
        if not view.compaction and count_common_prefix(previous, current) < len(previous):
            # A late tool result replaces its placeholder, which necessarily changes the prefix.
            has_new_results = any(
                validator.parse_message(format, message).results
                for message in data[self.previous_message_count :]
            )
            replaces_placeholder = has_new_results and "no result" in json.dumps(self.previous_view).lower()
            # The placeholder for an abandoned call of a UI message is written into that message.
            closes_call = format == "vercel_ui" and validator.parse_message(format, previous[-1]).calls
            if not (replaces_placeholder or (closes_call and previous[:-1] == current[: len(previous) - 1])):
                yield "the previous view is not a prefix of the view"
        self.previous_view, self.previous_message_count = view_messages, len(data)

    def find_pin_violations(self, messages, view_messages):
        view_messages = validator.remove_cache_marks(view_messages)
        for index, message in enumerate(messages):
            if not message.pinned:
                continue
            data = validator.normalize_message(message.data)
            if data not in view_messages:
                parsed, view_json = validator.parse_message(self.format, data), json.dumps(view_messages)
                has_inline_call = self.format == "vercel_ui" and parsed.calls
                may_be_repaired = (
                    parsed.results or has_inline_call or validator.find_violations(self.format, [data])
                )
                if not (
                    may_be_repaired
                    or validator.get_thinking_blocks(self.format, data)
                    or not find_label_set(data)
                ):
                    yield f"pinned message {index} was changed"
                elif not parsed.results and not all(label in view_json for label in find_label_set(data)):
                    yield f"pinned message {index} is missing"

    def find_thinking_violations(self, data, view):
        def get_signatures(messages):
            return [
                block["signature"]
                for message in messages
                for block in validator.get_thinking_blocks(self.format, message)
            ]

        view_signatures = get_signatures(view.messages)
        if self.dropped_signatures.intersection(view_signatures):
            yield "a dropped thinking block reappeared"
        self.dropped_signatures |= set(get_signatures(data)) - set(view_signatures)
        parsed_messages = [validator.parse_message(self.format, message) for message in data]
        turn_start = max(
            (index for index, parsed in enumerate(parsed_messages) if parsed.request and not parsed.results),
            default=0,
        )
        if view.compaction and set(view_signatures).intersection(get_signatures(data[:turn_start])):
            yield "compaction kept a thinking block of a completed turn"
        last_assistant_index = next(
            (index for index in reversed(range(len(data))) if parsed_messages[index].role == "assistant"), 0
        )
        if (
            parsed_messages[-1].results
            and parsed_messages[last_assistant_index].calls
            and last_assistant_index >= max(turn_start, self.previous_message_count - 1)
            and not self.is_custom_strategy
        ):
            is_call_in_view = any(
                validator.parse_message(self.format, message).calls
                and find_label_set(message) & find_label_set(data[last_assistant_index])
                for message in view.messages
            )
            latest_signatures = set(get_signatures(data[last_assistant_index : last_assistant_index + 1]))
            if (
                is_call_in_view
                and not latest_signatures <= set(view_signatures)
                and set(parsed_messages[-1].results) <= set(parsed_messages[last_assistant_index].calls)
            ):
                yield "a thinking block of the active tool loop was dropped"

    def find_accounting_violations(self, data, view_messages, is_valid_transcript):
        """Yield a violation for messages that were summarized twice, or dropped but not counted."""
        summary_counts = Counter(
            label for message in self.summarized_messages for label in find_label_set(message)
        )
        yield from (
            f"{label} was summarized {count} times" for label, count in summary_counts.items() if count > 1
        )
        view_json = json.dumps(view_messages)
        marker_count = sum(map(int, re.findall(r"\[(\d+) earlier message", view_json)))
        accounted_labels = find_label_set(view_messages) | summary_counts.keys()
        absent_messages = [message for message in data if not find_label_set(message) & accounted_labels]
        # A cleared or heavily truncated message is in the view without its label.
        placeholder_count = len(re.findall("characters left out|cleared", view_json))
        parsed_messages = [validator.parse_message(self.format, message) for message in data]
        open_calls = {
            call_id for parsed in parsed_messages for call_id in parsed.async_calls + parsed.server_calls
        }

        def must_be_counted(message):
            # A result that arrives after its call left the view is not counted until the next compaction.
            parsed = validator.parse_message(self.format, message)
            results = parsed.results + parsed.server_results
            return not results or (is_valid_transcript and open_calls.isdisjoint(results))

        lost_messages = [
            message for message in absent_messages if find_label_set(message) and must_be_counted(message)
        ]
        if len(lost_messages) > marker_count + placeholder_count:
            yield f"{len(lost_messages)} messages are missing, but the marker counts {marker_count}"
        # A custom strategy may keep a copy of an evicted message.
        if is_valid_transcript and marker_count > len(absent_messages) and not self.is_custom_strategy:
            yield f"the marker counts {marker_count}, but {len(absent_messages)} messages are missing"
