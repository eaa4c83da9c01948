"""Export threads as lossless JSON Lines or as Markdown. Each thread is read from one snapshot."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Literal, Protocol

from sqlalchemy import Text, literal_column, select, tuple_

from threadstore.database import tables
from threadstore.database.protocol import Transaction, require_unbound
from threadstore.database.statements import bind_parameter, match_thread
from threadstore.errors import InvalidArgument, NotFound, build_count_mismatch_error
from threadstore.formats.text import passages
from threadstore.messages.serialization import Json, encode_json
from threadstore.storage.headers import ThreadKey
from threadstore.storage.reads import scan_row_batches
from threadstore.storage.store import Store
from threadstore.timestamps import to_datetime
from threadstore.transfer.archive import FORMAT_NAME, FORMAT_VERSION, USAGE_RECORD
from threadstore.transfer.records import (
    CHILD_RECORD_TYPES,
    MESSAGE_RECORD,
    METADATA_RECORD,
    THREAD_RECORD,
    RecordType,
)

type ProgressCallback = Callable[[int, int], Any]
"""Called with the numbers of threads and messages processed so far."""

# One flag per child table. Most threads have only messages, so this saves a round trip per empty table.
_HAS_CHILD_ROWS = [
    select(literal_column("1"))
    .where(
        record_type.table.c.owner == tables.threads.c.owner,
        record_type.table.c.thread_id == tables.threads.c.thread_id,
    )
    .order_by(*(record_type.columns[index] for index in record_type.primary_key_indexes))
    .limit(literal_column("1"))
    .scalar_subquery()
    for record_type in CHILD_RECORD_TYPES.values()
]
_SELECT_THREADS = select(tables.threads.c.thread_id, *_HAS_CHILD_ROWS, *THREAD_RECORD.columns)
_SELECT_THREAD_BY_ID = _SELECT_THREADS.where(match_thread(tables.threads))
_SELECT_THREADS_AFTER_ID = (
    _SELECT_THREADS.where(
        tables.threads.c.owner == bind_parameter("owner"),
        tables.threads.c.thread_id > bind_parameter("thread_id"),
    )
    .order_by(tables.threads.c.thread_id)
    .limit(literal_column("100"))
)

_usage = USAGE_RECORD.table.c
_SELECT_USAGE = (
    select(_usage.thread_id, *USAGE_RECORD.columns)
    .where(_usage.owner == bind_parameter("owner"))
    .order_by(_usage.thread_id, _usage.id)
    .limit(literal_column("1000"))
)
_SELECT_OWNER_USAGE = _SELECT_USAGE.where(
    tuple_(_usage.thread_id, _usage.id)
    > tuple_(bind_parameter("thread_id", Text), bind_parameter("id", Text))
)
_SELECT_THREAD_USAGE = _SELECT_USAGE.where(
    _usage.thread_id == bind_parameter("thread_id"), _usage.id > bind_parameter("id")
)

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>&#|~]|(?<![^\W_])_|_(?![^\W_])")


class TextWriter(Protocol):
    def write(self, text: str, /) -> Any: ...


@dataclass(slots=True)
class Exported:
    """The numbers of threads and messages that an export wrote."""

    threads: int = 0
    messages: int = 0
    """The number of messages in the transcripts."""
    inactive_messages: int = 0
    """The number of messages on inactive branches, which only a lossless export contains."""


class _FileWriteError(Exception):
    """Wraps the output file's `OSError`, which the driver would otherwise report as a database error."""


