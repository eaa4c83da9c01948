"""Model-based test: random calls from two stores, compared with an in-memory tree."""

import asyncio
import itertools
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.support.chats import (
    find_labels,
    make_assistant_message,
    make_labeled_text,
    make_system_message,
    make_tool_calls,
    make_tool_result,
    make_user_message,
)
from tests.support.reference_tree import (
    VISIBLE_STATES,
    Node,
    ReferenceThread,
    get_ids,
    get_leading_system_ids,
)
from tests.support.validator import find_violations
from threadstore import (
    Compactor,
    Conflict,
    ContextTooLarge,
    Message,
    NotFound,
    Store,
    clear_tool_results,
    compose,
    summarize_oldest,
)

BUDGET = 450
SELECTORS = st.integers(0, 1000)
MESSAGE_KIND = st.sampled_from(["user", "assistant", "tools", "user", "system"])
MESSAGE_KINDS = st.lists(MESSAGE_KIND, min_size=1, max_size=6)
OPTIONAL_MESSAGE_KINDS = st.lists(MESSAGE_KIND, max_size=3)
PATH_STATES = st.sampled_from([("inactive",), ("active",)])
_owner_counter = itertools.count()


def copy_message(message, **changes):
    return Message(**{name: getattr(message, name) for name in ("data", "id", "pinned", "fields")} | changes)


