"""Claude Code's session transcripts: JSON Lines with one record per content block, result or event."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from threadstore.database.tables import ROOT_ID
from threadstore.errors import InvalidMessage
from threadstore.messages.serialization import Json
from threadstore.transfer.sources.tree import ConvertedMessage, SourceNode, SourceTree
from threadstore.transfer.sources.values import (
    compile_element_pattern,
    get_objects,
    get_optional,
    get_required,
    get_role,
    omit_keys,
)

SUMMARY_PATTERN = re.compile(r'\{\s*"type"\s*:\s*"summary"')
"""Matches the records at the start of a file, whose `leafUuid` is usually in another session's file."""

_ROLES = {"user": "user", "assistant": "assistant"}
_HIDDEN_FLAGS = ("isMeta", "isCompactSummary", "isApiErrorMessage")
_TITLE_KEYS = {"custom-title": "customTitle", "ai-title": "aiTitle", "summary": "summary"}
"""The key that holds the title, by record type, from the highest priority to the lowest."""
_HIDDEN_ELEMENT = compile_element_pattern(
    "system-reminder", "command-message", "ide_opened_file", "ide_selection", "local-command-caveat"
)
_REMINDER_ELEMENT = compile_element_pattern("system-reminder")
_COMMAND_ELEMENT = compile_element_pattern(
    "command-name", "command-args", "local-command-std(?:out|err)", "bash-input", "bash-std(?:out|err)"
)
_COLOR_SEQUENCE = re.compile("\x1b\\[[0-9;]*+m")


def is_record(value: Json) -> bool:
    return "role" not in value and (
        ("type" in value and ("sessionId" in value or "leafUuid" in value))
        or value.get("type") == "file-history-snapshot"
    )


def group_sessions(records: list[Json]) -> dict[str, list[Json]]:
    """Return the records of each session or sub-agent that has messages, by thread id.

    A resumed session starts with records that have an earlier session's id, so connected records belong to
    the session of the last one.
    """
    root_ids: dict[str, str] = {}
    thread_ids: dict[str, str] = {}
    for record in records:
        if uuid := get_optional(record, "uuid", str):
            root_id = root_ids.setdefault(uuid, root_ids.get(_get_parent_id(record), uuid))
            thread_ids[root_id] = _get_thread_id(record)
    sessions = defaultdict(list)
    for record in records:
        uuid = record.get("uuid") or get_optional(record, "leafUuid", str)
        sessions[thread_ids[root_ids[uuid]] if uuid in root_ids else _get_thread_id(record)].append(record)
    return {
        thread_id: session
        for thread_id, session in sessions.items()
        if any(record.get("type") in ("user", "assistant") for record in session)
    }


def _get_thread_id(record: Json) -> str:
    session_id, agent_id = get_optional(record, "sessionId", str), get_optional(record, "agentId", str)
    return f"{session_id}/agent-{agent_id}" if agent_id and record.get("isSidechain") else session_id


def _get_parent_id(record: Json) -> str:
    # A compaction starts a new chain, whose logical parent is the last message before it.
    return get_optional(record, "parentUuid", str) or get_optional(record, "logicalParentUuid", str)


@dataclass(slots=True)
class _RecordGroup:
    """The records of one message: a reply's blocks, the results of a reply's calls, or a single record."""

    parent: _RecordGroup | None
    records: list[Json] = field(default_factory=list)
    results: _RecordGroup | None = None

    @property
    def id(self) -> str:
        return str(self.records[0]["uuid"])


