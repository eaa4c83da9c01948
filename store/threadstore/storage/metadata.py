"""Metadata: JSON values by namespace and key, for an owner or for one of its threads.

A scope is a `ThreadKey`, whose `thread_id` is empty for an owner's entries. `Metadata` is the public
interface. The functions run inside the transactions of other modules.
"""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from sqlalchemy import Integer, ScalarSelect, and_, delete, select, update
from sqlalchemy.dialects.postgresql import insert

from threadstore.database.protocol import Database, Reader, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import metadata
from threadstore.errors import Conflict, CorruptData, InvalidArgument
from threadstore.messages.serialization import (
    MAX_DEPTH,
    compute_version,
    decode_json,
    encode_json,
    has_version,
)
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.validation import validate_identifier, validate_optional_integer

type MetadataValues = Mapping[tuple[str, str], Any]
"""JSON values by namespace and key. None stands for a missing entry."""

_MAX_ITEMS = 2**31 - 1

_IS_IN_NAMESPACE = and_(match_thread(metadata), metadata.c.namespace == bind_parameter("namespace"))
_IS_IN_NAMESPACES = and_(match_thread(metadata), InList(metadata.c.namespace, bind_parameter("namespaces")))
_IS_ENTRY = and_(_IS_IN_NAMESPACE, metadata.c.key == bind_parameter("key"))
_NEW_VALUE = {"version": bind_parameter("version"), "value": bind_parameter("value")}
_INSERT_ENTRY = insert(metadata).values({column: bind_parameter(column.name) for column in metadata.c})

_SELECT_ENTRY = select(metadata.c.value, metadata.c.version).where(_IS_ENTRY)
_UPSERT_ENTRY = _INSERT_ENTRY.on_conflict_do_update(
    index_elements=metadata.primary_key, set_=_NEW_VALUE, where=metadata.c.value != bind_parameter("value")
)
_INSERT_IF_MISSING = _INSERT_ENTRY.on_conflict_do_update(
    index_elements=metadata.primary_key, set_=_NEW_VALUE, where=metadata.c.value == "null"
).returning(metadata.c.key)
_UPDATE_IF_EXPECTED = (
    update(metadata)
    .where(_IS_ENTRY, metadata.c.version == bind_parameter("expected_version"))
    .values(_NEW_VALUE)
    .returning(metadata.c.key)
)
_DELETE_ENTRY = delete(metadata).where(_IS_ENTRY).returning(metadata.c.key)
_SELECT_ITEMS = (
    select(metadata.c.key, metadata.c.value)
    .where(_IS_IN_NAMESPACE, metadata.c.key > bind_parameter("after"))
    .order_by(metadata.c.key)
    .limit(bind_parameter("limit", Integer))
)
_SELECT_NAMESPACES = (
    select(metadata.c.namespace).distinct().where(match_thread(metadata)).order_by(metadata.c.namespace)
)
_SELECT_IN_NAMESPACES = select(metadata.c.namespace, metadata.c.key, metadata.c.value).where(
    _IS_IN_NAMESPACES
)


