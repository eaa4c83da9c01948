"""Skipping the groups that need no repair gives the same view as repairing them."""

from random import Random

import pytest

from tests.support.histories import MESSAGE_BUILDERS, generate_history, make_request, make_rounds
from threadstore.compaction import repair
from threadstore.compaction.entries import EntryFactory, detect_message_format
from threadstore.compaction.pairing import scan_valid_groups
from threadstore.formats.registry import PLAIN_FORMAT
from threadstore.messages.serialization import encode_json


def decode_entries(history):
    rows = [(str(index), "", 1, False, encode_json(message)) for index, message in enumerate(history)]
    return EntryFactory().decode_rows(rows, 0, "t")


def describe_repair(entries):
    repaired = repair.repair_entries(entries, detect_message_format(entries, PLAIN_FORMAT), EntryFactory())
    return repaired._replace(entries=[(entry.index, entry.kind, entry.data) for entry in repaired.entries])


@pytest.mark.parametrize("format", MESSAGE_BUILDERS)
def test_scan_does_not_change_the_repaired_view(format, monkeypatch):
    entry_lists = []
    for random in map(Random, range(150)):
        history = [make_request(format, "go")]
        for _ in range(3):
            history += make_rounds(format, 1, random.randint(1, 3), result_token_count=2)
            history += [{"role": random.choice(["user", "assistant", "system"]), "content": "text"}]
        if random.random() < 0.1:
            history += [message.data for message in generate_history(format, random)]
        for _ in range(random.randint(0, 2)):
            message = history.pop(random.randrange(len(history)))
            for _ in range(random.randint(0, 2)):
                history.insert(random.randrange(len(history) + 1), message)
        entry_lists.append([entry for entry in decode_entries(history) if random.random() > 0.03])
    with_scan = list(map(describe_repair, entry_lists))
    monkeypatch.setattr(repair, "scan_valid_groups", lambda entries: (0, False))
    assert with_scan == list(map(describe_repair, entry_lists))


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses", "anthropic"])
def test_scan_accepts_complete_rounds_and_stops_at_a_missing_result(format):
    history = [make_request(format, "go"), *make_rounds(format, 3, calls_per_round=2)]
    last_round_offset = 1 + (len(history) - 1) // 3 * 2
    assert scan_valid_groups(decode_entries(history))[1]
    offset, is_valid = scan_valid_groups(decode_entries(history[:-1]))
    assert not is_valid
    assert offset >= last_round_offset
