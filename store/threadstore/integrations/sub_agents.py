"""Keep a sub-agent out of its caller's thread: track the enclosing tool calls, and hold its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from threadstore import Thread

_caller_threads: ContextVar[tuple[set[tuple[str, str]], ...]] = ContextVar("threadstore_callers", default=())
"""For each enclosing tool call, a set with its agent's owner and thread id, which is emptied on return."""


@contextmanager
def mark_caller(thread: Thread) -> Iterator[None]:
    """Make every agent that runs on `thread` inside this block a sub-agent."""
    caller = {(thread.owner, thread.id)}
    token = _caller_threads.set((*_caller_threads.get(), caller))
    try:
        yield
    finally:
        caller.clear()  # A task that the tool started keeps a copy of the context.
        _caller_threads.reset(token)


def is_caller_thread(thread: Thread) -> bool:
    return any((thread.owner, thread.id) in caller for caller in _caller_threads.get())


class RunMetadata:
    """An in-memory substitute for `thread.metadata`. `values` holds JSON, by namespace and then by key."""

    def __init__(self, values: dict[str, dict[str, Any]] | None = None) -> None:
        self.values = {} if values is None else values

    def get(self, namespace: str, key: str) -> Any:
        return self.values.get(namespace, {}).get(key)

    def set(self, namespace: str, key: str, value: Any) -> None:
        self.values.setdefault(namespace, {})[key] = value

    def delete(self, namespace: str, key: str) -> None:
        self.values.get(namespace, {}).pop(key, None)
