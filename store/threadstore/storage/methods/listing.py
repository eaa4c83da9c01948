"""The methods for a thread's title and fields, and for lists of threads."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Literal

from threadstore.database.protocol import Transaction
from threadstore.messages.models import validate_fields
from threadstore.messages.serialization import Json
from threadstore.storage.fields import capture_changes, merge_fields
from threadstore.storage.handles import (
    StoreHandle,
    ThreadHandle,
)
from threadstore.storage.headers import lock_header, require_revision
from threadstore.storage.listing import (
    Stats,
    ThreadInfo,
    ThreadQuery,
    read_info,
    read_stats,
    update_info,
    validate_title,
)
from threadstore.storage.pagination import Page
from threadstore.storage.writes import wait_for_earlier_writes
from threadstore.validation import validate_identifier, validate_revision


class ThreadInfoMethods(ThreadHandle):
    """A thread's title and fields."""

    async def info(self) -> ThreadInfo | None:
        """Return the thread's title, fields and totals, or None if the thread does not exist."""
        return await read_info(self._database, self._key)

    async def update(
        self, *, title: str | None = None, fields: Json | None = None, expected_revision: int | None = None
    ) -> ThreadInfo:
        """Replace the title or the fields. None keeps the current value, and an empty value clears it.

        This creates the thread if it does not exist, and does not change its revision.

        Args:
            title: The new title, of at most 10,000 characters.
            fields: The new JSON object about the thread.
            expected_revision: If given, the revision that the thread must be at.

        Returns:
            The thread's information after the update.

        Raises:
            InvalidArgument: `title` is not a string that can be stored.
            InvalidMessage: `fields` is not a JSON object that can be stored.
            Conflict: The thread is not at `expected_revision`.
        """
        column_values = {}
        if title is not None:
            column_values["title"] = validate_title(title) or None
        if fields is not None:
            column_values["fields"] = validate_fields(fields, f"Thread {self.id!r}")
        return await self._write_at_revision(
            expected_revision, lambda transaction: update_info(transaction, self._key, column_values)
        )

    async def update_fields(
        self, fields: Json, message_id: str | None = None, *, expected_revision: int | None = None
    ) -> Json:
        """Atomically merge `fields` into the fields of the thread, or of one message on any branch.

        This creates no revision and does not change the order of threads. Without `message_id`, it creates
        the thread if it does not exist.

        Args:
            fields: The top-level keys to set. A value of None deletes its key.
            message_id: The message to update, or None for the thread.
            expected_revision: If given, the revision that the thread must be at.

        Returns:
            All of the fields after the merge.

        Raises:
            InvalidArgument: `message_id` is not a valid identifier.
            InvalidMessage: `fields` is not a JSON object that can be stored.
            NotFound: The thread has no message `message_id`.
            Conflict: The thread is not at `expected_revision`.
        """
        changes = capture_changes(fields)
        if message_id is not None:
            validate_identifier(message_id, "message_id")
        await wait_for_earlier_writes(self._address)
        return await self._write_at_revision(
            expected_revision, lambda transaction: merge_fields(transaction, self._key, changes, message_id)
        )

    async def _write_at_revision[T](
        self, expected_revision: int | None, write: Callable[[Transaction], Awaitable[T]]
    ) -> T:
        validate_revision(expected_revision, "expected_revision")

        async def write_if_expected(transaction: Transaction) -> T:
            if expected_revision is not None:
                header = await lock_header(transaction, self._key, create=True)
                require_revision(self._key, header, expected_revision)
            return await write(transaction)

        return await self._database.write(write_if_expected)


class StoreListingMethods(StoreHandle):
    """Lists and totals of an owner's threads."""

    async def threads(
        self,
        *,
        limit: int = 50,
        cursor: str | None = None,
        title: str | None = None,
        id_contains: str | None = None,
        fields: Json | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        oldest_first: bool = False,
        order_by: Literal["updated_at", "created_at"] = "updated_at",
        include_preview: bool = False,
    ) -> Page[ThreadInfo]:
        """List this owner's threads, most recently updated first, optionally filtered by title or fields.

        Args:
            limit: The maximum number of threads, from 1 to 100,000.
            cursor: The `next` cursor of the previous page.
            title: Only threads whose title contains this text, ignoring case.
            id_contains: Only threads whose id contains this text, ignoring case.
            fields: Only threads whose fields include each of these keys, with an equal value.
            since: Only threads last updated at or after this time. A naive datetime is in local time.
            until: Only threads last updated before this time.
            oldest_first: Whether to list the threads in ascending order.
            order_by: The time to sort by. With `created_at`, a write never moves a thread between pages.
            include_preview: Whether to set each thread's `preview`, in the same query.

        Returns:
            The threads, with the cursor of the next page.

        Raises:
            InvalidArgument: `limit`, `cursor`, `order_by` or a filter is invalid.
            InvalidMessage: `fields` contains a value that is not JSON.
            CorruptData: A thread's stored title or fields cannot be decoded.
        """
        query = ThreadQuery(
            limit=limit,
            cursor=cursor,
            title=title,
            id_contains=id_contains,
            fields=fields,
            since=since,
            until=until,
            oldest_first=oldest_first,
            order_by=order_by,
            include_preview=include_preview,
        )
        if not query.has_filters:  # One statement needs no transaction.
            return await query.read_page(self._database, self.owner)
        return await self._database.read(lambda transaction: query.read_page(transaction, self.owner))

    async def stats(self) -> Stats:
        """Return the numbers of threads, messages, tokens, superseded rows and drafts of this owner."""
        return await read_stats(self._database, self.owner)
