"""Read a lossless export, and verify each thread before it is imported.

An archive is JSON Lines, with one record for each row that is not derived.
docs/guides/transfer.md specifies it.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Table

from threadstore.database import tables
from threadstore.database.tables.usage import usage_table
from threadstore.errors import InvalidArgument, InvalidMessage
from threadstore.messages.serialization import Json, compute_prefix_hash, format_prefix_hash
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.tree_integrity import TREE_TABLES, TreeChecker
from threadstore.storage.usage import COUNT_COLUMNS, MAX_CALL_TOKENS, UsageRecord
from threadstore.transfer.json_stream import JsonStream
from threadstore.transfer.records import (
    CHILD_RECORD_TYPES,
    MESSAGE_RECORD,
    METADATA_RECORD,
    THREAD_RECORD,
    RecordType,
)
from threadstore.transfer.staging import (
    MessageCallback,
    RowSpool,
    RowValues,
    SpooledIdSet,
    add_error_location,
)
from threadstore.validation import validate_identifier

FORMAT_NAME = "threadstore"
FORMAT_VERSION = 2
ARCHIVE_HEADER_PATTERN = re.compile(
    rf'\{{\s*(?:"(?:format_version|single_owner)"\s*:\s*\w+\s*,\s*)*"format"\s*:\s*"{FORMAT_NAME}"'
)
MESSAGE_TABLES = (tables.messages, tables.branches, tables.superseded, tables.drafts)
"""The tables in which a row is a version of a message."""
USAGE_RECORD = RecordType("usage", usage_table)

_MISSING_KEYS_BY_VERSION: dict[int, dict[str, Json]] = {
    1: {
        "thread": {"branched": 0},
        "draft": {"parent_id": None, "former_parents": None},
        "tombstone": {"parent_id": None, "fingerprint": None, "locations": None},
    },
    FORMAT_VERSION: {},
}
"""For each readable format version, the values of the keys that it lacks, by record type."""

_HEADER_BOUNDS = {
    "message": {"position": "last_position", "revision": "revision"},
    "branch": {
        "ordinal": "last_position",
        **dict.fromkeys(("revision", "last_active", "hidden_by"), "revision"),
    },
    "node": {"ordinal": "last_position"},
    "superseded": {"position": "last_position", "revision": "revision", "superseded_by": "revision"},
    "tombstone": {"revision": "erased"},
}
"""By record type and key, the field of the thread's header that the value must not exceed."""


class ArchivedMetadata(NamedTuple):
    """A metadata entry that belongs to an owner and to no thread."""

    location: str
    key: ThreadKey
    namespace: str
    entry_key: str
    version: str
    value: str


class ArchivedUsage(NamedTuple):
    """The usage of one model call, whose thread may be deleted."""

    key: ThreadKey
    record: UsageRecord


class ArchivedThread:
    """A thread's own row, and its rows in every child table."""

    def __init__(self, location: str, key: ThreadKey, row: RowValues) -> None:
        self.location = location
        self.key = key
        self.row = row
        self.header = ThreadHeader._make(
            row[THREAD_RECORD.column_names.index(name)] for name in ThreadHeader._fields
        )
        self.parent_id: str | None = row[THREAD_RECORD.column_names.index("forked_from")]
        self.child_rows: dict[RecordType, RowSpool] = {}

    def iterate_rows(self, table: Table) -> Iterator[dict[str, Any]]:
        """Yield the rows of a child table in primary key order, each as a dict by column name."""
        for record_type, rows in self.child_rows.items():
            if record_type.table is table:
                for row in rows:
                    yield dict(zip(record_type.column_names, row, strict=True))


