"""The methods that read part of a transcript."""

from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any

from threadstore.database.protocol import Reader, Transaction
from threadstore.errors import InvalidArgument
from threadstore.formats.attachments import Attachment, get_reference_body
from threadstore.messages.models import Message
from threadstore.storage import pagination, paths, reads
from threadstore.storage.attachments import fetch_with_media, find_split_rows, read_attachment, restore_media
from threadstore.storage.handles import (
    ThreadHandle,
    trace_read,
)
from threadstore.storage.headers import (
    read_header,
)
from threadstore.storage.pagination import Page
from threadstore.storage.reads import build_partial_transcript
from threadstore.validation import validate_identifier, validate_limit


class ReadMethods(ThreadHandle):
    """Pages, slices and single messages."""

    @trace_read
    async def page(
        self,
        *,
        limit: int = 50,
        after: str | None = None,
        before: str | None = None,
        newest_first: bool = False,
        role: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        include_media: bool = True,
    ) -> Page[Message]:
        """Read one page of messages. `after` and `before` take a message id, or a cursor from another page.

        A cursor includes its direction, so it means the same in either parameter.

        Args:
            limit: The maximum number of messages, from 1 to 100,000.
            after: A cursor, or the id of the message that precedes the page in the transcript.
            before: A cursor, or the id of the message that follows the page in the transcript.
            newest_first: Whether to return the messages in reverse transcript order.
            role: Only messages with this role: `system`, `user`, `assistant`, `tool` or `unknown`.
            tool: Only the calls of the tool with this name, and their results.
            since: Only messages created at or after this time. A naive datetime is in local time.
            until: Only messages created before this time.
            include_media: If False, each attachment is replaced by `threadstore-attachment:<id>`, and is not
                read. Pass the id to `get_attachment`. Writes refuse a message that has such a reference.

        Returns:
            The messages, with the cursors of the next and previous pages.

        Raises:
            InvalidArgument: `limit`, a cursor or a filter is invalid.
            NotFound: `after` or `before` is an id that is neither in the transcript nor in its history.
        """
        read_page = partial(
            pagination.read_page,
            thread_key=self._key,
            limit=validate_limit(limit, "limit"),
            after=after,
            before=before,
            newest_first=newest_first,
            message_filter=pagination.validate_filter(role, tool, since, until),
        )
        is_one_statement = after is None and before is None and tool is None
        return await self._read_page(
            read_page, is_one_statement=is_one_statement, include_media=include_media
        )

    async def get_attachment(self, attachment_id: str) -> Attachment:
        """Return a media file that a message of this thread contains, on any branch or in any revision.

        Args:
            attachment_id: The SHA-256 of the file in hex, as in a reference from `page(include_media=False)`.

        Returns:
            The file's bytes and media type.

        Raises:
            InvalidArgument: `attachment_id` is not a valid identifier.
            NotFound: The thread has no attachment with this id.
        """
        return await read_attachment(
            self._database, self._key, validate_identifier(attachment_id, "attachment_id")
        )

    async def iterate(
        self,
        *,
        after: str | None = None,
        before: str | None = None,
        newest_first: bool = False,
        role: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[Message]:
        """Iterate over every matching message, in batches. No transaction stays open between batches.

        Args:
            after: A cursor, or the id of a message. Only later messages are included.
            before: A cursor, or the id of a message. Only earlier messages are included.
            newest_first: Whether to iterate in reverse transcript order.
            role: Only messages with this role: `system`, `user`, `assistant`, `tool` or `unknown`.
            tool: Only the calls of the tool with this name, and their results.
            since: Only messages created at or after this time. A naive datetime is in local time.
            until: Only messages created before this time.

        Yields:
            Each matching message.

        Raises:
            InvalidArgument: A cursor or a filter is invalid.
            NotFound: `after` or `before` is an id that is neither in the transcript nor in its history.
        """
        read_batch = partial(
            pagination.read_iteration_batch,
            thread_key=self._key,
            after=after,
            before=before,
            forward=not newest_first,
            message_filter=pagination.validate_filter(role, tool, since, until),
        )
        cursor = None
        while True:
            page = await self._read_page(partial(read_batch, cursor=cursor))
            for message in page:
                yield message
            if (cursor := page.next) is None:
                return

    async def get(self, id: str, *, include_branches: bool = False) -> Message:
        """Return one message of the transcript.

        Args:
            id: The id of the message.
            include_branches: Whether the message may also be on an inactive branch.

        Raises:
            InvalidArgument: `id` is not a valid identifier.
            NotFound: The transcript, or with `include_branches` the tree, has no message with this id.
        """
        read_row = paths.read_tree_row if include_branches else reads.read_message_row

        async def read_rows(reader: Reader) -> Page[Any]:
            return Page([await read_row(reader, self._key, id)])

        [message] = await self._read_page(read_rows, is_one_statement=True)
        return message

    async def around(self, id: str, before: int = 5, after: int = 5) -> Page[Message]:
        """Read a message together with its neighbors.

        Args:
            id: The id of the message.
            before: The maximum number of earlier messages.
            after: The maximum number of later messages.

        Returns:
            The messages in transcript order, with cursors that `page` accepts.

        Raises:
            InvalidArgument: `id` is not a valid identifier, or a count is not from 0 to 100,000.
            NotFound: The transcript has no message with this id.
        """
        validate_limit(before, "before", 0)
        validate_limit(after, "after", 0)
        return await self._read_page(
            lambda reader: pagination.read_neighbors(reader, self._key, id, before, after)
        )

    async def pinned(self) -> list[Message]:
        """Return the pinned messages in transcript order, without reading the others."""
        rows = await fetch_with_media(self._database, reads.SELECT_PINNED, self._key)
        return build_partial_transcript(rows, self._address)

    async def index(self, id: str) -> int:
        """Return the index of a message in the list that `load` returns.

        Args:
            id: The id of the message.

        Raises:
            InvalidArgument: `id` is not a valid identifier.
            NotFound: The transcript has no message with this id.
        """

        async def read_index(transaction: Transaction) -> int:
            row = await reads.read_message_row(transaction, self._key, id)
            header = await read_header(transaction, self._key)
            return await reads.read_message_index(transaction, self._key, header, row.position)

        return await self._database.read(read_index)

    async def slice(self, start: int | None = None, stop: int | None = None) -> list[Message]:
        """Return `(await thread.load())[start:stop]`, without loading the other messages.

        Args:
            start: The index of the first message. A negative index counts from the end.
            stop: The index after the last message. A negative index counts from the end.

        Raises:
            InvalidArgument: `start` or `stop` is not an integer or None.
        """
        if not (isinstance(start, int | None) and isinstance(stop, int | None)):
            raise InvalidArgument(
                f"start and stop must be integers or None, not {start!r:.80} and {stop!r:.80}."
            )
        if stop is None and start is not None and start < 0:
            rows = await pagination.read_last_rows(self._database, self._key, -start)
        else:
            rows = await self._database.read(
                lambda transaction: pagination.read_slice(transaction, self._key, start, stop)
            )
        return build_partial_transcript(rows, self._address)

    async def _read_page(
        self,
        read_rows: Callable[[Reader], Awaitable[Page[Any]]],
        *,
        is_one_statement: bool = False,
        include_media: bool = True,
    ) -> Page[Message]:
        """Decode the rows of `read_rows`. One statement needs a transaction only to read attachments."""

        async def read_with_media(transaction: Transaction) -> Page[Any]:
            page = await read_rows(transaction)
            if include_media:
                page.items[:] = await restore_media(transaction, self._key, page.items)
            return page

        page = await read_rows(self._database) if is_one_statement else None
        if page is None or (include_media and find_split_rows(page.items, 0)):
            page = await self._database.read(read_with_media)
        rows = page.items
        for index in () if include_media else find_split_rows(rows, 0):
            rows[index] = (get_reference_body(rows[index][0]), *rows[index][1:])
        return Page(build_partial_transcript(rows, self._address), page.next, page.previous)
