"""The product-independent form of a conversation, and its conversion to staged rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from threadstore.database.tables import ROOT_ID
from threadstore.errors import InvalidMessage
from threadstore.messages.models import Message, validate_fields
from threadstore.messages.serialization import Json
from threadstore.storage.erasure.imported import SUMMARIES_FIELD
from threadstore.transfer.sources.values import omit_keys, parse_timestamp
from threadstore.transfer.staging import StagedConversation

HIDDEN_FIELD = "hidden"
"""The key of a message's or thread's fields that lists the originals of hidden messages."""
# The keys under which products store a summary of earlier messages, or the links in them.
_SUMMARY_KEYS = ("summary", "contextSummary", "safe_urls", "blocked_urls")


class ConvertedMessage(NamedTuple):
    data: Json
    original: Any
    """The part of the export that `data` was converted from."""


@dataclass(slots=True)
class SourceNode:
    """One message of an export."""

    id: str
    parent_id: str
    """`ROOT_ID` for a first message."""
    messages: list[ConvertedMessage]
    """Empty if the product hides the message. A reply that used tools becomes several messages."""
    original: Any = None
    """What to keep if `messages` is empty."""
    timestamp: Any = None
    is_summary: bool = False
    """True if `original` summarizes earlier messages."""


@dataclass(slots=True)
class SourceTree:
    """One conversation of an export."""

    id: Any
    nodes: list[SourceNode]
    """Siblings are in display order."""
    leaf_id: str = ROOT_ID
    """The last node of the active branch. By default, the path through the last child at each fork."""
    title: Any = None
    created_at: Any = None
    updated_at: Any = None
    original: Json = field(default_factory=dict)
    """The conversation's own keys, without its messages."""
    has_message_ids: bool = True


def stage_tree(tree: SourceTree, field_name: str, conversation: StagedConversation) -> None:
    """Add the messages of `tree` to `conversation`, with each original under `field_name` in its fields."""
    _reattach_orphans(tree)
    children = defaultdict(list)
    for node in tree.nodes:
        children[node.parent_id].append(node)
    ordered_nodes = list(_iterate_preorder(children))
    if len(ordered_nodes) < len(tree.nodes):
        reached_ids = {node.id for node in ordered_nodes}
        node_id = next(node.id for node in tree.nodes if node.id not in reached_ids)
        raise InvalidMessage(f"message {node_id!r:.80} or a message before it is its own ancestor.")
    active_ids = _find_active_ids(tree, ordered_nodes)
    created_us = parse_timestamp(tree.created_at)
    thread_fields = _build_fields(field_name, tree.original)

    staged: list[tuple[Message, str, bool]] = []
    last_messages: dict[str, Message | None] = {ROOT_ID: None}
    hidden_nodes: list[SourceNode] = []
    for node in ordered_nodes:
        parent = last_messages[node.parent_id]
        for index, (data, original) in enumerate(node.messages):
            message_us = parse_timestamp(node.timestamp) or (parent.created_us if parent else created_us)
            message_id = f"{node.id}/{index}" if index else node.id
            fields = _build_fields(field_name, original)
            # Reasoning precedes its reply, and must be erased with that reply.
            _move_hidden_nodes(hidden_nodes, fields)
            message = Message(data, message_id, fields=fields, created_us=message_us)
            staged.append((message, (parent and parent.id) or ROOT_ID, node.id in active_ids))
            parent = message
        last_messages[node.id] = parent
        if not node.messages and node.original is not None:
            hidden_nodes.append(node)
        if node.id not in children:
            _move_hidden_nodes(hidden_nodes, parent.fields if parent else thread_fields)

    for message, parent_id, is_active in staged:
        if tree.has_message_ids:
            conversation.add_tree_message(message, parent_id, is_active=is_active)
        else:
            message.id = None
            conversation.add_message(message, conversation.location)
    conversation.fields = validate_fields(thread_fields, "The conversation")
    conversation.set_title(tree.title)
    conversation.set_times(created_us, parse_timestamp(tree.updated_at))


def _split_summaries(original: Any) -> tuple[Any, Json]:
    """Return `original` without its `_SUMMARY_KEYS`, and their values, which an erase must delete."""
    summaries = {
        key: original[key] for key in _SUMMARY_KEYS if isinstance(original, dict) and original.get(key)
    }
    return omit_keys(original, *summaries) if summaries else original, summaries


def _build_fields(field_name: str, original: Any) -> Json:
    original, summaries = _split_summaries(original)
    return ({field_name: original} if original else {}) | (
        {SUMMARIES_FIELD: [summaries]} if summaries else {}
    )


def _move_hidden_nodes(nodes: list[SourceNode], fields: Json) -> None:
    """Add the originals of `nodes` to `fields`, and empty `nodes`."""
    for node in nodes:
        original, summaries = _split_summaries(node.original)
        fields.setdefault(SUMMARIES_FIELD if node.is_summary else HIDDEN_FIELD, []).append(original)
        if summaries:
            fields.setdefault(SUMMARIES_FIELD, []).append(summaries)
    nodes.clear()


def _reattach_orphans(tree: SourceTree) -> None:
    """Make each inactive message whose parent is missing a root. A gap in the active branch is an error."""
    parent_ids: dict[str, str] = {}
    for node in tree.nodes:
        if node.id == ROOT_ID or node.id in parent_ids:
            raise InvalidMessage(f"the message id {node.id!r:.80} is empty or repeated.")
        parent_ids[node.id] = node.parent_id
    orphans = [node for node in tree.nodes if node.parent_id and node.parent_id not in parent_ids]
    first_active_id = tree.leaf_id
    for _ in tree.nodes:  # Bounded, because the parents may form a cycle.
        if (parent_id := parent_ids.get(first_active_id)) not in parent_ids:
            break
        first_active_id = parent_id
    for node in orphans:
        if first_active_id in (node.id, ROOT_ID):
            raise InvalidMessage(f"the parent {node.parent_id!r:.80} of message {node.id!r:.80} is missing.")
        node.parent_id = ROOT_ID


def _iterate_preorder(children: dict[str, list[SourceNode]]) -> Iterator[SourceNode]:
    pending = children.get(ROOT_ID, [])[::-1]
    while pending:
        yield (node := pending.pop())
        pending += children.get(node.id, [])[::-1]


def _find_active_ids(tree: SourceTree, ordered_nodes: list[SourceNode]) -> set[str]:
    parent_ids = {node.id: node.parent_id for node in ordered_nodes}
    node_id = tree.leaf_id or next(reversed(parent_ids), ROOT_ID)
    if node_id != ROOT_ID and node_id not in parent_ids:
        raise InvalidMessage(f"its current message {node_id!r:.80} is missing.")
    active_ids = set()
    while node_id != ROOT_ID:
        active_ids.add(node_id)
        node_id = parent_ids[node_id]
    return active_ids