def read_archive(
    stream: JsonStream, target_owner: str, on_message: MessageCallback
) -> Iterator[ArchivedThread | ArchivedMetadata | ArchivedUsage]:
    """Yield the verified contents of one or more concatenated archives.

    If `target_owner` is not empty, everything is assigned to that owner, and the input must contain a
    single owner. Otherwise each item keeps its exported owner.
    """
    source_owners = set()
    while stream.peek():
        missing_keys = _MISSING_KEYS_BY_VERSION[_read_archive_header(stream, target_owner)]
        while True:
            location, record = _read_record(stream, missing_keys)
            if record.get("type") == "finished":
                break
            with add_error_location(location):
                owner = record.get("owner")
                owner = "" if owner == "" else validate_identifier(owner, "The owner", InvalidMessage)
                if target_owner:
                    source_owners.add(owner)
                if len(source_owners) > 1:
                    raise _build_multiple_owners_error(location, target_owner)
                item = _parse_top_level_record(record, location, target_owner or owner)
            if isinstance(item, ArchivedThread):
                _read_child_records(stream, item, missing_keys, on_message)
            yield item


def _read_record(stream: JsonStream, missing_keys: dict[str, Json]) -> tuple[str, Json]:
    """Return the location and value of the next record, with the `missing_keys` of its type added."""
    location = stream.get_location()
    if not stream.peek():
        raise InvalidMessage(f"{location}: the export is truncated. Run `threadstore export` again.")
    record = stream.read_value()
    if not isinstance(record, dict):
        raise InvalidMessage(f"{location}: a record must be a JSON object, not {type(record).__name__}.")
    if defaults := missing_keys.get(str(record.get("type"))):
        record = defaults | record
    return location, record


def _read_archive_header(stream: JsonStream, target_owner: str) -> int:
    """Validate the first record of an archive, and return its format version."""
    location, header = _read_record(stream, {})
    if header.get("format") != FORMAT_NAME:
        raise InvalidMessage(f"{location}: unexpected data after the export's 'finished' record.")
    version = header.get("format_version")
    if type(version) is not int:
        raise InvalidMessage(f"{location}: format_version must be an integer, not {version!r:.20}.")
    if version not in _MISSING_KEYS_BY_VERSION:
        raise InvalidMessage(
            f"{location}: this export has format_version {version!r:.20}, and this "
            f"release reads versions 1 to {FORMAT_VERSION}. Upgrade threadstore."
        )
    if target_owner and header.get("single_owner") is not True:
        raise _build_multiple_owners_error(location, target_owner)
    return version


def _build_multiple_owners_error(location: str, target_owner: str) -> InvalidArgument:
    return InvalidArgument(
        f"{location}: this export contains several owners, so it cannot be imported as owner "
        f"{target_owner!r}. Import it without an owner, or export a single owner."
    )


def _parse_top_level_record(
    record: Json, location: str, owner: str
) -> ArchivedThread | ArchivedMetadata | ArchivedUsage:
    type_name = record.get("type")
    if type_name == METADATA_RECORD.name:
        key = ThreadKey(owner=owner, thread_id="")
        return ArchivedMetadata(location, key, *METADATA_RECORD.parse_record(record))
    if type_name == USAGE_RECORD.name:
        return _parse_usage_record(record, owner)
    if type_name != THREAD_RECORD.name:
        raise InvalidMessage(f"expected a thread, metadata or usage record, but 'type' is {type_name!r:.40}.")
    thread_id = validate_identifier(record.get("id"), "A thread id", InvalidMessage)
    # A new incarnation invalidates any header that a server cached before the thread was restored.
    record["incarnation"] = secrets.randbits(52) + 1
    key = ThreadKey(owner=owner, thread_id=thread_id)
    return ArchivedThread(location, key, THREAD_RECORD.parse_record(record))


def _parse_usage_record(record: Json, owner: str) -> ArchivedUsage:
    thread_id = record.get("thread")
    thread_id = "" if thread_id is None else validate_identifier(thread_id, "A thread id", InvalidMessage)
    usage = UsageRecord._make(USAGE_RECORD.parse_record(record))
    for name in COUNT_COLUMNS:
        if not 0 <= record[name] <= MAX_CALL_TOKENS:
            raise InvalidMessage(f"{name!r} must be from 0 to {MAX_CALL_TOKENS:,}, not {record[name]}.")
    return ArchivedUsage(ThreadKey(owner=owner, thread_id=thread_id), usage)


