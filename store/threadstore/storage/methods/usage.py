"""The methods that record and sum the token usage of model calls."""

import reprlib
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from threadstore.errors import InvalidArgument
from threadstore.storage.handles import DEFAULT_OWNER, StoreHandle
from threadstore.storage.headers import ThreadKey
from threadstore.storage.usage import (
    UsageTotal,
    create_usage_record,
    insert_usage,
    read_usage_totals,
    validate_groups,
)
from threadstore.validation import validate_identifier, validate_period


class StoreUsageMethods(StoreHandle):
    """The token usage of an owner."""

    async def record_usage(
        self, usage: Any, *, model: str | None = None, purpose: str = "reply", thread: str | None = None
    ) -> None:
        """Record the usage of one model call. Summaries and `stream_reply` record their own.

        Args:
            usage: A `Usage`, or a provider's response or usage object, as an SDK object or a dict.
            model: The model's name. By default, the one that the response names.
            purpose: `reply`, `summary`, `title`, or a name of your own.
            thread: The id of the thread that the call was for, if any. The thread need not exist.

        Raises:
            InvalidArgument: `usage` has no valid token counts, or another argument is not an identifier.
        """
        thread_id = "" if thread is None else validate_identifier(thread, "thread")
        thread_key = ThreadKey(owner=self.owner, thread_id=thread_id)
        record = create_usage_record(usage, model, purpose)
        await self._database.write(
            lambda transaction: insert_usage(transaction, thread_key, record), repeatable=True
        )

    async def get_usage(
        self,
        group_by: str | Iterable[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        *,
        thread: str | None = None,
        all_owners: bool = False,
    ) -> list[UsageTotal]:
        """Sum the token usage of this owner's model calls, including those of deleted threads.

        Args:
            group_by: Any of `owner`, `thread`, `model`, `day` and `purpose`.
            since: Only calls at or after this time. A naive datetime is in local time.
            until: Only calls before this time.
            thread: Only the calls for the thread with this id.
            all_owners: Whether to include every owner's calls. This needs an unscoped store.

        Returns:
            One total per group, sorted by `group_by`. Without `group_by`, exactly one total.

        Raises:
            InvalidArgument: An argument is invalid, or `all_owners` is true and this store is scoped.
        """
        if not isinstance(all_owners, bool):
            raise InvalidArgument(f"all_owners must be True or False, not {reprlib.repr(all_owners)}.")
        if all_owners and self.owner != DEFAULT_OWNER:
            raise InvalidArgument(
                f"This store is confined to {self.owner!r}. Pass all_owners=True on the unscoped store."
            )
        return await read_usage_totals(
            self._database,
            None if all_owners else self.owner,
            None if thread is None else validate_identifier(thread, "thread"),
            validate_groups(group_by),
            validate_period(since, until),
        )
