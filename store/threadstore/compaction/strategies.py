"""The built-in strategies, their composition, and their lookup by name.

Each strategy's `key` is hashed into the metadata key of its checkpoints. A change to the text of a key
orphans those checkpoints, and every thread is summarized again.
"""

import reprlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from threadstore.compaction.budget import convert_malformed_groups, evict_oldest_groups, truncate_entry
from threadstore.compaction.custom_strategy import StrategyFunction, apply_custom_strategy
from threadstore.compaction.entries import EntryFactory, ViewEntry, copy_messages
from threadstore.compaction.in_memory import InMemory, ListSource
from threadstore.compaction.list_cache import ListCache
from threadstore.compaction.models import Summarizer
from threadstore.compaction.plan import TARGET_FILL_RATIO, Marker, Plan
from threadstore.compaction.sources import TranscriptSource
from threadstore.compaction.state import load_state
from threadstore.compaction.summarization import SummaryStep
from threadstore.concurrency import run_in_thread_if
from threadstore.errors import InvalidArgument
from threadstore.formats.transforms import clear_results
from threadstore.messages import notes
from threadstore.messages.serialization import Json
from threadstore.storage.metadata import VersionedValue
from threadstore.validation import validate_integer, validate_optional_integer

type _ApplyFunction = Callable[[Plan, TranscriptSource], Awaitable[None]]


@dataclass(frozen=True, repr=False)
class Strategy:
    """The type that the built-in strategy functions return. A custom strategy is a plain function."""

    name: str
    key: str
    """Identifies the settings. Only strategies with equal keys share checkpoints."""
    _apply: _ApplyFunction
    """Changes a plan. The source is for reading original messages that the plan no longer has."""
    _marker: Marker = None
    _has_user_function: bool = False
    """Whether the result depends on a function of the caller's, which `key` cannot identify."""
    _is_custom: bool = False
    summarizes: bool = False
    """Whether the strategy calls a summarizer."""
    _can_shrink: Callable[[ViewEntry, int], bool] = lambda entry, budget_tokens: False
    """Whether the strategy may keep a smaller form of an entry. Not called for a custom strategy."""

    def __repr__(self) -> str:
        return self.key

    async def __call__(self, messages: list[Json], budget: int) -> list[Json] | None:
        """Apply the strategy once to a list. It stores no checkpoint, so prefer `compose` to combine them.

        Args:
            messages: The messages to compact.
            budget: The size to reduce them to, in estimated tokens.

        Returns:
            The compacted messages, or None if nothing changed or the summarizer failed.

        Raises:
            UnknownFormat: A message is in no registered format.
        """
        source, entry_factory = ListSource(InMemory(messages), ListCache()), EntryFactory()
        state = await load_state(source, "", VersionedValue(), "", entry_factory)
        plan = Plan(state, entry_factory, budget, self._marker)
        convert_malformed_groups(plan)
        await self._apply(plan, source)
        if plan.summarizer_error is not None:
            return None  # The caller could not distinguish an evicted list from a summarized one.
        return copy_messages(plan.build_view()) if plan.is_modified else None


def to_strategy(strategy: StrategyFunction) -> Strategy:
    """Return a built-in strategy unchanged, and wrap a caller's function in a `Strategy`."""
    if isinstance(strategy, Strategy):
        return strategy
    if not callable(strategy):
        raise InvalidArgument(
            f"strategy must be a function of messages and a budget, not {reprlib.repr(strategy)}."
        )
    name = getattr(strategy, "__name__", type(strategy).__name__)
    if getattr(strategy, "__module__", "").startswith("threadstore."):
        raise InvalidArgument(f"{name} returns a strategy, so call it: strategy={name}().")
    return Strategy(
        name,
        "custom",
        lambda plan, source: apply_custom_strategy(strategy, name, plan),
        _has_user_function=True,
        _is_custom=True,
    )


def _wrap_transform(transform: Callable[[Plan], None]) -> _ApplyFunction:
    """Adapt a function that changes a plan without I/O. For a large plan, it runs on a worker thread."""
    return lambda plan, source: run_in_thread_if(plan.state.is_slow_to_compact, transform, plan)


def _validate_text(value: object, name: str) -> None:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgument(f"{name} must be a non-blank string, not {reprlib.repr(value)}.")


def evict_oldest(keep_recent_tokens: int | None = None, *, marker: Marker = None) -> Strategy:
    """Replace the oldest messages with a marker that counts them. Keeps half the budget by default.

    Args:
        keep_recent_tokens: The size of the most recent messages to keep.
        marker: A string in which `{count}` is replaced, or a function from the count to a string.

    Raises:
        InvalidArgument: `keep_recent_tokens` is not a non-negative integer, or `marker` is blank.
    """
    validate_optional_integer(keep_recent_tokens, "keep_recent_tokens")
    if marker is not None and not callable(marker):
        _validate_text(marker, "marker")
    return Strategy(
        "evict_oldest",
        f"evict_oldest({keep_recent_tokens}, marker={'custom' if callable(marker) else repr(marker)})",
        _wrap_transform(lambda plan: evict_oldest_groups(plan, keep_recent_tokens)),
        _marker=marker,
        _has_user_function=callable(marker),
    )


