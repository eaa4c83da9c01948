"""An in-memory thread with the behavior that docs/guides/branches.md and docs/guides/erasure.md specify.

It shares no logic with the store, so that the state machine test can compare the two.
"""

import itertools
from dataclasses import dataclass

from threadstore import Message

VISIBLE_STATES = ("active", "inactive")


@dataclass
class Node:
    message: Message
    parent_id: str | None = None
    state: str = "inactive"
    """`active`, `inactive`, `hidden` (below a rewound message) or `removed`."""
    is_explicit: bool = False
    """True once `create_branch` or `switch_branch` has written or displaced the message."""
    deactivated_revision: int = 0
    hidden_revision: int = 0
    former_parents: tuple[tuple[int, str], ...] = ()
    """The revision and id of each parent that was removed while the message was not active."""


def get_ids(messages):
    return [message.id for message in messages]


def is_system_message(message):
    return message.data["role"] == "system"


def get_leading_system_ids(messages):
    return get_ids(itertools.takewhile(is_system_message, messages))


class ReferenceThread:
    """The expected state of one thread. `nodes` is in the order of creation, which orders siblings."""

    def __init__(self, forked_from=None):
        self.forked_from = forked_from
        self.nodes, self.drafts, self.erased_ids = {}, {}, set()
        self.transcripts = [[]]
        """The transcript at each revision."""
        self.destroyed_revisions = set()
        """Revisions that lost a message to a prune, and must raise `NotFound`."""
        self.last_rewrite_revision = self.first_retained_revision = 0
        """Revisions before `first_retained_revision` have expired, and may raise `NotFound`."""

    @property
    def transcript(self):
        return self.transcripts[-1]

    @property
    def revision(self):
        return len(self.transcripts) - 1

    @property
    def last_id(self):
        return self.transcript[-1].id if self.transcript else None

    def list_ids(self, *states):
        return [message_id for message_id, node in self.nodes.items() if node.state in states]

    def list_children(self, parent_id, states=VISIBLE_STATES):
        return [node for node in self.nodes.values() if node.parent_id == parent_id and node.state in states]

    def list_sibling_ids(self, message_id):
        return [node.message.id for node in self.list_children(self.nodes[message_id].parent_id)]

    def list_branch_points(self):
        siblings = {message.id: self.list_sibling_ids(message.id) for message in self.transcript}
        return {message_id: ids for message_id, ids in siblings.items() if len(ids) > 1}

    def get_path(self, leaf_id):
        path = []
        while leaf_id is not None:
            path.append(self.nodes[leaf_id].message)
            leaf_id = self.nodes[leaf_id].parent_id
        return path[::-1]

    def _commit(self, transcript, *, has_changed_branches=False):
        parent_id = None
        for message in transcript:
            node = self.nodes.setdefault(message.id, Node(message))
            node.message, node.parent_id, node.state = message, parent_id, "active"
            node.former_parents = ()
            parent_id = message.id
            self.drafts.pop(message.id, None)
        if has_changed_branches or transcript[: len(self.transcript)] != self.transcript:
            self.last_rewrite_revision = self.revision + 1
        if has_changed_branches or transcript != self.transcript:
            self.transcripts.append(list(transcript))

    def _deactivate(self, message_id):
        node = self.nodes[message_id]
        node.state, node.deactivated_revision = "inactive", self.revision + 1

    def _activate_path(self, leaf_id):
        path = self.get_path(leaf_id)
        for message_id in set(get_ids(self.transcript)) - set(get_ids(path)):
            self._deactivate(message_id)
            self.nodes[message_id].is_explicit = True
        self._commit(path)

    def append(self, *messages):
        """Append those of `messages` that are not active, erased or on an explicit branch."""
        ignored_ids = {*self.erased_ids, *self.list_ids("active")}
        ignored_ids.update(id for id in self.list_ids("inactive") if self.nodes[id].is_explicit)
        self._commit(self.transcript + [message for message in messages if message.id not in ignored_ids])

    def create_branch(self, messages, parent_id, activate):
        for message in messages:
            self.nodes[message.id], parent_id = Node(message, parent_id, is_explicit=True), message.id
            self.drafts.pop(message.id, None)
        if activate:
            self._activate_path(parent_id)
        else:
            self._commit(self.transcript, has_changed_branches=bool(messages))

    def switch_branch(self, message_id):
        while children := self.list_children(message_id):
            # Of the children that were never active, `max` takes the newest.
            latest = max(children[::-1], key=lambda node: (node.state == "active", node.deactivated_revision))
            message_id = latest.message.id
        self._activate_path(message_id)

    def _reattach_children(self, new_parent_ids):
        for node in (*self.nodes.values(), *self.drafts.values()):
            node.parent_id = new_parent_ids.get(node.parent_id, node.parent_id)

    def _find_branch_start(self, messages):
        """Return the index of the first message that a save displaces, and if it shares system messages."""
        old_ids, new_ids = get_ids(self.transcript), get_ids(messages)
        system_count = len(get_leading_system_ids(self.transcript))
        kept_count = max((index + 1 for index, id in enumerate(old_ids) if id in new_ids), default=0)
        known_ids = [id for id in new_ids if id in self.list_ids(*VISIBLE_STATES)]
        if not known_ids or known_ids[-1] in old_ids:
            return max(kept_count, system_count), True
        # The save returns to a branch, which may have other leading system messages than the transcript.
        path_ids = get_ids(self.get_path(known_ids[-1]))
        shared_count = len(set(path_ids) & set(old_ids))
        starts_with_system = path_ids[shared_count] in get_leading_system_ids(messages)
        return max(kept_count, shared_count), shared_count >= system_count and not starts_with_system

    def save(self, messages, *, revealed_after=None):
        """Make `messages` the transcript. `restore` also reveals what was hidden after `revealed_after`."""
        old_ids, new_ids = get_ids(self.transcript), get_ids(messages)
        branch_start, shares_system_messages = self._find_branch_start(messages)
        for message_id in old_ids[branch_start:]:
            self._deactivate(message_id)

        # The children of a removed message stay siblings of the next message that is kept.
        kept_ids = [message_id for message_id in old_ids if message_id in new_ids]
        new_parent_ids, destination_id = {}, kept_ids[-1] if kept_ids else None
        for message_id in reversed(old_ids[:branch_start]):
            if message_id in new_ids:
                destination_id = [None, *new_ids][new_ids.index(message_id)]
            else:
                self.nodes[message_id].state, new_parent_ids[message_id] = "removed", destination_id
        removed_ids = set(new_parent_ids)
        # A save that only appends moves no branch, like `append`.
        if shares_system_messages and messages[: len(old_ids)] != self.transcript:
            old_root_id, new_root_id = (
                [None, *get_leading_system_ids(path)][-1] for path in (self.transcript, messages)
            )
            removed_ids.discard(old_root_id)
            if old_root_id in new_parent_ids:
                new_parent_ids[old_root_id] = new_root_id
            for node in (*self.nodes.values(), *self.drafts.values()):
                if node.parent_id == old_root_id and not is_system_message(node.message):
                    node.parent_id = new_root_id
        self._record_former_parents(removed_ids)
        self._reattach_children(new_parent_ids)

        revision = self.revision
        self._commit(messages)
        if revealed_after is not None:
            self._restore_parents(self.drafts.values(), revealed_after)
            inactive_nodes = map(self.nodes.get, self.list_ids("inactive", "hidden"))
            change_count = self._restore_parents(inactive_nodes, revealed_after)
            change_count += self._reveal_branches(revealed_after)
            if change_count and revision == self.revision:
                self._commit(messages, has_changed_branches=True)

    def _record_former_parents(self, removed_ids):
        for node in (*self.nodes.values(), *self.drafts.values()):
            if node.parent_id in removed_ids:
                node.former_parents += ((self.revision + 1, node.parent_id),)

    def _restore_parents(self, nodes, revision):
        active_ids, moved_count = self.list_ids("active"), 0
        for node in nodes:
            for index, (removal_revision, parent_id) in enumerate(node.former_parents):
                if removal_revision > revision and parent_id in active_ids:
                    if parent_id != node.parent_id:
                        node.parent_id, node.former_parents = parent_id, node.former_parents[:index]
                        moved_count += 1
                    break
        return moved_count

    def _reveal_branches(self, revision):
        pending_ids, revealed_count = [None, *self.list_ids(*VISIBLE_STATES)], 0
        while pending_ids:
            for node in self.list_children(pending_ids.pop(), ["hidden"]):
                if node.hidden_revision > revision:
                    node.state, revealed_count = "inactive", revealed_count + 1
                    pending_ids.append(node.message.id)
        return revealed_count

    def restore(self, revision):
        self.save(self.transcripts[revision], revealed_after=revision)

    def replace(self, replacement):
        self._commit([replacement if stored.id == replacement.id else stored for stored in self.transcript])

    def remove(self, message_id):
        self._record_former_parents({message_id})
        self._reattach_children({message_id: self.nodes[message_id].parent_id})
        self.nodes[message_id].state = "removed"
        self._commit([message for message in self.transcript if message.id != message_id])

    def rewind(self, message_id):
        path = self.get_path(message_id)
        pending_ids = get_ids(self.transcript[len(path) :])
        for removed_id in pending_ids:
            self.nodes[removed_id].state = "removed"
        while pending_ids:
            for node in self.list_children(pending_ids.pop(), ["inactive"]):
                node.state, node.hidden_revision = "hidden", self.revision + 1
                pending_ids.append(node.message.id)
        self._commit(path)

    def erase(self, message_id):
        if message_id not in self.nodes:
            return
        data = self.nodes[message_id].message.data
        erased_ids = {message_id} | {
            id
            for id, node in self.nodes.items()
            if node.message.data == data
            and (node.state == "removed" or (node.state != "active" and not node.is_explicit))
        }
        for erased_id in erased_ids:
            self._reattach_children({erased_id: self.nodes.pop(erased_id).parent_id})
        self.erased_ids |= erased_ids
        self.transcripts = [
            [message for message in transcript if message.id not in erased_ids]
            for transcript in [*self.transcripts, self.transcript]
        ]

    def prune_versions(self):
        surviving_ids = set(self.list_ids("active"))
        for message_id in self.list_ids("inactive"):
            if self.nodes[message_id].is_explicit:
                surviving_ids.update(get_ids(self.get_path(message_id)))
        self._destroy_messages(self.nodes.keys() - surviving_ids)
        self.first_retained_revision = self.last_rewrite_revision
        for revision, transcript in enumerate(self.transcripts):
            if revision not in self.destroyed_revisions and any(
                message.data != self.nodes[message.id].message.data for message in transcript
            ):
                self.destroyed_revisions.add(revision)

    def prune_branches(self):
        self._destroy_messages(set(self.list_ids("inactive", "hidden")))

    def _destroy_messages(self, message_ids):
        for message_id in message_ids:
            del self.nodes[message_id]
        self.destroyed_revisions.update(
            revision
            for revision, transcript in enumerate(self.transcripts)
            if not message_ids.isdisjoint(get_ids(transcript))
        )
