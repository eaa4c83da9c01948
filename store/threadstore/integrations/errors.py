"""Errors that several integrations raise."""

from threadstore import Conflict, Thread


def build_deleted_thread_error(thread: Thread) -> Conflict:
    return Conflict(
        f"Thread {thread.id!r} was deleted, so the run that was in progress cannot continue. "
        "Start a run with a new user message."
    )