def summarize_oldest(
    summarize: Summarizer,
    keep_recent_tokens: int | None = None,
    *,
    summary_role: str = "user",
    instructions: str | None = None,
    max_summary_tokens: int | None = None,
    max_input_tokens: int | None = None,
    timeout: float = 120,
) -> Strategy:
    """Replace the oldest messages with a summary that merges them into the previous summary.

    Args:
        summarize: A sync or async function of a `SummaryRequest` that returns text, or an OpenAI or
            Anthropic response.
        keep_recent_tokens: The size of the most recent messages to keep. By default, half the budget.
        summary_role: The role of the summary's message: `user`, `assistant`, `system` or `developer`.
        instructions: Additional instructions for the summarizer.
        max_summary_tokens: The size limit of the summary. By default, a fifth of the tokens that the
            protected messages leave, up to 4,096.
        max_input_tokens: The summarizer's context window. By default, the budget, limited to the range
            from 2,500 to 100,000.
        timeout: The time limit of each summarizer call, in seconds.

    Raises:
        InvalidArgument: An argument has the wrong type or is out of range.
    """
    if not callable(summarize):
        raise InvalidArgument(
            f"summarize must be a function of a SummaryRequest, not {reprlib.repr(summarize)}."
        )
    if summary_role not in ("user", "assistant", "system", "developer"):
        raise InvalidArgument(
            f"summary_role must be user, assistant, system or developer, not {reprlib.repr(summary_role)}."
        )
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidArgument(f"timeout must be a positive number of seconds, not {reprlib.repr(timeout)}.")
    validate_optional_integer(keep_recent_tokens, "keep_recent_tokens")
    validate_optional_integer(max_summary_tokens, "max_summary_tokens", minimum=1)
    validate_optional_integer(max_input_tokens, "max_input_tokens", minimum=1)
    step = SummaryStep(
        summarize=summarize,
        keep_recent_tokens=keep_recent_tokens,
        summary_role=summary_role,
        instructions=instructions,
        max_summary_tokens=max_summary_tokens,
        max_input_tokens=max_input_tokens,
        timeout=timeout,
    )
    settings = (keep_recent_tokens, summary_role, instructions, max_summary_tokens)

    async def summarize_plan(plan: Plan, source: TranscriptSource) -> None:
        await step.summarize_plan(plan, source)
        plan.has_pending_summary = plan.summarizer_error is not None

    return Strategy("summarize_oldest", f"summarize_oldest{settings!r}", summarize_plan, summarizes=True)


def clear_tool_results(keep_recent_tool_results: int = 3, *, stub: str = notes.CLEARED) -> Strategy:
    """Replace the content of older tool results with `stub`. The tool calls are kept.

    Args:
        keep_recent_tool_results: The number of most recent results to keep. Unless it is 0, all results
            of the latest round of calls are kept.
        stub: The text that replaces a result.

    Raises:
        InvalidArgument: `keep_recent_tool_results` is not a non-negative integer, or `stub` is blank.
    """
    validate_integer(keep_recent_tool_results, "keep_recent_tool_results")
    _validate_text(stub, "stub")

    def clear_entry(entry: ViewEntry, result_count: int, entry_factory: EntryFactory) -> ViewEntry:
        message = entry.copy_message()
        data = clear_results(message, entry.structure, result_count, stub, entry_factory.count_tokens)
        return entry if data is message else entry_factory.replace_content(entry, data, "shortened")

    def clear_older_results(plan: Plan) -> None:
        keep_count = keep_recent_tool_results
        if keep_count and plan.groups:
            # The model has not yet read the results of the last group, whatever their number.
            unread_count = sum(
                entry.structure.format.count_unread_results(entry.data, entry.structure.results)
                for entry in plan.groups[plan.find_last_turn_offset()]
            )
            keep_count = max(keep_count, unread_count)
        for group in reversed(plan.groups):
            for offset, entry in reversed(list(enumerate(group))):
                if entry.structure.results and entry.kind != "stand-in":
                    result_count = len(entry.structure.results)
                    if not plan.is_protected(entry):
                        group[offset] = clear_entry(
                            entry, max(result_count - keep_count, 0), plan.entry_factory
                        )
                    keep_count = max(keep_count - result_count, 0)

    return Strategy(
        "clear_tool_results",
        f"clear_tool_results({keep_recent_tool_results}, stub={stub!r})",
        _wrap_transform(clear_older_results),
        _can_shrink=lambda entry, budget_tokens: bool(entry.structure.results),
    )


