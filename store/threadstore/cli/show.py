"""The `show` command: a thread's transcript, the path to any message, or the model's view."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    OwnerOption,
    ThreadIdArgument,
    open_store,
    require_thread,
)
from threadstore.cli.output import escape_line, format_cell, format_count, format_json, print_json, print_line
lazy from threadstore import Compactor, InvalidArgument, Message, Thread, passages, role_of

_MESSAGE_JSON_KEYS = ("id", "version", "created_at", "pinned", "unfinished", "fields", "data")
_VIEW_JSON_KEYS = ("messages", "tokens", "budget", "indexes", "transcript_messages", "transcript_tokens")


class _ShownMessage(NamedTuple):
    message: "Message"  # noqa: UP037  # `NamedTuple` evaluates annotations, which would resolve the import.
    sibling_ids: list[str] | None
    """The ids that share the message's parent, its own included, oldest first. None if they are not shown."""
    is_active: bool = True


async def show_thread(
    thread_id: ThreadIdArgument,
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    as_view: Annotated[
        bool, typer.Option("--view", help="Print the model's view, based on the last compaction.")
    ] = False,
    revision: Annotated[
        int | None, typer.Option("--at", metavar="REVISION", help="Print the transcript at this revision.")
    ] = None,
    leaf_id: Annotated[
        str | None,
        typer.Option("--leaf", metavar="MESSAGE_ID", help="Print the path to this message, on any branch."),
    ] = None,
    list_leaves: Annotated[
        bool, typer.Option("--leaves", help="Print the last message of each inactive branch.")
    ] = False,
    last_count: Annotated[
        int | None, typer.Option("--last", metavar="N", min=1, help="Print only the last N messages.")
    ] = None,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a thread's transcript, one of its branches, or the model's view."""
    if as_view and (revision is not None or last_count is not None):
        option = f"--last {last_count}" if revision is None else f"--at {revision}"
        raise InvalidArgument(f"--view prints the complete current view, so it cannot be used with {option}.")
    selectors = {
        "--view": as_view,
        f"--at {revision}": revision is not None,
        f"--leaf {leaf_id!r}": leaf_id is not None,
        "--leaves": list_leaves,
    }
    if len(given_options := [option for option, is_given in selectors.items() if is_given]) > 1:
        raise InvalidArgument(f"{given_options[0]} cannot be used with {given_options[1]}.")
    async with open_store(database_url, owner) as store:
        thread, _ = await require_thread(store, thread_id)
        if as_view:
            await _print_view(thread, as_json)
            return
        if list_leaves:
            messages = _iterate_leaves(thread, last_count)
        elif leaf_id is not None:
            messages = _iterate_path(thread, leaf_id, last_count)
        else:
            messages = _iterate_transcript(thread, revision, last_count)
        if as_json:
            await _print_json_array(messages)
        else:
            async for shown in messages:
                _print_stored_message(shown)


async def _iterate_transcript(
    thread: Thread, revision: int | None, last_count: int | None
) -> AsyncIterator[_ShownMessage]:
    """Yield the messages at `revision`, or the current messages and drafts if `revision` is None."""
    start = -last_count if last_count else None
    if revision is not None:
        # The tree is known only for the latest revision.
        for message in (await thread.load(revision))[start:]:
            yield _ShownMessage(message, None)
        return
    branch_points = await thread.list_branch_points()
    if last_count:
        for message in await thread.slice(start):
            yield _ShownMessage(message, branch_points.get(message.id or "", [message.id or ""]))
    else:
        async for message in thread.iterate():
            yield _ShownMessage(message, branch_points.get(message.id or "", [message.id or ""]))
    for message in await thread.drafts():
        yield _ShownMessage(message, None)


async def _iterate_path(thread: Thread, leaf_id: str, last_count: int | None) -> AsyncIterator[_ShownMessage]:
    """Yield the messages from the root to `leaf_id`, which may be on any branch."""
    path = await thread.load(leaf_id=leaf_id)
    active_ids = {message.id for message in await thread.slice(0, len(path))}
    branch_points = await thread.list_branch_points()
    for message in path[-last_count if last_count else None :]:
        message_id = message.id or ""
        if message_id in active_ids:
            yield _ShownMessage(message, branch_points.get(message_id, [message_id]))
        else:
            sibling_ids = [sibling.id or "" for sibling in await thread.list_siblings(message_id)]
            yield _ShownMessage(message, sibling_ids, is_active=False)


async def _iterate_leaves(thread: Thread, last_count: int | None) -> AsyncIterator[_ShownMessage]:
    for message in (await thread.list_leaves())[-last_count if last_count else None :]:
        yield _ShownMessage(message, None, is_active=False)


def _print_stored_message(shown: _ShownMessage) -> None:
    message, sibling_ids, is_active = shown
    sibling_label = None
    if sibling_ids and len(sibling_ids) > 1:
        other_ids = ", ".join(repr(other_id) for other_id in sibling_ids if other_id != message.id)
        sibling_label = f"{sibling_ids.index(message.id or '') + 1}/{len(sibling_ids)} (others: {other_ids})"
    _print_message(
        message.data,
        format_cell(message.created_at),
        message.id,
        "pinned" if message.pinned else None,
        "unfinished" if message.unfinished else None,
        None if is_active else "inactive",
        sibling_label,
    )


async def _print_json_array(messages: AsyncIterator[_ShownMessage]) -> None:
    """Stream `messages` as one JSON array, without holding them all in memory."""
    prefix = "["
    async for message, sibling_ids, is_active in messages:
        envelope = {**serialize_message(message), "sibling_ids": sibling_ids, "is_active": is_active}
        print(prefix + format_json(envelope), end="")
        prefix = ",\n"
    print("[]" if prefix == "[" else "]")


def serialize_message(message: Message) -> dict[str, Any]:
    return {key: getattr(message, key) for key in _MESSAGE_JSON_KEYS}


async def _print_view(thread: Thread, as_json: bool) -> None:
    view = await Compactor.last_view(thread)
    if as_json:
        print_json({key: getattr(view, key) for key in _VIEW_JSON_KEYS})
        return
    visibility = view.visibility()
    for data, index in zip(view.messages, view.indexes, strict=True):
        _print_message(data, "note from compaction" if index is None else visibility[index])
    budget_suffix = f", for a budget of {view.budget:,}" if view.budget else ""
    print_line(
        f"The view has {format_count(len(view.messages), 'message')} and {view.tokens:,} tokens"
        f"{budget_suffix}. The transcript has {view.transcript_messages:,} and {view.transcript_tokens:,}."
    )


def _print_message(data: dict[str, Any], *labels: str | None) -> None:
    """Print a header with the role and the non-empty `labels`, followed by the message's passages."""
    lines = ["  ".join(escape_line(label) for label in (role_of(data), *labels) if label)]
    for passage in passages(data):
        prefix = "" if passage.kind == "text" else f"[{f'{passage.kind} {passage.name}'.strip()}] "
        text = prefix + passage.text.replace("\r\n", "\n")
        # Indentation prevents message text from imitating the header of another message.
        lines.append("    " + text.replace("\n", "\n    "))
    print_line("\n".join(lines) + "\n")