async def export_threads(
    store: Store,
    file: TextWriter,
    *,
    threads: Iterable[str] | None = None,
    format: Literal["jsonl", "markdown"] = "jsonl",
    progress: ProgressCallback | None = None,
) -> Exported:
    """Write threads to a text file, as lossless JSON Lines or as Markdown.

    Args:
        store: The store to read.
        file: Any object with a `write(text)` method. Writes block the event loop.
        threads: The ids of the threads to export. By default, a scoped store exports all of its owner's
            threads, metadata and usage, and an unscoped store exports those of every owner.
        format: `"jsonl"`, which `import_threads` reads, or `"markdown"`, which contains only the current
            transcripts, without inactive branches, and cannot be imported.
        progress: Called with the numbers of threads and messages written so far.

    Returns:
        The numbers of threads and messages written.

    Raises:
        InvalidArgument: `format` is unknown, or `threads` is a string or contains an invalid id.
        NotFound: A thread in `threads` does not exist. Nothing has been written.
        CorruptData: A stored value is not JSON, or a thread's rows do not match its message count.
        Unavailable: The database could not be read.
        OSError: `file.write` raised it.
    """
    require_unbound(store._database, "an export")
    if format not in ("jsonl", "markdown"):
        raise InvalidArgument(f"format must be 'jsonl' or 'markdown', not {format!r}.")
    if isinstance(threads, str):
        raise InvalidArgument(f"threads must be a list of ids, not a string. Pass threads=[{threads!r}].")
    selected_threads = None if threads is None else [store.thread(id) for id in dict.fromkeys(threads)]
    for thread in selected_threads or ():
        if await thread.info() is None:
            raise NotFound(f"There is no thread {thread.id!r}. `store.threads()` lists the threads.")
    owners = [store.owner] if store.owner or selected_threads is not None else await _list_owners(store)
    writer = _ExportWriter(file, is_lossless=format == "jsonl", progress=progress)
    try:
        writer.write_record(
            {"format": FORMAT_NAME, "format_version": FORMAT_VERSION, "single_owner": len(owners) < 2}
        )
        if selected_threads is None:
            for owner in owners:
                await _export_owner(store, owner, writer)
        else:
            for thread in selected_threads:
                await store._database.read(partial(writer.write_threads, _SELECT_THREAD_BY_ID, thread._key))
                await _export_usage(store, _SELECT_THREAD_USAGE, thread._key, writer)
        writer.write_record({"type": "finished"})
    except _FileWriteError as wrapper:
        raise wrapper.args[0] from None
    return writer.result


async def _list_owners(store: Store) -> list[str]:
    """Return every owner of an unscoped store, starting with the empty owner if it has data."""
    has_unowned_data = await store.threads(limit=1) or await store.metadata.namespaces()
    # Usage outlives threads, so an owner may have nothing else.
    owners = {total.owner or "" for total in await store.get_usage("owner", all_owners=True)}
    owners.update(await store.owners(), [store.owner] if has_unowned_data else [])
    return sorted(owners)


async def _export_owner(store: Store, owner: str, writer: _ExportWriter) -> None:
    """Write the metadata, threads and usage of `owner`, with one read transaction per page of threads."""
    if writer.is_lossless:
        await store._database.read(partial(writer.write_owner_metadata, owner))
    last_id: str | None = ""
    while last_id is not None:
        key = ThreadKey(owner=owner, thread_id=last_id)
        last_id = await store._database.read(partial(writer.write_threads, _SELECT_THREADS_AFTER_ID, key))
    await _export_usage(store, _SELECT_OWNER_USAGE, ThreadKey(owner=owner, thread_id=""), writer)


async def _export_usage(store: Store, statement: Any, start_key: ThreadKey, writer: _ExportWriter) -> None:
    """Write the usage rows that `statement` selects, in pages from `start_key` on."""
    params = {**start_key, "id": ""}
    while writer.is_lossless and (rows := await store._database.run_statement(statement, params)):
        for thread_id, *row in rows:
            record = USAGE_RECORD.build_record(
                row, thread_id, owner=params["owner"], thread=thread_id or None
            )
            writer.write_record(record)
        params |= {"thread_id": thread_id, "id": record["id"]}


