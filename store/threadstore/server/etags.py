"""Opaque ETags for a thread's revisions, and the evaluation of If-Match."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import HTTPException
from xxhash import xxh3_64_hexdigest

from threadstore import Conflict, InvalidArgument, RevisionToken, Thread

_ENTITY_TAG = r'(?:W/)?("[!#-~]*")'  # A proxy that compresses makes an ETag weak.
_ENTITY_TAG_LIST = re.compile(rf"{_ENTITY_TAG}(?:\s*,\s*{_ENTITY_TAG})*")


def format_etag(token: RevisionToken) -> str:
    # The prefix distinguishes an ETag from a quoted revision number.
    return f'"t{xxh3_64_hexdigest(b"%d:%d" % (token.incarnation, token))}"'


def _build_precondition_error(thread: Thread, current: RevisionToken) -> HTTPException:
    state = f"is now at revision {current}" if current.incarnation else "does not exist"
    return HTTPException(
        412,
        f"Thread {thread.id!r} was changed or deleted since the request's revision, and {state}. "
        "Reload the thread and reapply the change.",
        {"ETag": format_etag(current)},
    )


async def evaluate_if_match(thread: Thread, if_match: str | None) -> RevisionToken | None:
    """Return the `expected_revision` for a request's write, or None if any revision is acceptable.

    Args:
        thread: The thread that the request names.
        if_match: The If-Match header: `*`, or a list of ETags and quoted revision numbers.

    Raises:
        InvalidArgument: `if_match` is malformed.
        HTTPException: 412, if `if_match` does not match the thread's current state.
    """
    if if_match is None:
        return None
    if_match = if_match.strip()
    if if_match != "*" and not _ENTITY_TAG_LIST.fullmatch(if_match):
        raise InvalidArgument(f"If-Match must be an ETag, including its quotes, not {if_match!r:.80}.")
    current = await thread.get_revision_token()
    if if_match == "*" and current.incarnation:
        return None
    if {format_etag(current), f'"{current}"'}.isdisjoint(re.findall(_ENTITY_TAG, if_match)):
        raise _build_precondition_error(thread, current)
    return current


async def require_revision(thread: Thread, expected_revision: int | None) -> None:
    """Raise status 412 if `expected_revision` is given and is not the current revision of `thread`."""
    if expected_revision is not None:
        current = await thread.get_revision_token()
        if not current.matches(expected_revision):
            raise _build_precondition_error(thread, current)


async def run_conditional_write[T](
    thread: Thread, expected_revision: int | None, write: Callable[..., Awaitable[T]], *args: Any
) -> T:
    """Call `write(*args, expected_revision=...)`, and report a stale revision as status 412.

    The store checks the revision inside the write's transaction. Any other `Conflict` propagates.
    """
    try:
        return await write(*args, expected_revision=expected_revision)
    except Conflict:
        await require_revision(thread, expected_revision)
        raise
