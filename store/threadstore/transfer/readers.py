"""Detect the type of an import source, and read its items."""

import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress

from threadstore.database.url import parse_database_url
from threadstore.errors import InvalidArgument, InvalidMessage
from threadstore.messages.serialization import Json
from threadstore.transfer.archive import (
    ARCHIVE_HEADER_PATTERN,
    ArchivedMetadata,
    ArchivedThread,
    ArchivedUsage,
    read_archive,
)
from threadstore.transfer.database_readers import read_history_database
from threadstore.transfer.files import StreamOpener, open_source_files
from threadstore.transfer.json_conversations import JsonConversationReader, reject_thread_id
from threadstore.transfer.json_stream import JsonStream
from threadstore.transfer.sources.claude_code import SUMMARY_PATTERN
from threadstore.transfer.staging import MessageCallback, StagedConversation

type ImportSource = str | os.PathLike[str]
"""The path of a file or directory, a database URL, or `-` for standard input."""

type ImportItem = StagedConversation | ArchivedThread | ArchivedMetadata | ArchivedUsage


async def read_source(
    source: ImportSource, target_owner: str, thread_id: str | None, on_message: MessageCallback
) -> AsyncGenerator[ImportItem]:
    """Yield the items of a source of any supported type. A damaged conversation has its `error` set.

    `target_owner` overrides the owner in a lossless export, and `thread_id` names a file of bare messages.
    """
    if (isinstance(source, str) and "://" in source) or is_sqlite_file(source):
        reject_thread_id(thread_id, "The source is a database")
        async with aclosing(read_history_database(parse_database_url(source), on_message)) as conversations:
            async for conversation in conversations:
                yield conversation
        return
    with open_source_files(source) as openers:
        if len(openers) > 1:
            reject_thread_id(thread_id, f"The source has {len(openers):,} files")
        summaries = _read_summaries(openers) if len(openers) > 1 else {}
        for open_stream in openers:
            try:
                stream = open_stream()
                # Claude Code leaves an empty transcript for a session without messages.
                if len(openers) == 1 or stream.peek() or not stream.name.endswith(".jsonl"):
                    for item in _read_stream(stream, target_owner, thread_id, on_message, summaries):
                        yield item
            except InvalidMessage as error:
                if len(openers) == 1:
                    raise
                damaged_file = StagedConversation("", on_message)
                damaged_file.set_error(f"{error} Skipped the rest of the file.")
                yield damaged_file


def _read_summaries(openers: list[StreamOpener]) -> dict[str, Json]:
    """Return the Claude Code summary records that start the files, by `leafUuid`."""
    summaries = {}
    for open_stream in openers:
        with suppress(InvalidMessage):  # The second pass reports it.
            stream = open_stream()
            while stream.starts_with(SUMMARY_PATTERN):
                record = stream.read_value()
                summaries[str(record.get("leafUuid"))] = {"type": "summary", "summary": record.get("summary")}
    return summaries


def _read_stream(
    stream: JsonStream,
    target_owner: str,
    thread_id: str | None,
    on_message: MessageCallback,
    summaries: dict[str, Json],
) -> Iterator[ImportItem]:
    # A failed export leaves an empty file or pipe, which must not pass for a successful migration.
    if not stream.peek():
        raise InvalidMessage(f"{stream.get_location()}: the file is empty, so there is nothing to import.")
    if stream.starts_with(ARCHIVE_HEADER_PATTERN):
        reject_thread_id(thread_id, "The source is a lossless export")
        return read_archive(stream, target_owner, on_message)
    return JsonConversationReader(stream, thread_id, on_message, summaries).read_conversations()


def read_conversations(source: ImportSource) -> Iterator[StagedConversation]:
    """Yield the conversations of files that are not lossless exports. Raise at the first damaged one."""
    with open_source_files(source) as openers:
        for open_stream in openers:
            stream = open_stream()
            if stream.starts_with(ARCHIVE_HEADER_PATTERN):
                raise InvalidArgument(
                    f"{stream.name} is a lossless export. Read it with `threadstore import`."
                )
            for conversation in JsonConversationReader(stream, None, lambda: None, {}).read_conversations():
                if conversation.error is not None:
                    raise InvalidMessage(conversation.error)
                yield conversation


def is_sqlite_file(path: ImportSource) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"
