"""The branch writes of `scripts/soak`, and their audit."""

from collections import defaultdict

from threadstore import Message

ROOT_ID = "-"
"""Stands for the parent id `None` in the log."""
BRANCH_OUTCOMES = ("branch", "inactive", "regenerate", "switch")


async def write_branch(thread, batch, id_prefix, rng):
    """Make one random branch write, and return `(outcome, target_id, result)`.

    `target_id` is the message that a switch named, or else the parent of `batch`.
    """
    outcome, target_id = rng.choice(BRANCH_OUTCOMES), None
    if (transcript := await thread.load()) and rng.random() < 0.95:
        target_id = rng.choice(await thread.list_siblings(rng.choice(transcript[-6:]).id)).id
    if rng.random() < 0.5:  # Without ids, no unique index would stop a duplicate.
        batch = [Message(data, f"{id_prefix}:{index}") for index, data in enumerate(batch)]

    if outcome == "switch" and target_id:
        result = await thread.switch_branch(target_id)
    elif outcome == "regenerate" and target_id:
        truncation = await thread.create_branch(parent_id=target_id)
        result = await thread.append(*batch, expected_revision=truncation.revision)
    else:
        outcome = "inactive" if outcome == "inactive" else "branch"
        result = await thread.create_branch(*batch, parent_id=target_id, activate=outcome == "branch")
    return outcome, target_id or ROOT_ID, result


async def load_tree(thread):
    """Return `(message, parent_id)` by message id, with each parent before its children."""
    nodes = {}
    for leaf_id in (None, *(leaf.id for leaf in await thread.list_leaves())):
        parent_id = ROOT_ID
        for message in await thread.load(leaf_id=leaf_id):
            nodes[message.id], parent_id = (message, parent_id), message.id
    return nodes


async def audit_tree(thread, entries, build_batch):
    """Yield the kind of each violation, and the write that it concerns. A write is `(task_id, sequence)`."""
    nodes_by_write = defaultdict(list)
    for message, parent_id in (await load_tree(thread)).values():
        task_id, sequence, _ = message.data["content"].split(" ", 2)
        nodes_by_write[task_id, int(sequence)].append((message, parent_id))

    for write, nodes in nodes_by_write.items():
        messages, parent_ids = zip(*nodes, strict=True)
        if len(messages) > len({message.data["content"] for message in messages}):
            yield "doubled", write
        elif [message.data for message in messages] != build_batch(*write):
            yield "torn", write
        elif list(parent_ids[1:]) != [message.id for message in messages[:-1]]:
            yield "wrong parent", write

    for entry in entries:
        write = entry.task_id, entry.sequence
        nodes = nodes_by_write.get(write)
        if entry.outcome not in BRANCH_OUTCOMES:
            if entry.outcome == "conflict" and nodes:
                yield "stored though refused", write
        elif entry.outcome != "switch" and not nodes:
            yield "lost", write
        elif nodes and nodes[0][1] != entry.target_id:
            yield "wrong parent", write
        else:
            active_ids = {message.id for message in await thread.load(at=entry.revision)}
            written_id = nodes[-1][0].id if nodes else entry.target_id
            if (written_id in active_ids) == (entry.outcome == "inactive"):
                yield "wrong path", write


async def inject_branch_fault(thread, entry, build_batch, fault):
    """Lose, duplicate or reattach the branch that `entry` acknowledged, leaving the hashes valid."""
    batch, parent_id = build_batch(entry.task_id, entry.sequence), entry.target_id
    if fault == "branch-duplicate":
        await thread.create_branch(*batch, parent_id=parent_id, activate=False)
    elif fault == "branch-parent":
        await thread.erase(parent_id)
    else:
        for message, _ in (await load_tree(thread)).values():
            if message.data in batch:
                await thread.erase(message.id)
