"""Keep the roles of a view alternating where a note, a cut or a repair would join two turns of one role.

Several chat templates, and Bedrock, reject two such turns, or a user message directly after a tool result.
A short bridge message of the other role separates them. Messages that are adjacent in the transcript are
never separated, so a transcript that needs no other change is passed on as it is. Bridges are derived
whenever a view is built, and are not stored in checkpoints.
"""

from collections.abc import Container, Iterable, Sequence

from threadstore.compaction.entries import EntryFactory, ViewEntry
from threadstore.formats.protocol import Format
from threadstore.messages import notes
from threadstore.messages.serialization import encode_json

_OTHER_ROLE = {"user": "assistant", "tool": "assistant", "assistant": "user"}


def insert_bridges(
    groups: Iterable[Sequence[ViewEntry]],
    message_format: Format,
    entry_factory: EntryFactory,
    *,
    preceding: Sequence[ViewEntry] = (),
    repeated_request_index: int | None = None,
    boundaries: Container[int | None] = (),
) -> list[ViewEntry]:
    """Return the entries of `groups` in one list, with a bridge before each group that needs one.

    Args:
        groups: The message groups. None is split.
        message_format: The format of the bridges.
        entry_factory: Counts the tokens of the bridges.
        preceding: The part of the view before `groups`.
        repeated_request_index: `Checkpoint.repeated_request_index`.
        boundaries: The indexes that follow messages which are in the view, but not in memory.
    """
    entries: list[ViewEntry] = []
    start = len(preceding)
    while start and preceding[start - 1].structure.role == "system":
        start -= 1
    # The role that must come next, and whether the view has differed from the transcript since then.
    expected_role, has_gap, next_index = None, False, None
    for entry in preceding[max(start - 1, 0) :]:
        if entry.structure.role == "system":
            has_gap |= entry.index != next_index
        else:
            expected_role, has_gap = _OTHER_ROLE.get(entry.structure.role), False
        next_index = _get_next_index(entry)

    for group in groups:
        first = group[0]
        role = first.structure.role
        if first.kind == "note" and expected_role is None and message_format.starts_with_user:
            expected_role = "user"
        if first.index != next_index or next_index is None or first.kind == "as text":
            has_gap = first.index not in boundaries
        if has_gap and expected_role is not None:
            if role == "system":
                needs_bridge = expected_role == "user" and message_format.system_follows_user
            else:
                is_repeated = role == "user" and first.index == repeated_request_index is not None
                if is_repeated:
                    # A tool result or a system message must still precede a reply.
                    is_repeated = (entries or preceding)[-1].structure.role == "user"
                needs_bridge = _OTHER_ROLE.get(role) == expected_role and not is_repeated
            if needs_bridge:
                bridge = _build_bridge(expected_role, first, message_format, entry_factory)
                # A registered format may write every note as a user message, which would separate nothing.
                if bridge.structure.role == expected_role:
                    entries.append(bridge)
                    expected_role = _OTHER_ROLE[expected_role]
        entries += group
        last = group[-1]
        next_index = _get_next_index(last)
        if last.structure.role != "system":
            expected_role, has_gap = _OTHER_ROLE.get(last.structure.role), False
    return entries


def _get_next_index(entry: ViewEntry) -> int | None:
    """Return the index of the message that follows `entry` in the transcript, if `entry` has its own role."""
    return None if entry.index is None or entry.kind == "as text" else entry.index + 1


def _build_bridge(
    role: str, following: ViewEntry, message_format: Format, entry_factory: EntryFactory
) -> ViewEntry:
    data = message_format.note(notes.BRIDGE, role, following.data)
    tokens = entry_factory.count_tokens_cached(encode_json(data), data)
    return entry_factory.create_entry(data, "note", tokens=tokens)