class Metadata:
    """JSON values by namespace and key.

    `store.metadata` belongs to the owner, and `thread.metadata` is deleted with its thread. Namespaces that
    start with `threadstore.` are reserved.
    """

    def __init__(self, database: Database, scope: ThreadKey) -> None:
        self._database = database
        self._scope = scope

    async def get(self, namespace: str, key: str) -> Any:
        """Return the value of an entry, or None if it does not exist.

        Args:
            namespace: The entry's namespace.
            key: The entry's key.

        Raises:
            InvalidArgument: `namespace` or `key` is not a valid identifier.
            CorruptData: The stored value is not JSON.
        """
        for text, _ in await self._database.fetch_rows(_SELECT_ENTRY, self._build_params(namespace, key)):
            return _decode_value(namespace, key, text)
        return None

    async def set(self, namespace: str, key: str, value: Any) -> None:
        """Store a JSON value, replacing any existing one.

        Args:
            namespace: The entry's namespace.
            key: The entry's key.
            value: Any JSON value.

        Raises:
            InvalidArgument: `namespace` or `key` is not a valid identifier.
            InvalidMessage: `value` cannot be stored as JSON.
        """
        params = self._build_params(namespace, key) | _encode_entry(namespace, key, value)
        await self._run_write(_UPSERT_ENTRY, params, create_thread=True)

    async def compare_and_set(self, namespace: str, key: str, expected: Any, value: Any) -> bool:
        """Atomically store `value` if `get` would return `expected`, and return whether it was stored.

        Args:
            namespace: The entry's namespace.
            key: The entry's key.
            expected: The value that the entry must have. None matches a missing entry.
            value: The new JSON value.

        Raises:
            InvalidArgument: `namespace` or `key` is not a valid identifier.
            InvalidMessage: `expected` or `value` cannot be stored as JSON.
        """
        params = self._build_params(namespace, key) | _encode_entry(namespace, key, value)
        if expected is None:
            return await self._run_write(_INSERT_IF_MISSING, params, create_thread=True)
        params["expected_version"] = _compute_value_version(namespace, key, expected)
        return await self._run_write(_UPDATE_IF_EXPECTED, params, create_thread=False)

    async def delete(self, namespace: str, key: str) -> bool:
        """Delete an entry, and return whether it existed.

        Args:
            namespace: The entry's namespace.
            key: The entry's key.

        Raises:
            InvalidArgument: `namespace` or `key` is not a valid identifier.
        """
        return await self._run_write(_DELETE_ENTRY, self._build_params(namespace, key), create_thread=False)

    async def items(
        self, namespace: str, *, after: str | None = None, limit: int | None = None
    ) -> dict[str, Any]:
        """Return a namespace's values, sorted by key. Pass the last key as `after` for the next page.

        Args:
            namespace: The namespace to read.
            after: Return only the keys that sort after this one.
            limit: The maximum number of entries. None returns all of them.

        Returns:
            A dict from key to value.

        Raises:
            InvalidArgument: `namespace` or `after` is not a valid identifier, or `limit` is out of range.
            CorruptData: A stored value is not JSON.
        """
        validate_optional_integer(limit, "limit", minimum=1, maximum=_MAX_ITEMS)
        params = {
            **self._scope,
            "namespace": validate_identifier(namespace, "A metadata namespace"),
            "after": "" if after is None else validate_identifier(after, "after"),
            "limit": limit or _MAX_ITEMS,
        }
        rows = await self._database.fetch_rows(_SELECT_ITEMS, params)
        return {key: _decode_value(namespace, key, text) for key, text in rows}

    async def namespaces(self) -> list[str]:
        """Return the sorted names of the namespaces that have at least one entry."""
        rows = await self._database.run_statement(_SELECT_NAMESPACES, self._scope)
        return [namespace for (namespace,) in rows]

    def _build_params(self, namespace: str, key: str) -> dict[str, Any]:
        namespace, key = _validate_entry_key(namespace, key)
        return {**self._scope, "namespace": namespace, "key": key}

    async def _run_write(self, statement: Any, params: dict[str, Any], *, create_thread: bool) -> bool:
        """Run `statement` in its own transaction. Return True if it returned a row."""

        async def write_under_lock(transaction: Transaction) -> bool:
            if self._scope["thread_id"]:
                # Without the thread's row and lock, a concurrent delete could orphan this entry.
                await lock_header(transaction, self._scope, create=create_thread)
            return bool(await transaction.run_statement(statement, params))

        return await self._database.write(write_under_lock)


class MetadataUpdate(NamedTuple):
    """The encoded `metadata` and `expected_metadata` arguments of a write to a thread."""

    values: list[dict[str, str]]
    expected: list[dict[str, str]]

    async def apply(self, transaction: Transaction, thread_key: ThreadKey) -> None:
        """Check `expected`, then write `values`. The transaction must hold the thread's lock."""
        for entry in self.expected:
            rows = await transaction.fetch_rows(_SELECT_ENTRY, {**thread_key, **entry})
            text, _ = rows[0] if rows else ("null", None)
            if not has_version(text, entry["version"]):
                raise Conflict(
                    f"The metadata value ({entry['namespace']!r}, {entry['key']!r}) of thread "
                    f"{thread_key['thread_id']!r} differs from expected_metadata. "
                    "Read it again and reapply the change."
                )
        for entry in self.values:
            statement = _DELETE_ENTRY if entry["value"] == "null" else _UPSERT_ENTRY
            await transaction.run_statement(statement, {**thread_key, **entry})