def truncate_large_messages(max_message_tokens: int | None = None) -> Strategy:
    """Remove the middle of each message over `max_message_tokens`, by default a tenth of the budget.

    Args:
        max_message_tokens: The size limit of one message.

    Raises:
        InvalidArgument: `max_message_tokens` is not a positive integer.
    """
    validate_optional_integer(max_message_tokens, "max_message_tokens", minimum=1)

    def compute_max_tokens(budget_tokens: int) -> int:
        return max_message_tokens or max(budget_tokens // 10, 1)

    def truncate_entries(plan: Plan) -> None:
        max_tokens = compute_max_tokens(plan.target_tokens)
        plan.map_unprotected_entries(lambda entry: truncate_entry(entry, max_tokens, plan.entry_factory))

    return Strategy(
        "truncate_large_messages",
        f"truncate_large_messages({max_message_tokens})",
        _wrap_transform(truncate_entries),
        _can_shrink=lambda entry, budget_tokens: entry.tokens > compute_max_tokens(budget_tokens),
    )


def strip_media() -> Strategy:
    """Replace images, audio, video and files with placeholders, except in the latest request."""
    return Strategy(
        "strip_media",
        "strip_media()",
        _wrap_transform(lambda plan: plan.map_unprotected_entries(plan.entry_factory.strip_media)),
        _can_shrink=lambda entry, budget_tokens: "media" in entry.structure.kinds,
    )


def compose(*strategies: StrategyFunction) -> Strategy:
    """Apply each strategy in order, and stop once the view is well below the budget.

    Args:
        *strategies: Built-in strategies or custom functions.

    Raises:
        InvalidArgument: There is no strategy, or an argument is not a strategy.
    """
    if not strategies:
        raise InvalidArgument("compose needs at least one strategy.")
    steps = [to_strategy(strategy) for strategy in strategies]

    def is_over_target(plan: Plan) -> bool:
        return plan.view_tokens > plan.compute_token_target(TARGET_FILL_RATIO, plan.target_tokens)

    async def apply_steps(plan: Plan, source: TranscriptSource) -> None:
        for offset, step in enumerate(steps):
            # Instructions for a summary imply a request for one.
            is_required = offset == 0 or (step.summarizes and plan.summary_instructions is not None)
            if is_required or await run_in_thread_if(plan.state.is_slow_to_compact, is_over_target, plan):
                await step._apply(plan, source)
            elif step.summarizes and plan.has_pending_summary:
                before_step = plan.groups, plan.cut_index, plan.has_marker
                await step._apply(plan, source)
                if plan.summarizer_error is not None:
                    # The view already fit, so a failure must not evict further messages.
                    plan.groups, plan.cut_index, plan.has_marker = before_step

    return Strategy(
        f"compose({', '.join(step.name for step in steps)})",
        f"compose({', '.join(step.key for step in steps)})",
        apply_steps,
        _marker=next((step._marker for step in steps if step._marker), None),
        _has_user_function=any(step._has_user_function for step in steps),
        _is_custom=any(step._is_custom for step in steps),
        summarizes=any(step.summarizes for step in steps),
        _can_shrink=lambda entry, budget_tokens: any(
            step._can_shrink(entry, budget_tokens) for step in steps
        ),
    )


_FACTORIES: dict[str, Callable[..., Strategy]] = {
    "evict": evict_oldest,
    "summarize": summarize_oldest,
    "clear": clear_tool_results,
    "truncate": truncate_large_messages,
    "strip-media": strip_media,
}
_SHORT_NAMES = {factory.__name__: name for name, factory in _FACTORIES.items()}


def strategy_names(text: str | None = None) -> list[str]:
    """Normalize a comma-separated list of strategy names to their short names. Without one, list them all.

    Args:
        text: Short names or function names, in any letter case, such as `"clear,summarize_oldest"`.

    Returns:
        The short names, in order and without duplicates.

    Raises:
        InvalidArgument: A name is not that of a built-in strategy.
    """
    if text is None:
        return list(_FACTORIES)
    names = []
    for item in text.split(","):
        normalized = item.strip().lower().replace("summarise", "summarize")
        name = _SHORT_NAMES.get(normalized.replace("-", "_"), normalized)
        if name not in _FACTORIES:
            raise InvalidArgument(f"There is no strategy {item!r:.80}. Choose from {', '.join(_FACTORIES)}.")
        names.append(name)
    return list(dict.fromkeys(names))


def named_strategy(text: str, summarize: Summarizer) -> Strategy:
    """Compose the built-in strategies in a list such as "clear,summarize", with their default settings.

    Args:
        text: A comma-separated list of names that `strategy_names` accepts.
        summarize: The summarizer, which is used only if the list includes `summarize`.

    Raises:
        InvalidArgument: A name is not that of a built-in strategy.
    """
    steps = [
        summarize_oldest(summarize) if name == "summarize" else _FACTORIES[name]()
        for name in strategy_names(text)
    ]
    return steps[0] if len(steps) == 1 else compose(*steps)
