"""Redact the recall results that quote an erased message: stored ones, and those that a write brings later.

A labeled tool result counts as a recall result if it answers a call of the recall tool. An application may
register the tool under another name, so an erase also accepts a label above the erased message's own text.
The hash of each redacted string is recorded, which identifies it when a stale client sends it again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import replace
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Select, Table, Text, case, cast, func, null, select, union_all, update

from threadstore.database.protocol import Transaction
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.database.tables import branches, drafts, messages, superseded, tombstones
from threadstore.formats.attachments import is_split_body
from threadstore.formats.protocol import Part
from threadstore.formats.registry import analyze_message
from threadstore.formats.tokens import estimate_tokens
from threadstore.messages.models import ValidatedMessage
from threadstore.messages.serialization import Json, compute_version, encode_json
from threadstore.namespaces import REDACTIONS
from threadstore.storage.attachments import fetch_with_media
from threadstore.storage.erasure.cross_thread import find_destroyed_excerpts
from threadstore.storage.erasure.quotations import (
    LABEL_SUFFIX,
    Quotation,
    find_quotations,
    is_excerpt_of,
    redact_quotations,
)
from threadstore.storage.headers import ThreadHeader, ThreadKey
from threadstore.storage.metadata import decode_or_none, read_namespaces, write_entry
from threadstore.storage.search.analyzer import RECALL_TOOL
from threadstore.validation import MAX_INT64


class Redaction(NamedTuple):
    """The replacement of one stored version of a message."""

    id: str
    old_version: str
    data: Json
    digests: list[str]
    """The hash of each string that was replaced."""
    position: int


def _build_substring_query(table: Table, position: Any) -> Select[Any, Any, Any, str]:
    """Return a query for the rows that contain the parameter `text`. It only narrows down what is parsed."""
    # Unlike LIKE, this is case-sensitive on both databases. A corrupt SQLite value may not be text.
    body = cast(table.c.body, Text)
    return select(table.c.id, table.c.version, position, body).where(
        match_thread(table), func.replace(body, bind_parameter("text", Text), "") != body
    )


_SELECT_ROWS_WITH_TEXT = union_all(
    _build_substring_query(messages, messages.c.position),
    _build_substring_query(branches, branches.c.ordinal),
    _build_substring_query(superseded, superseded.c.position),
    _build_substring_query(drafts, null()),
)
_SELECT_RANGE_WITH_TEXT = (
    _build_substring_query(messages, messages.c.position)
    .where(messages.c.position > bind_parameter("after"), messages.c.position < bind_parameter("before"))
    .order_by(messages.c.position)
)
_SELECT_ERASED_IDS = select(tombstones.c.id).where(match_thread(tombstones))


def _build_replace_statement(table: Table) -> Any:
    values: dict[str, Any] = {"version": bind_parameter("version"), "body": bind_parameter("body", Text)}
    if table is superseded:  # A history row without a body keeps referring to another row's.
        values["body"] = case((table.c.body == "", table.c.body), else_=values["body"])
    if table is not drafts:
        values["tokens"] = bind_parameter("tokens", BigInteger)
    is_old_version = (table.c.id == bind_parameter("id")) & (table.c.version == bind_parameter("old_version"))
    return update(table).where(match_thread(table), is_old_version).values(values)


_REPLACE_VERSION = [_build_replace_statement(table) for table in (messages, branches, superseded, drafts)]
_REPLACE_PREDECESSOR = (
    update(tombstones)
    .where(match_thread(tombstones), tombstones.c.follows == bind_parameter("old_version"))
    .values(follows=bind_parameter("version"))
)


class _StoredRow(NamedTuple):
    id: str
    version: str
    position: int
    data: Json


async def _read_rows(
    transaction: Transaction, statement: Any, thread_key: ThreadKey, **params: Any
) -> list[_StoredRow]:
    """Return the decoded rows. A corrupt row is skipped, because it must not prevent an erase."""
    return [
        _StoredRow(message_id, version, MAX_INT64 if position is None else position, data)
        for message_id, version, position, body in await fetch_with_media(
            transaction, statement, {**thread_key, **params}, -1
        )
        if not is_split_body(body) and isinstance(data := decode_or_none(body), dict)
    ]


class _CallLookup:
    """Finds the stored call that a tool result answers. Most formats name the tool only in the call."""

    def __init__(self, transaction: Transaction, thread_key: ThreadKey) -> None:
        self._transaction = transaction
        self._thread_key = thread_key
        self._recall_positions: dict[str, list[int]] | None = None

    async def is_recall_result(self, result: Part, position: int) -> bool:
        """Return True if `result`, which is in a message at `position`, answers a call of the recall tool."""
        if result.name:
            return result.name == RECALL_TOOL
        if self._recall_positions is None:
            self._recall_positions = defaultdict(list)
            for row in await self._read_rows(_SELECT_ROWS_WITH_TEXT, encode_json(RECALL_TOOL)):
                for call in analyze_message(row.data).calls:
                    if call.name == RECALL_TOOL:
                        self._recall_positions[call.id].append(row.position)
        call_positions = [other for other in self._recall_positions[result.id] if other <= position]
        if not call_positions:
            return False
        # Some models reuse call ids or omit them, so a later call of another tool may have the same id.
        text = encode_json(result.id) if result.id else "{"
        rows = await self._read_rows(
            _SELECT_RANGE_WITH_TEXT, text, after=max(call_positions), before=position
        )
        return all(call.id != result.id for row in rows for call in analyze_message(row.data).calls)

    async def _read_rows(self, statement: Any, text: str, **params: Any) -> list[_StoredRow]:
        return await _read_rows(self._transaction, statement, self._thread_key, text=text, **params)


async def plan_redactions(
    transaction: Transaction,
    thread_key: ThreadKey,
    erased_ids: Collection[str],
    erased_contents: Mapping[str, Collection[Json]],
) -> list[Redaction]:
    """Return a redaction for each stored version that has a recall result quoting an erased message.

    Args:
        transaction: A transaction that holds the thread's lock.
        thread_key: The thread to read.
        erased_ids: The ids that name only erased content in this thread.
        erased_contents: The erased versions by id. A thread may have used such an id for another message.
    """
    rows = await _read_rows(transaction, _SELECT_ROWS_WITH_TEXT, thread_key, text=LABEL_SUFFIX)
    quotations_by_id: dict[str, list[tuple[_StoredRow, Quotation]]] = defaultdict(list)
    for row in rows:
        for quotation in find_quotations(row.data):
            for quoted_id in quotation.excerpts:
                quotations_by_id[quoted_id].append((row, quotation))

    calls = _CallLookup(transaction, thread_key)
    found: dict[tuple[str, str], list[tuple[_StoredRow, Quotation]]] = defaultdict(list)
    pending = [(id, id in erased_ids, erased_contents.get(id, ())) for id in {*erased_ids, *erased_contents}]
    for quoted_id, is_id_decisive, contents in pending:
        for row, quotation in quotations_by_id.pop(quoted_id, ()):
            if is_excerpt_of(quotation.excerpts[quoted_id], contents) or (
                is_id_decisive and await calls.is_recall_result(quotation.result, row.position)
            ):
                found[row.id, row.version].append((row, quotation))
                # The model may have read this result with a later call.
                pending.append((row.id, True, [row.data]))
    return [_build_redaction(matches) for matches in found.values()]


def _build_redaction(matches: list[tuple[_StoredRow, Quotation]]) -> Redaction:
    rows, quotations = zip(*matches, strict=True)
    return Redaction(
        id=rows[0].id,
        old_version=rows[0].version,
        data=redact_quotations(rows[0].data, quotations),
        digests=sorted({quotation.digest for quotation in quotations}),
        position=min(row.position for row in rows),
    )


async def apply_redactions(
    transaction: Transaction, thread_key: ThreadKey, redactions: Iterable[Redaction]
) -> None:
    """Replace each version in every row that has it. The caller updates the thread's header."""
    for redaction in redactions:
        params = {
            **thread_key,
            "id": redaction.id,
            "old_version": redaction.old_version,
            "version": compute_version(redaction.data, f"The redacted message {redaction.id!r}"),
            "body": encode_json(redaction.data),
            "tokens": estimate_tokens(redaction.data),
        }
        for statement in (*_REPLACE_VERSION, _REPLACE_PREDECESSOR):
            await transaction.run_statement(statement, params)
        for digest in redaction.digests:
            await write_entry(transaction, thread_key, REDACTIONS, digest, True)


