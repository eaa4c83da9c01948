"""An independent implementation of the providers' message rules. It shares no code with the compactor.

`find_violations` lists the reasons why a provider would reject a view. `find_view_violations` also checks
the view against its transcript.
"""

import re
from collections import Counter
from itertools import pairwise

from tests.support.parsers import (
    PARSERS,
    get_prompt_parts,
    get_system_parts,
    get_thinking_blocks,
    is_native_compaction,
    parse_message,
)
from tests.support.shapes import find_shape_violations

__all__ = ["get_system_parts", "get_thinking_blocks", "is_native_compaction", "parse_message"]

FORMATS = tuple(PARSERS)
MERGING_FORMATS = ("anthropic", "pydantic_ai", "gemini", "gemini_sdk")
"""One reply can be several adjacent messages. Gemini's SDK stores a message for each streamed chunk."""
CHAT_TEMPLATE_FORMATS = ("openai_chat", "ag_ui", "langchain", "vercel_model", "ollama")
"""The formats that have the role `tool`, and whose messages can reach a model's chat template."""
MAX_CACHE_MARKS = 4
OPAQUE_KEYS = {"signature", "encrypted_content", "thoughtSignature", "thought_signature", "fingerprint"}
SURROGATE = re.compile("[\ud800-\udfff]")


def iterate_objects(value):
    """Yield every dict in the JSON `value`, at any depth, in document order."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            if not isinstance(item, str):
                yield from iterate_objects(item)


def replace_lone_surrogates(value):
    """Return a copy of the JSON `value` with each lone surrogate replaced by U+FFFD."""
    if isinstance(value, dict):
        return {key: replace_lone_surrogates(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_lone_surrogates(item) for item in value]
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) and not value.isascii() else value


def remove_cache_marks(value):
    """Return a copy of the JSON `value` without cache marks, which a view can omit from any message."""
    if isinstance(value, dict):
        return {key: remove_cache_marks(item) for key, item in value.items() if key != "cache_control"}
    if isinstance(value, list):
        items = (item for item in value if not (isinstance(item, dict) and "cachePoint" in item))
        return [remove_cache_marks(item) for item in items]
    return value


def normalize_message(message):
    """Return a transcript's `message` as it is compared with the messages of a view."""
    return remove_cache_marks(replace_lone_surrogates(message))


def count_cache_marks(messages):
    return sum(
        bool(value.get("cache_control") or value.get("cachePoint")) for value in iterate_objects(messages)
    )


# Rules for any request


def find_pairing_violations(format, parsed_messages):
    """Yield call and result pairing errors. Synchronous calls can be pending only at the end of the view."""
    pending_calls, async_calls, server_calls, has_partial_results = Counter(), set(), set(), False
    last_tool_index = max(
        (index for index, message in enumerate(parsed_messages) if message.calls or message.results),
        default=0,
    )
    for index, message in enumerate(parsed_messages):
        server_calls.update(message.server_calls)
        for call_id in message.server_results:
            if call_id not in server_calls:
                yield f"message {index} has a server tool's result for {call_id!r}, but not its call"
        for call_id in message.results:
            call_id = next(iter(pending_calls), None) if call_id is None else call_id
            if pending_calls[call_id]:
                pending_calls -= Counter([call_id])
            elif call_id in async_calls:
                async_calls.remove(call_id)
            else:
                yield f"message {index} has a result for {call_id!r}, which is not a pending call"
        if message.results:
            has_partial_results = True
            ends_tool_round = message.request or format in ("gemini", "gemini_sdk", "bedrock")
        elif format == "openai_responses":
            ends_tool_round = False  # Items are paired by call id only.
        elif format in MERGING_FORMATS:
            ends_tool_round = message.role != "assistant" or has_partial_results
        else:
            ends_tool_round = True
        if pending_calls and (ends_tool_round or index > last_tool_index):
            yield f"message {index} precedes the results for {sorted(pending_calls)}"
            pending_calls.clear()
        has_partial_results &= bool(pending_calls)
        pending_calls.update(message.calls)
        async_calls.update(message.async_calls)
    if has_partial_results and format in MERGING_FORMATS:
        yield f"the last message has no result for {sorted(pending_calls)}"


def find_item_order_violations(view, parsed_messages):
    """Yield the Responses items whose position the API refuses."""
    for index, item in enumerate(view):
        is_last = index + 1 == len(view)
        if item.get("type") == "reasoning" and (is_last or parsed_messages[index + 1].role != "assistant"):
            yield f"reasoning item {index} is not followed by an assistant item"
        if item.get("type") == "compaction_trigger" and not is_last:
            yield f"compaction_trigger item {index} is not the last item"


def find_violations(format, view):
    """Return the reasons why a provider would reject `view`, a list of messages in `format`."""
    if violations := find_shape_violations(format, view):
        return violations
    parsed_messages = [parse_message(format, message) for message in view]
    violations += find_pairing_violations(format, parsed_messages)
    violations += [
        f"message {index} is empty" for index, message in enumerate(parsed_messages) if message.is_empty
    ]
    if replace_lone_surrogates(view) != view:
        violations.append("the view contains a lone surrogate")
    if (mark_count := count_cache_marks(view)) > MAX_CACHE_MARKS:
        violations.append(f"the view has {mark_count} cache marks")
    if format == "openai_responses":
        violations += find_item_order_violations(view, parsed_messages)
    if format == "vercel_ui" and len({message["id"] for message in view}) < len(set(map(str, view))):
        violations.append("two different messages have the same id")
    return violations


# Rules that a view must satisfy if its transcript does


