"""The errors that threadstore raises. A provider's errors, `StreamError` included, are not among them.

ThreadstoreError
├── InvalidArgument     a bad URL, name, budget or option
├── InvalidMessage      a message that cannot be stored
│   └── UnknownFormat   ... or cannot be compacted
├── Conflict            a write that would overwrite a concurrent one
├── NotFound
├── CorruptData
├── SchemaMismatch
├── Unavailable         the database cannot be reached or written
└── ContextTooLarge
"""


class ThreadstoreError(Exception):
    """The base class of threadstore's own errors. `StreamError`, which is a provider's, is not one."""


class InvalidArgument(ThreadstoreError, ValueError):
    """A URL, name, budget or option is invalid."""


class InvalidMessage(ThreadstoreError, ValueError):
    """A message or value was rejected. Nothing was written."""


class UnknownFormat(InvalidMessage):
    """The messages need compaction, but are in no registered format."""


class Conflict(ThreadstoreError):
    """The write conflicts with the stored state. Nothing was written."""


class NotFound(ThreadstoreError, LookupError):
    """The thread, message or revision does not exist."""


class CorruptData(ThreadstoreError):
    """A row or the database file is corrupt."""


class SchemaMismatch(ThreadstoreError):
    """The database's schema is not the one that this release uses."""


class Unavailable(ThreadstoreError):
    """The database cannot be reached, read or written."""

    def __init__(self, *arguments: object, in_doubt: bool = False) -> None:
        super().__init__(*arguments)
        self.in_doubt = in_doubt
        """True if the call was a write that may have committed."""


class ContextTooLarge(ThreadstoreError):
    """No view fits the budget, or the provider also rejected the compacted view."""

    def __init__(self, message: str, *, tokens: int | None = None, budget: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
        """The token count of the messages that could not be reduced."""
        self.budget = budget
        """The token budget that the view had to fit."""


def build_corruption_error(thread_id: str, detail: str) -> CorruptData:
    return CorruptData(f"Thread {thread_id!r} is corrupt: {detail}. Run `threadstore verify`.")


def build_count_mismatch_error(
    thread_id: str, message_count: int, row_count: int, scope: str = ""
) -> CorruptData:
    return build_corruption_error(
        thread_id, f"message_count is {message_count}, but the query{scope} returned {row_count} rows"
    )
