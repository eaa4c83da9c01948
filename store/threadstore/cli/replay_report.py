"""The results of `replay`, and their text report. The dataclass fields are the keys of `replay --json`."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from threadstore.cli.output import escape_line, format_count, print_line, print_table

_BAR_WIDTH = 20
_MAX_UNGROUPED_TURNS = 40


@dataclass(frozen=True, slots=True)
class ReplayedTurn:
    turn: int
    transcript_messages: int
    transcript_tokens: int
    view_messages: int
    view_tokens: int
    compacted_from: int | None
    """The view's token count before compaction, or None if this turn did not compact."""
    from_checkpoint: bool
    needs: int | None
    """The irreducible token count if no view fits the budget, otherwise None."""

    def describe_event(self) -> str:
        if self.needs is not None:
            return f"DOES NOT FIT: needs {self.needs:,} tokens"
        if self.compacted_from is not None:
            return f"compacted {self.compacted_from:,} -> {self.view_tokens:,} tokens"
        return "checkpoint reused" if self.from_checkpoint else ""


@dataclass(frozen=True, slots=True)
class ReplayedConversation:
    id: str
    messages: int
    tokens: int
    turns: list[ReplayedTurn]


@dataclass(frozen=True, slots=True)
class ReplayReport:
    max_tokens: int
    strategy: str
    conversations: list[ReplayedConversation]
    summarizer_calls: int
    summarizer_tokens: int


class _EventCounts(NamedTuple):
    compactions: int
    checkpoint_reuses: int
    overflows: int


def print_report(report: ReplayReport, *, show_all_turns: bool) -> None:
    """Print a table of turns or of conversations, followed by the totals."""
    conversations = report.conversations
    print_line(
        f"Budget: {report.max_tokens:,} tokens. Strategy: {report.strategy}. Token counts are estimates.\n"
    )
    if show_all_turns or len(conversations) == 1:
        for conversation in conversations:
            _print_turns(conversation, report.max_tokens, show_all_turns)
    else:
        print_table(
            ("Turns", "Transcript", "Largest view", "Compactions", "Reuses", "Over budget", "Thread"),
            map(_build_conversation_row, conversations),
        )
        print_line("\nAdd --turns to see each turn.\n")
    _print_totals(report)
    message_count = sum(conversation.messages for conversation in conversations)
    print_line(
        f"\nRead back {format_count(len(conversations), 'transcript')}, "
        f"{format_count(message_count, 'message')}: all equal to the file."
    )


def _count_events(turns: list[ReplayedTurn]) -> _EventCounts:
    return _EventCounts(
        compactions=sum(turn.compacted_from is not None for turn in turns),
        checkpoint_reuses=sum(turn.from_checkpoint for turn in turns),
        overflows=sum(turn.needs is not None for turn in turns),
    )


def _build_conversation_row(conversation: ReplayedConversation) -> tuple[object, ...]:
    turns = conversation.turns
    max_view_tokens = max((turn.view_tokens for turn in turns if turn.needs is None), default=0)
    return (len(turns), conversation.tokens, max_view_tokens, *_count_events(turns), conversation.id)


def _print_turns(conversation: ReplayedConversation, max_tokens: int, show_all_turns: bool) -> None:
    """Print one row per turn. In a long conversation, consecutive turns with the same event share a row."""
    is_ungrouped = show_all_turns or len(conversation.turns) <= _MAX_UNGROUPED_TURNS
    groups = groupby(
        conversation.turns,
        lambda turn: turn.turn if is_ungrouped or turn.compacted_from else turn.describe_event(),
    )
    print_line(f"Thread {escape_line(conversation.id)}")
    header = ("Turn", "Messages", "Tokens", "In view", "Tokens", "View against budget", "")
    print_table(header, (_build_turn_row(list(turns), max_tokens) for _, turns in groups))
    print_line()


def _build_turn_row(turns: list[ReplayedTurn], max_tokens: int) -> tuple[object, ...]:
    """Return the table row for consecutive `turns`, with the sizes of the last one."""
    last = turns[-1]
    filled_width = min(math.ceil(_BAR_WIDTH * last.view_tokens / max_tokens), _BAR_WIDTH)
    return (
        f"{turns[0].turn}-{last.turn}" if len(turns) > 1 else last.turn,
        last.transcript_messages,
        last.transcript_tokens,
        last.view_messages,
        last.view_tokens,
        ("#" * filled_width).ljust(_BAR_WIDTH, "."),
        last.describe_event(),
    )


def _print_totals(report: ReplayReport) -> None:
    conversations = report.conversations
    turns = [turn for conversation in conversations for turn in conversation.turns]
    events = _count_events(turns)
    compacted_count = sum(_count_events(conversation.turns).compactions > 0 for conversation in conversations)
    _print_total("Turns", f"{len(turns):,} in {format_count(len(conversations), 'conversation')}")
    _print_total("Compactions", f"{events.compactions:,} in {format_count(compacted_count, 'conversation')}")
    _print_total("Checkpoints", f"reused on {format_count(events.checkpoint_reuses, 'turn')}")
    if sent_turns := [turn for turn in turns if turn.needs is None]:
        sent_tokens = sum(turn.view_tokens for turn in sent_turns)
        uncompacted_tokens = sum(turn.transcript_tokens for turn in sent_turns)
        sent_ratio = sent_tokens / max(uncompacted_tokens, 1)
        cacheable_ratio = _count_cacheable_tokens(conversations) / max(sent_tokens, 1)
        _print_total(
            "Tokens sent",
            f"{sent_tokens:,}, against {uncompacted_tokens:,} with no compaction ({sent_ratio:.0%})",
        )
        _print_total("Cacheable", f"{cacheable_ratio:.0%} of them repeat the previous view")
    if report.summarizer_calls:
        _print_total(
            "Summarizer",
            f"{format_count(report.summarizer_calls, 'call')}, reading {report.summarizer_tokens:,} tokens "
            "(a stub returned excerpts: no model was called)",
        )
    if final_token_counts := sorted(
        conversation.turns[-1].transcript_tokens for conversation in conversations if conversation.turns
    ):
        _print_total("No compaction", f"requires a budget of {_format_percentiles(final_token_counts)}")
    if events.overflows:
        required_tokens = max(turn.needs or 0 for turn in turns)
        _print_total(
            "DO NOT FIT",
            f"{format_count(events.overflows, 'turn')}, needing up to {required_tokens:,} tokens. "
            "Raise --max-tokens.",
        )


def _print_total(label: str, text: str) -> None:
    print_line(f"{label:<14}{text}")


def _count_cacheable_tokens(conversations: list[ReplayedConversation]) -> int:
    """Count the sent tokens that repeat the previous view. A turn that compacts is a full cache miss."""
    return sum(
        previous.view_tokens
        for conversation in conversations
        for previous, turn in pairwise(conversation.turns)
        if turn.compacted_from is None and turn.needs is None and previous.needs is None
    )


def _format_percentiles(sorted_token_counts: list[int]) -> str:
    """Format the median, 90th percentile and maximum of the token counts, or the only count."""
    if len(sorted_token_counts) == 1:
        return f"{sorted_token_counts[0]:,}"
    percentiles = (
        f"{sorted_token_counts[math.ceil(len(sorted_token_counts) * fraction) - 1]:,} for {fraction:.0%}"
        for fraction in (0.5, 0.9, 1)
    )
    return f"{', '.join(percentiles)} of the conversations"
