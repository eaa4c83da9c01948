"""The matcher reads only the branches that a history can follow, and matches as if it had read all."""

import random

from threadstore.storage import matching


def make_messages(texts):
    roles = {"S": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


async def test_diverging_history_reads_no_unrelated_branch(thread, monkeypatch):
    history = make_messages(["u1", "a1", "u2", "a2"])
    ids = (await thread.append(*history)).ids
    await thread.create_branch(*make_messages(["a-unrelated", "u3"]), parent_id=ids[0], activate=False)
    sibling = await thread.create_branch(*make_messages(["a-old", "u4"]), parent_id=ids[2], activate=False)
    read_ids, row_type = set(), matching._StoredRow
    monkeypatch.setattr(matching, "_StoredRow", lambda *values: read_ids.add(values[1]) or row_type(*values))
    matches = await thread.match_messages([*history[:3], *make_messages(["a-old", "u4"])])
    assert [match.id for match in matches] == [*ids[:3], *sibling.ids]
    assert read_ids == {*ids, *sibling.ids}


async def test_matches_equal_those_against_the_whole_tree(store, monkeypatch):
    async def read_all_rows(matcher, active_rows, system_count, common_count):
        # A history that extends the transcript is matched to it, even if a branch has equal content.
        is_extension = common_count == len(active_rows)
        rows = await read_reachable_rows(matcher, active_rows, system_count, common_count)
        return [] if is_extension and not rows else await matcher._read_rows(matching._SELECT_INACTIVE)

    read_reachable_rows = matching._Matcher._read_reachable_rows
    for seed in range(10):
        generator, thread, histories = random.Random(seed), store.thread(str(seed)), []
        for _ in range(12):
            transcript = await thread.load()
            ids = [message.id for message in transcript]
            messages = make_messages(generator.choices(["S1", "S2", "u1", "u2", "a1", "a2", "a3"], k=3))
            operation = generator.choice(["branch"] * 5 + ["edit", "remove", "rewind"])
            if operation == "branch" or not ids:
                await thread.create_branch(*messages, parent_id=generator.choice([None, *ids, *ids]))
            elif operation == "edit":
                await thread.edit(generator.choice(ids), messages[0])
            else:
                await getattr(thread, operation)(generator.choice(ids))
            histories.append([message.data for message in await thread.load()])
        for history in histories:
            matches = await thread.match_messages(history)
            with monkeypatch.context() as patch:
                patch.setattr(matching._Matcher, "_read_reachable_rows", read_all_rows)
                assert matches == await thread.match_messages(history), seed