def find_role_order_violations(format, messages):
    """Return the names of the role order rules that `messages` break. Only some providers enforce each."""
    parsed_messages = [parse_message(format, message) for message in messages]
    turns = [message for message in parsed_messages if message.role != "system"]
    role_pairs = set(pairwise(message.role for message in turns))
    violations = set()
    if ("user", "user") in role_pairs:
        violations.add("two user messages are adjacent")
    # One Responses reply is several items.
    if ("assistant", "assistant") in role_pairs and format != "openai_responses":
        violations.add("two assistant messages are adjacent")
    if format in CHAT_TEMPLATE_FORMATS:
        if ("tool", "user") in role_pairs:
            violations.add("a user message follows a tool message")
        counted_roles = [message.role for message in turns if message.role != "tool" and not message.calls]
        if violations or any(first == second for first, second in pairwise(["assistant", *counted_roles])):
            violations.add("Mistral's template refuses the role order")
    if format == "anthropic" and not has_legal_system_positions(messages, parsed_messages):
        violations.add("a system message is not between a user turn and an assistant turn")
    return violations


def has_legal_system_positions(messages, parsed_messages):
    """Return True if each run of Anthropic system messages with content follows a user turn.

    The run must also precede an assistant turn, or end the list. Leading system messages are exempt, because
    the caller moves them to the `system` parameter.
    """
    roles = "".join(
        parsed.role[0]
        for message, parsed in zip(messages, parsed_messages, strict=True)
        if parsed.role != "system" or message.get("content")
    )
    return not re.search("as|su", roles.lstrip("s"))


def split_system_indexes(format, transcript):
    """Return the indexes of the system messages that every view has, and of those that can be compacted.

    A setting that a later message overwrites is in neither list.
    """
    permanent_indexes, later_indexes, setting_indexes, is_leading = [], [], {}, True
    for index, message in enumerate(transcript):
        parsed = parse_message(format, message)
        if parsed.settings:
            setting_indexes |= dict.fromkeys(parsed.settings, index)
        elif (parsed.role == "system" or format == "pydantic_ai") and get_system_parts(format, message):
            (permanent_indexes if is_leading else later_indexes).append(index)
        is_leading &= parsed.role == "system"
    return sorted({*permanent_indexes, *setting_indexes.values()}), later_indexes


def find_system_violations(format, transcript, view_parts, pinned_indexes, system_may_be_compacted):
    def is_in_view(index):
        return all(
            part in view_parts for part in get_system_parts(format, normalize_message(transcript[index]))
        )

    permanent_indexes, later_indexes = split_system_indexes(format, transcript)
    for index in permanent_indexes + ([] if system_may_be_compacted else later_indexes):
        if not is_in_view(index):
            yield f"system message {index} is missing: {str(transcript[index])[:80]}"
    is_kept = [is_in_view(index) for index in later_indexes if index not in pinned_indexes]
    if is_kept != sorted(is_kept):
        yield "a system message was compacted before an older one"


def find_open_call_violations(parsed_transcript, parsed_view):
    """Yield each asynchronous or server call in the view whose results differ from the transcript's."""

    def count_results(messages):
        return Counter(
            call_id for message in messages for call_id in message.results + message.server_results
        )

    expected_counts, result_counts = count_results(parsed_transcript), count_results(parsed_view)
    for call_id in {
        call_id for parsed in parsed_view for call_id in parsed.async_calls + parsed.server_calls
    }:
        if result_counts[call_id] != expected_counts[call_id]:
            yield (
                f"the open call {call_id!r} has {result_counts[call_id]} results in the view, "
                f"and {expected_counts[call_id]} in the transcript"
            )


def find_opaque_violations(transcript, view):
    def collect_opaque_values(messages):
        return {str(value[key]) for value in iterate_objects(messages) for key in OPAQUE_KEYS & value.keys()}

    unmatched_values = collect_opaque_values(view)
    for message in reversed(transcript):
        if unmatched_values:
            unmatched_values -= collect_opaque_values(message)
    if unmatched_values:
        yield f"opaque data was changed: {min(unmatched_values)[:80]}"


def find_view_violations(
    format,
    transcript,
    view,
    *,
    compacted,
    request_may_shrink=False,
    system_may_be_compacted=False,
    pinned_indexes=(),
):
    """Return the violations of `view` as a view of `transcript`. The token budget is not checked."""
    if violations := find_violations(format, view):
        return violations
    view = remove_cache_marks(view)
    parsed_transcript = [parse_message(format, message) for message in transcript]
    parsed_view = [parse_message(format, message) for message in view]
    view_parts = [part for message in view for part in get_prompt_parts(format, message)]
    violations += sorted(
        find_role_order_violations(format, view) - find_role_order_violations(format, transcript)
    )
    violations += find_system_violations(
        format, transcript, view_parts, pinned_indexes, system_may_be_compacted
    )
    violations += find_open_call_violations(parsed_transcript, parsed_view)
    violations += find_opaque_violations(transcript, view)
    requests = [
        message for message, parsed in zip(transcript, parsed_transcript, strict=True) if parsed.request
    ]
    if (
        requests
        and not request_may_shrink
        and any(part not in view_parts for part in get_prompt_parts(format, normalize_message(requests[-1])))
    ):
        violations.append("the latest request is missing or changed")
    first_index = next((index for index, parsed in enumerate(parsed_view) if parsed.role != "system"), None)
    if (
        compacted
        and first_index is not None
        and parsed_view[first_index].role != "user"
        and not is_native_compaction(format, view[first_index])
    ):
        violations.append("the view does not start with a user message")
    return violations