def convert_session(thread_id: str, records: list[Json], *, has_unreadable_lines: bool) -> SourceTree:
    """Convert one value of `group_sessions` to Anthropic messages."""
    groups: dict[str, _RecordGroup] = {}
    replies: dict[str, _RecordGroup] = {}
    replies_by_call_id: dict[str, _RecordGroup] = {}
    previous = leaf = None
    for record in records:
        if record.get("type") in ("user", "assistant") and not record.get("uuid"):
            raise InvalidMessage(
                f"a record of type {record['type']!r} has no 'uuid', so it is in no known format."
            )
        if not (uuid := record.get("uuid")) or uuid in groups:
            continue
        parent_id = _get_parent_id(record)
        if parent_id and parent_id not in groups and has_unreadable_lines:
            raise InvalidMessage(f"the parent {parent_id!r:.80} of record {uuid!r:.80} is missing.")
        # Claude Code can name a parent that it never wrote to the file.
        group = _RecordGroup(groups.get(parent_id, previous) if parent_id else None)
        blocks = _get_blocks(record)
        if record.get("type") == "assistant":
            group = replies.setdefault(get_optional(record["message"], "id", str) or uuid, group)
            call_ids = [get_optional(block, "id", str) for block in blocks]
            replies_by_call_id |= dict.fromkeys(filter(None, call_ids), group)
        elif blocks and (reply := replies_by_call_id.pop(get_optional(blocks[0], "tool_use_id", str), None)):
            # The results of parallel calls are siblings in the file, but they are not alternatives.
            group = reply.results = reply.results or _RecordGroup(reply)
        group.records.append(record)
        previous = groups[uuid] = group
        if blocks and (leaf is None or not record.get("isSidechain") or leaf.records[0].get("isSidechain")):
            leaf = group
    return SourceTree(
        id=thread_id,
        nodes=[_convert_group(group) for uuid, group in groups.items() if uuid == group.id],
        leaf_id=(leaf.results or leaf).id if leaf else ROOT_ID,
        title=_find_title(records),
    )


def _find_title(records: list[Json]) -> Any:
    for record_type, key in _TITLE_KEYS.items():
        for record in reversed(records):
            if record.get("type") == record_type:
                return record.get(key)
    return None


def _get_blocks(record: Json) -> list[Json]:
    if record.get("type") not in ("user", "assistant"):
        return []
    message = get_required(record, "message", dict)
    content = message.get("content")
    return (
        [{"type": "text", "text": content}] if isinstance(content, str) else get_objects(message, "content")
    )


def _convert_group(group: _RecordGroup) -> SourceNode:
    first_record, parent = group.records[0], group.parent
    if parent and parent.results and parent.results is not group:
        parent = parent.results
    node = SourceNode(group.id, parent.id if parent else ROOT_ID, [], None, first_record.get("timestamp"))
    content, originals = [], []
    for record in group.records:
        blocks = _get_blocks(record)
        visible_blocks = [] if any(map(record.get, _HIDDEN_FLAGS)) else blocks
        if record.get("type") == "user":
            visible_blocks = list(map(_remove_markup, visible_blocks))
        visible_blocks = [block for block in visible_blocks if not _is_blank(block)]
        content += visible_blocks
        is_verbatim = blocks and visible_blocks == blocks
        originals.append(
            record | {"message": omit_keys(record["message"], "content")} if is_verbatim else record
        )
    if not content:
        node.original = originals[0] if len(originals) == 1 else originals
        node.is_summary = bool(first_record.get("isCompactSummary")) or (
            first_record.get("subtype") == "away_summary"
        )
        return node
    data: Json = {"role": get_role(first_record["message"], "role", _ROLES), "content": content}
    if isinstance(first_record["message"].get("content"), str) and len(group.records) == 1:
        data["content"] = content[0]["text"]
    node.messages.append(ConvertedMessage(data, originals))
    return node


def _is_blank(block: Json) -> bool:
    return block.get("type") == "text" and not get_optional(block, "text", str).strip()


def _remove_markup(block: Json) -> Json:
    """Return a user's block without the context that Claude Code added for the model."""
    if block.get("type") == "text":
        text = get_optional(block, "text", str)
        visible_text, command_count = _COMMAND_ELEMENT.subn(r"\g<body>", _HIDDEN_ELEMENT.sub("", text))
        if command_count:
            visible_text = _COLOR_SEQUENCE.sub("", visible_text)
        return block if visible_text == text else block | {"text": visible_text.strip()}
    if block.get("type") == "tool_result" and isinstance(output := block.get("content"), str):
        visible_output = _REMINDER_ELEMENT.sub("", output)
        return block if visible_output == output else block | {"content": visible_output.rstrip()}
    return block
