"""The validated arguments of a search."""

import reprlib
from datetime import datetime
from typing import Any

from threadstore.errors import InvalidArgument
from threadstore.storage.search.query import ClauseMatcher, parse_query
from threadstore.storage.search.ranges import BRANCHES, TRANSCRIPT
from threadstore.storage.search.segments import MESSAGE_ROLES, TITLE_ROLE
from threadstore.validation import validate_integer, validate_period


class SearchRequest:
    """A query, its filters, and its scope: a thread, an owner if `thread_id` is None, or else every owner.

    Raises:
        InvalidArgument: An argument is invalid.
    """

    def __init__(
        self,
        owner: str | None,
        thread_id: str | None,
        query: str,
        limit: int,
        *,
        role: str | None,
        tool: str | None,
        since: datetime | None,
        until: datetime | None,
        include_branches: bool,
        offset: int,
    ) -> None:
        if role is not None and role not in MESSAGE_ROLES:
            raise InvalidArgument(f"role must be one of {MESSAGE_ROLES}, not {reprlib.repr(role)}.")
        if tool is not None and not (isinstance(tool, str) and tool):
            raise InvalidArgument(f"tool must be a tool's name, not {reprlib.repr(tool)}.")
        self.owner, self.thread_id, self.query, self.role, self.tool = owner, thread_id, query, role, tool
        self.offset = validate_integer(offset, "offset", minimum=0)
        self.stop = offset + validate_integer(limit, "limit", minimum=1)
        """The number of hits that the search has to find, including those that `offset` skips."""
        self.include_branches = validate_boolean(include_branches, "include_branches")
        self.clauses = parse_query(query)
        self.matcher = ClauseMatcher(self.clauses)
        self.has_period = since is not None or until is not None
        self.params: dict[str, Any] = {
            "owner": owner,
            "thread_id": thread_id,
            "last": (BRANCHES if include_branches else TRANSCRIPT).last,
            **validate_period(since, until),
        }

    def accepts_role(self, role: str) -> bool:
        if role == TITLE_ROLE:  # A title identifies a thread, so it is no result within one.
            return self.thread_id is self.role is self.tool is None
        return self.role in (None, role)

    def accepts_time(self, created_at: int) -> bool:
        return not self.has_period or bool(self.params["since"] <= created_at < self.params["until"])


def validate_boolean(value: bool, name: str) -> bool:
    if type(value) is not bool:
        raise InvalidArgument(f"{name} must be True or False, not {reprlib.repr(value)}.")
    return value