def _read_child_records(
    stream: JsonStream, thread: ArchivedThread, missing_keys: dict[str, Json], on_message: MessageCallback
) -> None:
    """Fill `thread.child_rows` up to the `end` record, and verify the rows against `thread.header`."""
    header, thread_id = thread.header, thread.key["thread_id"]
    message_ids = SpooledIdSet()
    last_primary_keys: dict[RecordType, list[Any]] = {}
    tree_locations: dict[tuple[str, str], str] = {}
    message_count = token_count = prefix_hash = 0
    while True:
        location, record = _read_record(stream, missing_keys)
        if record.get("type") == "end":
            break
        try:
            record_type = CHILD_RECORD_TYPES.get(str(record.get("type")))
            if record_type is None:
                raise InvalidMessage(
                    f"expected a child or end record of thread {thread_id!r}, "
                    f"but 'type' is {record.get('type')!r:.40}."
                )
            row = record_type.parse_record(record)
            primary_key = [row[index] for index in record_type.primary_key_indexes]
            is_message = record_type is MESSAGE_RECORD
            is_ordered = primary_key > last_primary_keys.get(record_type, [])
            if not is_ordered or (is_message and not message_ids.add(record["id"])):
                raise InvalidMessage(
                    f"the {record_type.name} record with primary key {primary_key} "
                    "is repeated or out of order."
                )
            _validate_bounds(record, header)
            if is_message:
                on_message()
                prefix_hash += compute_prefix_hash((record["version"],), message_count)
                message_count += 1
                token_count += record["tokens"]
        except InvalidMessage as error:
            raise InvalidMessage(f"{location}: {error}") from None
        if record["type"] in ("branch", "node") or (record["type"] == "superseded" and not record["body"]):
            tree_locations.setdefault((record["type"], record["id"]), location)
        if record_type not in last_primary_keys:
            thread.child_rows[record_type] = RowSpool()
        last_primary_keys[record_type] = primary_key
        thread.child_rows[record_type].append(row, sum([len(value) for value in row if type(value) is str]))

    _validate_tree(thread, tree_locations)
    record_count = sum(rows.row_count for rows in thread.child_rows.values())
    for name, expected, actual in (
        ("message_count", header.message_count, message_count),
        ("tokens", header.tokens, token_count),
        ("prefix_hash", header.prefix_hash, format_prefix_hash(prefix_hash)),
        ("records", record.get("records"), record_count),
    ):
        if actual != expected:
            raise InvalidMessage(
                f"{location}: thread {thread_id!r} declares {name} {expected!r:.40}, but its records give "
                f"{actual!r}. Records are missing or were modified."
            )


def _validate_bounds(record: Json, header: ThreadHeader) -> None:
    """Reject a parsed record that its thread's header does not account for."""
    type_name = record["type"]
    for name, header_field in _HEADER_BOUNDS.get(type_name, {}).items():
        if record[name] > (bound := getattr(header, header_field)):
            raise InvalidMessage(
                f"{type_name} {record['id']!r} has {name} {record[name]}, but its thread has "
                f"{header_field} {bound}."
            )
    if type_name == "branch" and not header.branched:
        raise InvalidMessage(f"{type_name} {record['id']!r} is in a thread that has branched 0.")


def _validate_tree(thread: ArchivedThread, locations: dict[tuple[str, str], str]) -> None:
    """Reject a corrupt tree. `locations` has the line of each of its records, by type and id."""
    thread_id, header = thread.key["thread_id"], thread.header
    if not 0 <= header.branched <= header.revision:
        raise InvalidMessage(
            f"{thread.location}: thread {thread_id!r} has branched {header.branched}, which must be from 0 "
            f"to its revision {header.revision}."
        )
    checker = TreeChecker()
    for table in TREE_TABLES if locations else (tables.superseded,):
        for row in thread.iterate_rows(table):
            checker.add_row(table, row)
    for kind, row_id, reason, _ in checker.list_violations():
        location = locations.get((kind, row_id), thread.location)
        raise InvalidMessage(f"{location}: {kind} {row_id!r} of thread {thread_id!r} is corrupt: {reason}.")