async def redact_batch(
    transaction: Transaction,
    thread_key: ThreadKey,
    header: ThreadHeader,
    batch: Sequence[ValidatedMessage],
    *,
    is_read_only: bool = False,
) -> Sequence[ValidatedMessage]:
    """Return `batch` with the recall results that quote an erased message redacted, as an erase stores them.

    This runs no statement unless a tool result in `batch` has a label.
    """
    quotations_by_index = {
        index: quotations
        for index, message in enumerate(batch)
        if may_have_label(message) and (quotations := find_quotations(message.snapshot))
    }
    if not quotations_by_index:
        return batch
    redacted_batch, erased_ids, digests = list(batch), set(), set()
    if header.erased:
        erased_ids = {id for (id,) in await transaction.run_statement(_SELECT_ERASED_IDS, thread_key)}
        digests = {digest for _, digest, _ in await read_namespaces(transaction, thread_key, [REDACTIONS])}
    results = [
        quotation.excerpts
        for quotations in quotations_by_index.values()
        for quotation in quotations
        if quotation.digest not in digests
    ]
    destroyed = await find_destroyed_excerpts(
        transaction, thread_key["owner"], results, lock=not is_read_only
    )
    calls = _CallLookup(transaction, thread_key)
    tool_names: dict[str, str] = {}
    analyzed_count = 0

    async def quotes_erased_message(quotation: Quotation, index: int) -> bool:
        nonlocal analyzed_count
        if quotation.digest in digests:
            return True
        if erased_ids.isdisjoint(quotation.excerpts) and destroyed.isdisjoint(quotation.excerpts.values()):
            return False
        for message in batch[analyzed_count : index + 1]:
            # Of parallel calls without ids, the recall tool's is the one that can have returned a label.
            for call in sorted(
                analyze_message(message.snapshot).calls, key=lambda call: call.name == RECALL_TOOL
            ):
                tool_names[call.id] = call.name
        analyzed_count = index + 1
        result = quotation.result
        return await calls.is_recall_result(
            replace(result, name=result.name or tool_names.get(result.id, "")), MAX_INT64
        )

    for index, quotations in quotations_by_index.items():
        if matches := [
            quotation for quotation in quotations if await quotes_erased_message(quotation, index)
        ]:
            data = redact_quotations(batch[index].snapshot, matches)
            version = compute_version(data, f"Message {index}")
            redacted_batch[index] = replace(batch[index], data=data, version=version, json=encode_json(data))
    return redacted_batch


def may_have_label(message: ValidatedMessage) -> bool:
    """Return False if `redact_batch` is certain to leave `message` unchanged."""
    try:
        return LABEL_SUFFIX in (message.json or "".join(message.data.values()))
    except TypeError:  # A value is not a string, so the JSON must be encoded.
        return LABEL_SUFFIX in message.body
