"""The record types of a lossless export: one for each table that is not derived, keyed by column names."""

import reprlib
from collections.abc import Callable
from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Table

from threadstore.database import tables
from threadstore.errors import CorruptData, InvalidMessage
from threadstore.messages.models import validate_fields
from threadstore.messages.serialization import MAX_DEPTH, Json, compute_version, decode_json, encode_json
from threadstore.transfer.staging import KEY_COLUMN_COUNT, RowValues
from threadstore.validation import MAX_INT64, validate_identifier

_JSON_COLUMNS = ("body", "fields", "value")

type _ColumnParser = Callable[[Any, str], Any]
"""Takes a record's value and its column name, validates the value, and returns it in its stored form."""


def _parse_integer(value: Any, name: str) -> int:
    if type(value) is not int or not -(2**62) < value < 2**62:
        raise InvalidMessage(f"{name!r} must be an integer within 62 bits, not {reprlib.repr(value)}.")
    return value


def _parse_tombstone_position(value: Any, name: str) -> int:
    # `save` puts a tombstone that precedes every message at the lowest position.
    return value if type(value) is int and value == -MAX_INT64 else _parse_integer(value, name)


def _parse_timestamp(value: Any, name: str) -> int:
    if not 0 <= _parse_integer(value, name) < 2**57:
        raise InvalidMessage(f"{name!r} must be microseconds since 1970, from 0 to 2**57 - 1, not {value}.")
    return int(value)


def _parse_boolean(value: Any, name: str) -> bool:
    if type(value) is not bool:
        raise InvalidMessage(f"{name!r} must be true or false, not {reprlib.repr(value)}.")
    return value


def _parse_text(value: Any, name: str) -> str:
    if type(value) is not str:
        raise InvalidMessage(f"{name!r} must be a string, not {type(value).__name__}.")
    if "\0" in value or value.encode(errors="replace").decode() != value:
        raise InvalidMessage(f"{name!r} must be a string without NUL characters or lone surrogates.")
    return value


def _parse_identifier(value: Any, name: str) -> str:
    return validate_identifier(value, f"The {name}", InvalidMessage)


def _parse_body(value: Any, name: str) -> str:
    if value is None:
        return ""
    if type(value) is not dict:
        raise InvalidMessage(f"{name!r} must be a JSON object, not {type(value).__name__}.")
    return encode_json(value)


_PARSERS_BY_COLUMN: dict[str, _ColumnParser] = {
    "body": _parse_body,
    "fields": lambda value, _: validate_fields(value, "The record"),
    "value": lambda value, _: encode_json(value),
    "parent_id": lambda value, name: value if value == tables.ROOT_ID else _parse_identifier(value, name),
    **dict.fromkeys(("id", "namespace", "key", "forked_from", "ancestor_id"), _parse_identifier),
}


def _get_column_parser(column: Column[Any]) -> _ColumnParser:
    if column is tables.tombstones.c.position:
        return _parse_tombstone_position
    if isinstance(column.type, BigInteger):
        return _parse_timestamp if column.name.endswith("_at") else _parse_integer
    if isinstance(column.type, Boolean):
        return _parse_boolean
    return _PARSERS_BY_COLUMN.get(column.name, _parse_text)


class RecordType:
    """Converts between one table's rows, without the thread key columns, and archive records."""

    def __init__(self, name: str, table: Table) -> None:
        self.name = name
        self.table = table
        self.columns = [
            column for column in table.c[KEY_COLUMN_COUNT:] if column.name not in tables.DERIVED_COLUMNS
        ]
        self.column_names = [column.key for column in self.columns]
        self.primary_key_indexes = [index for index, column in enumerate(self.columns) if column.primary_key]
        self._parsers = [(column.key, _get_column_parser(column), column.nullable) for column in self.columns]
        self._json_columns = [name for name in self.column_names if name in _JSON_COLUMNS]
        self._versioned_column = next((name for name in self._json_columns if name != "fields"), None)
        """The column whose content hash is the row's `version`, if the table has one."""

    def build_record(self, row: Any, thread_id: str, **extra_keys: Any) -> Json:
        """Convert a stored row to a record. Raise `CorruptData` if a JSON column cannot be decoded."""
        record = {"type": self.name, **extra_keys, **dict(zip(self.column_names, row, strict=True))}
        for name in ("pinned", "explicit"):
            if name in record:
                record[name] = bool(record[name])
        if self.table is tables.superseded and record["body"] == "":
            record["body"] = None  # Another row has the body.
        for name in self._json_columns:
            try:
                record[name] = None if record[name] is None else decode_json(record[name])
            except ValueError, TypeError:
                row_id = record.get("id") or record.get("key") or thread_id
                raise CorruptData(
                    f"In thread {thread_id!r}, the {name} of {self.name} {row_id!r} is not JSON. "
                    "Run `threadstore verify`."
                ) from None
        return record

    def parse_record(self, record: Json) -> RowValues:
        """Convert a record to a row. Raise `InvalidMessage` if a value is missing, invalid or modified."""
        try:
            is_bodiless = self.table is tables.superseded and record["body"] is None
            if (column := self._versioned_column) is not None and not is_bodiless:
                max_depth = MAX_DEPTH + (10 if column == "value" else 0)
                if compute_version(record[column], "The record", depth=max_depth) != record["version"]:
                    raise InvalidMessage(
                        f"the {column} does not match its version {record['version']!r:.40}: "
                        "the record was modified."
                    )
                if column == "body" and record[column] is None:
                    raise InvalidMessage("'body' must be a JSON object, not NoneType.")
            return tuple(
                [
                    None if (value := record[name]) is None and nullable else parse_value(value, name)
                    for name, parse_value, nullable in self._parsers
                ]
            )
        except KeyError as missing_key:
            raise InvalidMessage(f"this {self.name} record has no {missing_key} key.") from None


THREAD_RECORD = RecordType("thread", tables.threads)
MESSAGE_RECORD = RecordType("message", tables.messages)
METADATA_RECORD = RecordType("metadata", tables.metadata)
CHILD_RECORD_TYPES = {
    record_type.name: record_type
    for record_type in (
        MESSAGE_RECORD,
        RecordType("branch", tables.branches),
        RecordType("node", tables.nodes),
        RecordType("superseded", tables.superseded),
        RecordType("draft", tables.drafts),
        RecordType("tombstone", tables.tombstones),
        RecordType("deleted_ancestor", tables.deleted_ancestors),
        METADATA_RECORD,
    )
}
"""The types of the records that belong to a thread, by name, in export order."""