class ThreadStateMachine(RuleBasedStateMachine):
    def __init__(self, run, stores):
        super().__init__()
        owner = f"owner{next(_owner_counter)}"
        self.run, self.stores = run, [store.scoped(owner) for store in stores]
        strategy = compose(clear_tool_results(), summarize_oldest(self.summarize_labels))
        self.compactors = [Compactor(BUDGET, strategy), Compactor(BUDGET, strategy), Compactor(BUDGET)]
        self.counter, self.models, self.thread_id = itertools.count(), {}, "t"
        self.summarized_labels, self.summaries = [], []

    @property
    def thread(self):
        return self.stores[0].thread(self.thread_id)

    @property
    def model(self):
        return self.models[self.thread_id]

    async def summarize_labels(self, request):
        """Return the last six message labels, so a summary of a removed message is detectable."""
        self.summarized_labels += find_labels(request.messages)
        labels = find_labels([request.previous, request.messages])[-6:]
        return " ".join(f"<{label}>" for label in labels) or "nothing"

    def make_messages(self, kinds):
        messages = []
        for kind in kinds:
            label = f"w{next(self.counter)}"
            factories = {
                "user": make_user_message,
                "assistant": make_assistant_message,
                "system": make_system_message,
            }
            if kind == "tools":
                messages += [make_tool_calls(label), make_tool_result(label, make_labeled_text(label, 80))]
            else:
                messages.append(factories[kind](make_labeled_text(label, 4 if kind == "system" else 60)))
        return [Message(data, f"m{next(self.counter)}") for data in messages]

    def select_message(self, selector, states=("active",)):
        """Return a message in one of `states`, or else an active one, which is appended if there is none."""
        if not self.model.transcript:
            self.append_messages(["user"], True)
        ids = self.model.list_ids(*states) or self.model.list_ids("active")
        return self.model.nodes[ids[-1 - selector % len(ids)]].message

    def requires_ids(self, path):
        """Return True if `path` has only system messages, which without ids replace the transcript's."""
        return get_leading_system_ids(path) == get_ids(path) and path[-1] not in self.model.transcript

    def check_write(self, write):
        """Run `write`, which the model has already applied, and compare the revision."""
        result = self.run(write)
        assert result.revision == self.model.revision
        return result

    def check_raises(self, error_type, *calls):
        for call in calls:
            with pytest.raises(error_type):
                self.run(call)

    @initialize()
    def create_thread(self):
        self.models[self.thread_id] = ReferenceThread()
        self.append_messages(["system", *["user", "tools", "assistant"] * 2], True)
        self.create_branch(["assistant", "user", "assistant"], 1, VISIBLE_STATES, True)

    @rule(selector=SELECTORS)
    def switch_store_and_thread(self, selector):
        self.stores.reverse()
        self.thread_id = list(self.models)[selector % len(self.models)]

    @rule(kinds=MESSAGE_KINDS, with_ids=st.booleans())
    def append_messages(self, kinds, with_ids):
        messages = self.make_messages(kinds)
        ids = self.run(
            self.thread.append(*(message if with_ids else message.data for message in messages))
        ).ids
        messages = [copy_message(message, id=id) for message, id in zip(messages, ids, strict=True)]
        self.model.append(*messages)
        self.check_write(self.thread.append(*messages))  # An idempotent retry.

    @rule(
        selector=SELECTORS, state=st.sampled_from(["inactive", "hidden", "removed"]), is_changed=st.booleans()
    )
    def append_known_id(self, selector, state, is_changed):
        message = self.select_message(selector, [state])
        node = self.model.nodes[message.id]
        if is_changed:
            message = copy_message(message, data=self.make_messages(["user"])[0].data)
            if node.state == "active" or (node.state == "inactive" and node.is_explicit):
                self.check_raises(Conflict, self.thread.append(*self.make_messages(["user"]), message))
                return
        self.model.append(message)
        self.check_write(self.thread.append(message))

    @rule(kinds=OPTIONAL_MESSAGE_KINDS, selector=SELECTORS, states=PATH_STATES, activate=st.booleans())
    def create_branch(self, kinds, selector, states, activate):
        parent_id = None if selector % 10 == 9 else self.select_message(selector, states).id
        messages = self.make_messages(kinds)
        self.model.create_branch(messages, parent_id, activate)
        for _ in range(2):  # The second call is an idempotent retry.
            result = self.check_write(
                self.thread.create_branch(*messages, parent_id=parent_id, activate=activate)
            )
            assert result.ids == get_ids(messages)

    @rule(selector=SELECTORS, states=PATH_STATES)
    def switch_branch(self, selector, states):
        message_id = self.select_message(selector, states).id
        self.model.switch_branch(message_id)
        self.check_write(self.thread.switch_branch(message_id))
        if selector % 2 == 0:
            # Deactivate the whole path and return to it, so that the store chooses a child at every depth.
            first_id = self.model.transcript[0].id
            self.model.create_branch([], None, True)
            self.check_write(self.thread.create_branch(parent_id=None))
            self.model.switch_branch(first_id)
            self.check_write(self.thread.switch_branch(first_id))

    @rule(kinds=MESSAGE_KINDS, selector=SELECTORS, delete_count=st.integers(0, 3), destination=SELECTORS)
    def save_edited_transcript(self, kinds, selector, delete_count, destination):
        selected = self.select_message(selector)
        messages = list(self.model.transcript)
        index = messages.index(selected)
        messages[index : index + delete_count] = self.make_messages(kinds)
        if destination % 2:
            messages.insert(destination % len(messages), messages.pop(index - 1))
        messages[0] = copy_message(messages[0], fields={"rating": destination})
        self.model.save(messages)
        self.check_write(self.thread.save(messages))

    @rule(
        kinds=OPTIONAL_MESSAGE_KINDS,
        selector=SELECTORS,
        states=PATH_STATES,
        with_ids=st.booleans(),
        system_count=st.none() | st.integers(0, 2),
    )
    def save_path(self, kinds, selector, states, with_ids, system_count):
        """Save a stale history, or one that returns to a branch, with `system_count` new system messages."""
        path = self.model.get_path(self.select_message(selector, states).id)
        messages, with_ids = path + self.make_messages(kinds), with_ids or self.requires_ids(path)
        system_ids = get_leading_system_ids(messages)
        if system_count is not None:
            messages[: len(system_ids)] = self.make_messages(["system"] * system_count)
        result = self.run(self.thread.save([message if with_ids else message.data for message in messages]))
        for index, (message, message_id) in enumerate(zip(messages, result.ids, strict=True)):
            if with_ids or message.id in self.model.nodes:
                assert message_id == message.id
            else:
                assert message_id not in self.model.nodes
                messages[index] = copy_message(message, id=message_id)
        self.model.save(messages)
        assert result.revision == self.model.revision

    @rule(selector=SELECTORS)
    def check_rejected_calls(self, selector):
        message, thread = self.select_message(selector), self.thread
        loaded, stale_revision = self.run(thread.load()), self.model.revision
        self.append_messages(["user"], False)
        self.check_raises(
            Conflict,
            thread.save(loaded),
            thread.save([], expected_revision=stale_revision),
            thread.switch_branch(message.id, expected_revision=stale_revision),
            thread.create_branch(parent_id=message.id, expected_revision=stale_revision),
            thread.create_branch(message, parent_id=self.model.last_id),
        )
        for message_id in (
            "unknown",
            *self.model.list_ids("hidden")[:1],
            *self.model.list_ids("removed")[:1],
        ):
            self.check_raises(
                NotFound,
                thread.create_branch(*self.make_messages(["user"]), parent_id=message_id),
                thread.switch_branch(message_id),
                thread.list_siblings(message_id),
                thread.load(leaf_id=message_id),
            )
        for message_id in self.model.list_ids("inactive")[:1]:
            self.check_raises(
                NotFound, thread.pin(message_id), thread.remove(message_id), thread.rewind(message_id)
            )

    @rule(selector=SELECTORS)
    def edit_message(self, selector):
        message, [new_message] = self.select_message(selector), self.make_messages(["user"])
        self.model.replace(copy_message(message, data=new_message.data))
        self.check_write(self.thread.edit(message.id, new_message.data))
        self.check_match(message, "superseded")

    @rule(selector=SELECTORS)
    def toggle_pin(self, selector):
        message = self.select_message(selector)
        self.model.replace(copy_message(message, pinned=not message.pinned))
        self.check_write((self.thread.unpin if message.pinned else self.thread.pin)(message.id))

    @rule(selector=SELECTORS)
    def remove_message(self, selector):
        message = self.select_message(selector)
        self.model.remove(message.id)
        self.check_write(self.thread.remove(message.id))
        self.check_match(message, "superseded")

    @rule(selector=SELECTORS)
    def rewind_thread(self, selector):
        message = self.select_message(selector)
        self.model.rewind(message.id)
        self.check_write(self.thread.rewind(message.id))

    @rule(selector=SELECTORS)
    def restore_revision(self, selector):
        revision = self.model.revision - selector % len(self.model.transcripts)
        if self.check_revision(self.thread_id, revision):
            self.model.restore(revision)
            self.check_write(self.thread.restore(revision))
        else:
            self.check_raises(NotFound, self.thread.restore(revision))

    @rule(selector=SELECTORS, finish=st.booleans())
    def write_draft(self, selector, finish):
        [message] = self.make_messages(["assistant"])
        options = {"parent_id": self.select_message(selector, VISIBLE_STATES).id} if selector % 2 else {}
        parent_id = options.get("parent_id", self.model.last_id)
        self.run(self.thread.draft(message.id, message.data, **options))
        self.model.drafts[message.id] = Node(message, parent_id)
        if finish and options:
            self.model.create_branch([message], parent_id, False)
            self.check_write(self.thread.create_branch(message, parent_id=parent_id, activate=False))
        elif finish:
            self.model.append(message)
            self.check_write(self.thread.append(message))

    @rule(selector=SELECTORS, states=PATH_STATES)
    def fork_thread(self, selector, states):
        leaf_id, fork_id = self.select_message(selector, states).id, f"fork{next(self.counter)}"
        self.run(self.thread.fork(fork_id, at=leaf_id))
        self.models[fork_id] = ReferenceThread(forked_from=self.thread_id)
        self.models[fork_id].append(*self.model.get_path(leaf_id))
        self.thread_id = fork_id

    @rule(selector=SELECTORS, state=st.sampled_from(["active", "inactive", "hidden", "removed"]))
    def erase_message(self, selector, state):
        message = self.select_message(selector, [state])
        stale_transcript, affected_ids = self.model.transcript, [self.thread_id]
        for thread_id in affected_ids:
            affected_ids += [child for child, model in self.models.items() if model.forked_from == thread_id]
            self.models[thread_id].erase(message.id)
        self.summaries.clear()
        self.check_write(self.thread.erase(message.id))
        self.check_match(message, "erased")
        assert self.check_write(self.thread.append(message)).skipped_ids == [message.id]
        if message in stale_transcript:
            for history in (stale_transcript, [stale.data for stale in stale_transcript]):
                assert self.check_write(self.thread.save(history)).skipped_ids == [message.id]

    @rule(selector=SELECTORS, named_index=st.integers(0, 4), is_pruned=st.booleans())
    def erase_equal_content(self, selector, named_index, is_pruned):
        """Erase one of five equal messages: displaced, removed, on an explicit branch, and two active."""
        parent_id, [original] = self.select_message(selector, VISIBLE_STATES).id, self.make_messages(["user"])
        copies = [copy_message(original, id=f"m{next(self.counter)}") for _ in range(5)]
        displaced, removed, explicit, *active = copies
        self.append_messages(["assistant"], True)
        for ending in ([displaced], [removed, *active]):
            transcript = [message for message in self.model.transcript if message != displaced] + ending
            self.model.save(transcript)
            self.check_write(self.thread.save(transcript))
        self.model.remove(removed.id)
        self.check_write(self.thread.remove(removed.id))
        self.model.create_branch([explicit], parent_id, False)
        self.check_write(self.thread.create_branch(explicit, parent_id=parent_id, activate=False))
        if is_pruned:
            self.prune_store("versions")
        self.summaries.clear()
        # The other rules identify a message by its content, so each surviving copy is erased in turn.
        for message in copies[named_index:] + copies[:named_index]:
            if message.id in self.model.nodes:
                self.model.erase(message.id)
                self.check_write(self.thread.erase(message.id))
                self.check_branches(self.thread_id)
        assert self.check_write(self.thread.append(*copies)).skipped_ids == get_ids(copies)

    @rule()
    def delete_thread(self):
        stale_history = [message.data for message in self.model.transcript]
        has_opening = len(stale_history) - len(get_leading_system_ids(self.model.transcript)) >= 2
        assert self.run(self.thread.delete())
        if has_opening:
            self.check_raises(Conflict, self.thread.save(stale_history))
        for model in self.models.values():
            if model.forked_from == self.thread_id:
                model.forked_from = self.model.forked_from
        self.create_thread()

    @rule(target_name=st.sampled_from(["versions", "branches"]))
    def prune_store(self, target_name):
        self.run(self.stores[0].prune(**{f"{target_name}_older_than": timedelta(0)}))
        self.summaries.clear()
        for model in self.models.values():
            getattr(model, f"prune_{target_name}")()

    @rule(selector=SELECTORS, states=PATH_STATES, method_name=st.sampled_from(["context", "compact"]))
    def compact_path(self, selector, states, method_name):
        leaf_id = self.select_message(selector, states).id
        with suppress(ContextTooLarge):
            build_view = getattr(self.compactors[selector % 3], method_name)
            self.check_view(build_view(self.thread, leaf_id=leaf_id), self.model.get_path(leaf_id))

    @rule(selector=SELECTORS, state=st.sampled_from(["active", "inactive", "hidden", "removed"]))
    def search_labels(self, selector, state):
        message = self.select_message(selector, [state])
        state = self.model.nodes[message.id].state
        for label, include_branches in itertools.product(find_labels(message.data), (False, True)):
            is_found = state == "active" or (include_branches and state == "inactive")
            hits = self.run(self.thread.search(label, include_branches=include_branches))
            assert [(hit.message, hit.is_active) for hit in hits] == [(message, state == "active")] * is_found

    @rule(selector=SELECTORS, states=PATH_STATES, with_ids=st.booleans())
    def match_path(self, selector, states, with_ids):
        path = self.model.get_path(self.select_message(selector, states).id)
        [new_message], with_ids = self.make_messages(["user"]), with_ids or self.requires_ids(path)
        history = [message if with_ids else message.data for message in (*path, new_message)]
        expected = [
            ("current" if message in self.model.transcript else "inactive", message.id) for message in path
        ]
        expected.append(("new", new_message.id if with_ids else None))
        assert [
            (match.status, match.id) for match in self.run(self.thread.match_messages(history))
        ] == expected

    @rule()
    def verify_store(self):
        assert self.run(self.stores[0].verify()).problems == []

    def check_match(self, message, expected_status):
        [match] = self.run(self.thread.match_messages([message]))
        assert (match.status, match.id) == (expected_status, message.id)

    def check_revision(self, thread_id, revision):
        """Compare `load(at=revision)` with the model, and return False if the revision was pruned."""
        model = self.models[thread_id]
        try:
            transcript = self.run(self.stores[0].thread(thread_id).load(at=revision))
        except NotFound:
            assert revision in model.destroyed_revisions or revision < model.first_retained_revision
            return False
        assert revision not in model.destroyed_revisions
        assert transcript == model.transcripts[revision]
        return True

    def check_view(self, build_view, path):
        self.summarized_labels = []
        view = self.run(build_view)
        assert view.tokens <= BUDGET
        assert find_violations("openai_chat", view.messages) == []
        assert set(find_labels(view.messages)) <= set(find_labels([message.data for message in path]))
        for message in path:
            if message.pinned and message.data["role"] == "user":
                assert message.data in view.messages
        # A summary of an earlier path is valid for each path that extends it, also after a switch.
        for model, earlier_path, labels in self.summaries:
            if model is self.model and path[: len(earlier_path)] == earlier_path:
                assert labels.isdisjoint(self.summarized_labels)
        if self.summarized_labels:
            self.summaries.append((self.model, path, set(self.summarized_labels)))

    def check_branches(self, thread_id):
        """Compare the siblings of every inactive message, and the path to every inactive leaf."""
        thread, model = self.stores[1].thread(thread_id), self.models[thread_id]
        assert self.run(thread.load()) == model.transcript
        assert self.run(thread.revision()) == model.revision
        assert self.run(thread.list_branch_points()) == model.list_branch_points()
        leaf_ids = [id for id in model.list_ids("inactive") if not model.list_children(id)]
        assert set(get_ids(self.run(thread.list_leaves()))) == set(leaf_ids)
        for leaf_id in leaf_ids:
            assert self.run(thread.load(leaf_id=leaf_id)) == model.get_path(leaf_id)
        for message_id in model.list_ids("inactive"):
            if len(sibling_ids := model.list_sibling_ids(message_id)) > 1:
                assert get_ids(self.run(thread.list_siblings(message_id))) == sibling_ids

    @invariant()
    def check_store_matches_model(self):
        self.check_branches(self.thread_id)
        inactive_count = sum(len(model.list_ids("inactive")) for model in self.models.values())
        assert self.run(self.stores[1].stats()).inactive_messages == inactive_count
        thread = self.stores[1].thread(self.thread_id)
        assert {draft.id: (draft.data, draft.parent_id) for draft in self.run(thread.drafts())} == {
            draft_id: (node.message.data, node.parent_id) for draft_id, node in self.model.drafts.items()
        }
        try:
            self.check_view(self.compactors[next(self.counter) % 3].context(thread), self.model.transcript)
        except ContextTooLarge:
            assert any(
                message.pinned or message.data["role"] == "system" for message in self.model.transcript[1:]
            )

    def teardown(self):
        if sys.exception() is not None:
            return  # After a failed step, these checks would only hide its error.
        for thread_id, model in self.models.items():
            self.check_branches(thread_id)
            for revision in range(len(model.transcripts)):
                self.check_revision(thread_id, revision)
        self.verify_store()


def test_random_writes_and_compactions_match_reference_model(url):
    with asyncio.Runner() as runner:
        stores = [runner.run(Store(url).open()) for _ in range(2)]
        try:
            run_state_machine_as_test(
                lambda: ThreadStateMachine(runner.run, stores),
                # Shrinking a failure takes minutes, so the steps are reported as generated.
                settings=settings(max_examples=10, stateful_step_count=35, phases=[Phase.generate]),
            )
        finally:
            for store in stores:
                runner.run(store.close())
