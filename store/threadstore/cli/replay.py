"""The `replay` command, which runs logged conversations through a compactor, turn by turn."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain, groupby
from typing import Annotated

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    OwnerOption,
    StrategyOption,
    exit_with_error,
    join_strategy_names,
    open_store,
)
from threadstore.cli.output import print_json, show_progress
from threadstore.cli.replay_report import ReplayedConversation, ReplayedTurn, ReplayReport, print_report
lazy from threadstore import (
    Compactor,
    Conflict,
    ContextTooLarge,
    CorruptData,
    InvalidArgument,
    Message,
    Store,
    SummaryRequest,
    Thread,
    estimate_tokens,
    named_strategy,
    passages,
    role_of,
)
lazy from threadstore.transfer.readers import read_conversations
lazy from threadstore.transfer.staging import StagedConversation

_EXCERPT_STRATEGY_KEY = "replay-excerpts"
"""Prevents a compactor with a real summarizer from reusing checkpoints that contain excerpts."""

_EXCERPT_HEADER = "[Stand-in summary: excerpts, written by no model]"


async def replay_conversations(
    file: Annotated[str, typer.Argument(help='JSON Lines of {"id", "messages"}, or - for standard input.')],
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="The token budget of a view.")] = 4000,
    strategy_names: StrategyOption = None,
    show_all_turns: Annotated[
        bool, typer.Option("--turns", help="List every turn of every conversation.")
    ] = False,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay logged conversations to compare budgets and strategies."""
    summarizer = _ExcerptSummarizer()
    strategy = named_strategy(join_strategy_names(strategy_names), summarizer.summarize)
    strategy_key = _EXCERPT_STRATEGY_KEY if strategy.summarizes else None
    compactor = Compactor(max_tokens, strategy, strategy_key=strategy_key)
    conversations = read_conversations(file)
    # Read before opening the store, so that a wrong file creates no database.
    first_conversation = next(conversations, None)
    if first_conversation is None:
        raise InvalidArgument(f"There are no conversations in {file!r}.")
    results: list[ReplayedConversation] = []
    conflicts: list[str] = []
    message_count = 0
    async with open_store(database_url, owner, create=True) as store, AsyncExitStack() as stack:
        open_memory_store = partial(stack.enter_async_context, Store("sqlite:///:memory:"))
        with show_progress("Replaying") as update_progress:
            for conversation in chain([first_conversation], conversations):
                try:
                    thread = store.thread(conversation.id)
                    result = await _replay_conversation(conversation, thread, compactor, open_memory_store)
                except Conflict as conflict:
                    conflicts.append(str(conflict))
                else:
                    results.append(result)
                    message_count += result.messages
                update_progress(len(results), message_count)
    report = ReplayReport(
        max_tokens=max_tokens,
        strategy=strategy.name,
        conversations=results,
        summarizer_calls=summarizer.call_count,
        summarizer_tokens=summarizer.prompt_tokens,
    )
    if as_json:
        print_json(report)
    elif results:
        print_report(report, show_all_turns=show_all_turns)
    if conflicts:
        exit_with_error(*conflicts)


async def _replay_conversation(
    conversation: StagedConversation,
    thread: Thread,
    compactor: Compactor,
    open_memory_store: Callable[[], Awaitable[Store]],
) -> ReplayedConversation:
    """Replay `conversation` into `thread`. Raise `Conflict` unless the thread is empty or a prefix of it."""
    messages = list(conversation.iterate_messages())
    stored_versions = [message.version for message in await thread.load()]
    stored_count = len(stored_versions)
    is_prefix = stored_versions == [message.version for message in messages[:stored_count]]
    if not is_prefix or (stored_count < len(messages) and await _may_have_left_transcript(thread, messages)):
        raise Conflict(
            f"{conversation.location}: thread {thread.id!r} already holds other messages, so it was not "
            "modified or replayed. Use another --db or --owner."
        )
    if stored_count:
        # Rewinding the thread would accumulate history, and deleting it would lose its other data.
        temporary_thread = (await open_memory_store()).thread(thread.id)
        turns = await _replay_turns(messages, temporary_thread, compactor)
        await temporary_thread.delete()
        await thread.append(*messages[stored_count:])
    else:
        turns = await _replay_turns(messages, thread, compactor)
    if [message.data for message in await thread.load()] != [message.data for message in messages]:
        raise CorruptData(
            f"After the replay, thread {thread.id!r} differs from its source at {conversation.location}."
        )
    return ReplayedConversation(
        id=thread.id, messages=len(messages), tokens=conversation.token_count, turns=turns
    )


async def _may_have_left_transcript(thread: Thread, messages: list[Message]) -> bool:
    """Return True if some of `messages` are inactive or may have been erased, so must not be appended."""
    if not await thread.revision():
        return False
    if any(revision.erased for revision in await thread.log(100_000)):
        return True
    return any(match.status in ("inactive", "erased") for match in await thread.match_messages(messages))


async def _replay_turns(messages: list[Message], thread: Thread, compactor: Compactor) -> list[ReplayedTurn]:
    """Append `messages` to `thread`, and build a view wherever a server would call the model."""
    turns: list[ReplayedTurn] = []
    message_count = 0
    # Some formats represent one reply as several consecutive messages.
    for is_reply, group in groupby(messages, lambda message: role_of(message.data) == "assistant"):
        message_count += len((await thread.append(*group)).ids)
        if is_reply:
            continue
        try:
            view, required_tokens = await compactor.context(thread), None
        except ContextTooLarge as error:
            view = await compactor.peek(thread)
            required_tokens = error.tokens or view.tokens
        turns.append(
            ReplayedTurn(
                turn=len(turns) + 1,
                transcript_messages=message_count,
                transcript_tokens=view.transcript_tokens,
                view_messages=len(view.messages),
                view_tokens=view.tokens,
                compacted_from=view.compaction.tokens_before if view.compaction else None,
                from_checkpoint=view.from_checkpoint and required_tokens is None,
                needs=required_tokens,
            )
        )
    return turns


class _ExcerptSummarizer:
    """A stub summarizer that returns excerpts, and counts the calls and tokens that a model would receive."""

    def __init__(self) -> None:
        self.call_count = 0
        self.prompt_tokens = 0

    async def summarize(self, request: SummaryRequest) -> str:
        """Return one line per message, keeping the newest lines that fit in `request.max_tokens`."""
        self.call_count += 1
        self.prompt_tokens += _estimate_text_tokens(request.prompt)
        lines = (request.previous or "").splitlines()[1:]  # The first line is the header.
        for message in request.messages:
            text = " ".join(f"{passage.name} {passage.text[:200]}" for passage in passages(message))
            lines.append(f"{role_of(message)}: {' '.join(text.split())[:100]}")
        remaining_tokens = request.max_tokens - _estimate_text_tokens(_EXCERPT_HEADER)
        retained_lines = []
        for line in reversed(lines):
            remaining_tokens -= _estimate_text_tokens(line)
            if remaining_tokens < 0:
                break
            retained_lines.append(line)
        return "\n".join([_EXCERPT_HEADER, *reversed(retained_lines)])


def _estimate_text_tokens(text: str) -> int:
    return estimate_tokens({"role": "user", "content": text})