class _ExportWriter:
    """Formats rows, writes them to the output file, and counts them in `result`."""

    def __init__(self, file: TextWriter, *, is_lossless: bool, progress: ProgressCallback | None) -> None:
        self.is_lossless = is_lossless
        self.result = Exported()
        self._file = file
        self._progress = progress

    def write_record(self, record: Json) -> None:
        """Write a record that only the lossless format contains."""
        if self.is_lossless:
            self._write_text(encode_json(record) + "\n")

    async def write_owner_metadata(self, owner: str, transaction: Transaction) -> None:
        key = ThreadKey(owner=owner, thread_id="")
        async for rows in scan_row_batches(transaction, METADATA_RECORD.table, key):
            for row in rows:
                self.write_record(METADATA_RECORD.build_record(row, "", owner=owner))

    async def write_threads(self, statement: Any, key: ThreadKey, transaction: Transaction) -> str | None:
        """Write the threads that `statement` selects for `key`. Return the last id, or None if no rows."""
        owner, thread_id = key["owner"], None
        for thread_id, *values in await transaction.run_statement(statement, key):
            has_child_rows, row = values[: len(_HAS_CHILD_ROWS)], values[len(_HAS_CHILD_ROWS) :]
            record_types = [
                record_type
                for record_type in compress(CHILD_RECORD_TYPES.values(), has_child_rows)
                if self.is_lossless or record_type is MESSAGE_RECORD
            ]
            thread = THREAD_RECORD.build_record(row, thread_id, owner=owner, id=thread_id)
            del thread["incarnation"]
            await self._write_thread(
                transaction, ThreadKey(owner=owner, thread_id=thread_id), thread, record_types
            )
        return thread_id

    async def _write_thread(
        self, transaction: Transaction, key: ThreadKey, thread: Json, record_types: list[RecordType]
    ) -> None:
        self.result.threads += 1
        self._write_text(encode_json(thread) + "\n" if self.is_lossless else _render_thread_heading(thread))
        format_record = encode_json if self.is_lossless else _render_message
        record_count = message_count = 0
        for record_type in record_types:
            async for rows in scan_row_batches(transaction, record_type.table, key):
                records = (record_type.build_record(row, key["thread_id"]) for row in rows)
                self._write_text("\n".join(map(format_record, records)) + "\n")
                record_count += len(rows)
                if record_type is MESSAGE_RECORD:
                    message_count += len(rows)
                    self.result.messages += len(rows)
                elif record_type.table is tables.branches:
                    self.result.inactive_messages += len(rows)
                if self._progress is not None:
                    self._progress(self.result.threads, self.result.messages)
        # Import rejects a count mismatch, but a corrupt backup must be detected before it is needed.
        if message_count != thread["message_count"]:
            raise build_count_mismatch_error(key["thread_id"], thread["message_count"], message_count)
        self.write_record({"type": "end", "records": record_count})

    def _write_text(self, text: str) -> None:
        try:
            self._file.write(text)
        except OSError as error:
            raise _FileWriteError(error) from None


def _render_thread_heading(thread: Json) -> str:
    owner_suffix = f" of {_escape_markdown(thread['owner'])}" if thread["owner"] else ""
    description = f"Thread {_escape_markdown(thread['id'])}{owner_suffix}, revision {thread['revision']}."
    return f"# {_escape_markdown(thread['title'] or thread['id'])}\n\n{description}\n\n"


def _render_message(message: Json) -> str:
    """Render a message record as Markdown. Text is fenced, so it cannot become HTML, images or headings."""
    timestamp = f"{to_datetime(message['created_at']):%Y-%m-%d %H:%M} UTC"
    blocks = [f"## {_escape_markdown(message['role'].capitalize())}, {timestamp}"]
    for passage in passages(message["body"]):
        if passage.kind == "media":
            blocks.append(f"({_escape_markdown(passage.text)})")
            continue
        if passage.kind != "text":
            blocks.append(f"Tool {passage.kind}: {_escape_markdown(passage.name)}".rstrip())
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", passage.text))])
        blocks.append(f"{fence}text\n{passage.text}\n{fence}")
    return "\n\n".join(blocks).encode(errors="backslashreplace").decode() + "\n"


def _escape_markdown(text: str) -> str:
    """Collapse `text` to one line and escape its Markdown syntax."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))
