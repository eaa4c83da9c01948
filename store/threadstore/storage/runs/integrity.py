"""The checks that `verify` applies to a thread's runs and their events."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, get_args

from threadstore.database.protocol import Transaction
from threadstore.database.tables.runs import run_events, runs
from threadstore.messages.serialization import decode_json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.reads import scan_rows
from threadstore.storage.runs.replies import decode_partial_reply
from threadstore.storage.runs.rows import ACTIVE_STATUSES, RunStatus

_STATUSES = get_args(RunStatus.__value__)
_DECODERS: dict[str, tuple[Callable[[str], Any], type]] = {
    "input_ids": (decode_json, list),
    "fields": (decode_json, dict),
    "partial_reply": (decode_partial_reply, list),
}


async def find_run_problems(
    transaction: Transaction, thread_key: ThreadKey, *, thread_exists: bool
) -> AsyncIterator[tuple[str | None, str]]:
    """Yield the run id, if there is one, and the description of each problem."""
    event_counts: dict[str, int] = {}
    corrupt_tokens = set()
    async for row in scan_rows(transaction, run_events, thread_key):
        token = row["token"]
        lines = row["data"].split("\n") if type(row["data"]) is str else []
        event_counts[token] = event_counts.get(token, 0) + len(lines)
        is_decodable = all(_is_decodable(line, decode_json, object) for line in lines)
        if event_counts[token] != row["end_sequence"] or not is_decodable:
            corrupt_tokens.add(token)
    async for row in scan_rows(transaction, runs, thread_key):
        if not thread_exists:
            yield row["id"], "its thread does not exist"
        event_count = event_counts.pop(row["token"], 0)
        if row["token"] in corrupt_tokens:
            yield row["id"], "its events have a gap, or cannot be decoded"
        elif row["status"] not in ACTIVE_STATUSES:
            expected_count = 0 if row["events_expire_at"] is None else row["event_count"]
            if event_count != expected_count:
                yield row["id"], f"it has {event_count} stored events instead of {expected_count!r:.40}"
        for reason in _check_run(row):
            yield row["id"], reason
    for event_count in event_counts.values():
        yield None, f"{event_count} events belong to no run"


def _check_run(row: dict[str, Any]) -> Iterator[str]:
    if row["status"] not in _STATUSES:
        yield f"its status {row['status']!r:.40} is unknown"
    elif (row["status"] in ACTIVE_STATUSES) != (type(row["lease_expires_at"]) is int):
        yield f"its status is {row['status']!r}, but lease_expires_at is {row['lease_expires_at']!r:.40}"
    for name, (decode, expected_type) in _DECODERS.items():
        if row[name] is not None and not _is_decodable(row[name], decode, expected_type):
            yield f"its {name} cannot be decoded"


def _is_decodable(text: Any, decode: Callable[[str], Any], expected_type: type) -> bool:
    try:
        return type(text) is str and isinstance(decode(text), expected_type)
    except ValueError, TypeError, RecursionError:
        return False