def validate_metadata_update(
    values: MetadataValues | None, expected: MetadataValues | None
) -> MetadataUpdate | None:
    if values is None and expected is None:
        return None
    return MetadataUpdate(_encode_entries(values, "metadata"), _encode_entries(expected, "expected_metadata"))


class VersionedValue(NamedTuple):
    """A decoded metadata value and its content hash. Both are None if the entry does not exist."""

    value: Any = None
    version: str | None = None


async def read_entry(reader: Reader, scope: ThreadKey, namespace: str, key: str) -> VersionedValue:
    """Return one entry. A value that is not valid JSON is returned as None, with its version."""
    for text, version in await reader.fetch_rows(
        _SELECT_ENTRY, {**scope, "namespace": namespace, "key": key}
    ):
        return VersionedValue(decode_or_none(text), version)
    return VersionedValue()


async def write_entry(
    transaction: Transaction, scope: ThreadKey, namespace: str, key: str, value: Any
) -> str:
    """Insert or replace one entry, and return the version of `value`."""
    entry = _encode_entry(namespace, key, value)
    await transaction.run_statement(_UPSERT_ENTRY, {**scope, **entry})
    return entry["version"]


async def delete_entry(transaction: Transaction, scope: ThreadKey, namespace: str, key: str) -> None:
    await transaction.run_statement(_DELETE_ENTRY, {**scope, "namespace": namespace, "key": key})


async def read_namespaces(
    reader: Reader, scope: ThreadKey, namespaces: Iterable[str]
) -> list[tuple[str, str, Any]]:
    """Return (namespace, key, value) for every entry in `namespaces`. A corrupt value is returned as None."""
    rows = await reader.fetch_rows(_SELECT_IN_NAMESPACES, {**scope, "namespaces": list(namespaces)})
    return [(namespace, key, decode_or_none(text)) for namespace, key, text in rows]


def build_entry_subquery(column: Literal["value", "version"], parameter_prefix: str) -> ScalarSelect[Any]:
    """Return a scalar subquery for `column` of one entry of the thread, for use in a larger statement.

    The entry is identified by the parameters `{parameter_prefix}_namespace` and `{parameter_prefix}_key`.
    """
    return (
        select(metadata.c[column])
        .where(
            match_thread(metadata),
            metadata.c.namespace == bind_parameter(f"{parameter_prefix}_namespace"),
            metadata.c.key == bind_parameter(f"{parameter_prefix}_key"),
        )
        .scalar_subquery()
    )


def decode_or_none(text: str | None) -> Any:
    """Parse stored JSON, or return None if it is corrupt. This suits values that can be rebuilt."""
    try:
        return None if text is None else decode_json(text)
    except ValueError, TypeError, RecursionError:
        return None


def _decode_value(namespace: str, key: str, text: str) -> Any:
    try:
        return decode_json(text)
    except ValueError, TypeError, RecursionError:
        raise CorruptData(
            f"The metadata value ({namespace!r}, {key!r}) is corrupt: it is not JSON. Replace it with set()."
        ) from None


def _validate_entry_key(namespace: str, key: str) -> tuple[str, str]:
    return validate_identifier(namespace, "A metadata namespace"), validate_identifier(key, "A metadata key")


def _compute_value_version(namespace: str, key: str, value: Any) -> str:
    # A checkpoint nests messages a few levels deeper than a transcript does.
    return compute_version(value, f"The metadata value ({namespace!r}, {key!r})", depth=MAX_DEPTH + 10)


def _encode_entry(namespace: str, key: str, value: Any) -> dict[str, str]:
    """Validate `value`, and return the entry's columns as statement parameters."""
    return {
        "namespace": namespace,
        "key": key,
        "version": _compute_value_version(namespace, key, value),
        "value": encode_json(value),
    }


def _encode_entries(values: MetadataValues | None, name: str) -> list[dict[str, str]]:
    if values is None:
        return []
    usage = f'{name} must map (namespace, key) to a value, as in {{("app", "step"): 1}}'
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"{usage}, but is of type {type(values).__name__}.")
    for entry_key in values:
        if type(entry_key) is not tuple or len(entry_key) != 2:
            raise InvalidArgument(f"{usage}, but has the key {reprlib.repr(entry_key)}.")
    return [_encode_entry(*_validate_entry_key(*entry_key), value) for entry_key, value in values.items()]
