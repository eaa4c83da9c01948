"""The state that the methods of `Store` and `Thread` share, whichever module defines them."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from threadstore.database.protocol import Database, Transaction, require_unbound
from threadstore.database.tables import ROOT_ID
from threadstore.errors import NotFound
from threadstore.storage.headers import (
    MISSING_HEADER,
    ThreadCache,
    ThreadKey,
    lock_header,
    require_revision,
)
from threadstore.storage.writes import (
    WriteOutcome,
    WriteResult,
    wait_for_earlier_writes,
)
from threadstore.telemetry import SpanAttributes, trace_method
from threadstore.validation import validate_identifier, validate_revision

if TYPE_CHECKING:
    from threadstore.storage.runtime import LoopRuntime, Runtime

DEFAULT_OWNER = ""


class StoreHandle:
    """The attributes of a `Store`. A scoped store shares all but `owner` with its parent."""

    owner: str
    _database: Database
    _cache: ThreadCache
    _runtime: Runtime

    def _get_runtime(self) -> LoopRuntime:
        require_unbound(self._database, "runs and watches")
        return self._runtime.get_loop_runtime()


class ThreadHandle:
    """The attributes of a `Thread`."""

    def __init__(self, store: StoreHandle, id: str) -> None:
        self.id = validate_identifier(id, "A thread id")
        self.owner = store.owner
        self._store = store
        self._database = store._database
        self._cache = store._cache
        self._key = ThreadKey(owner=self.owner, thread_id=self.id)
        self._address = (self._database.name, self.owner, self.id)

    async def _run_locked(
        self,
        operation: Callable[..., Awaitable[WriteOutcome]],
        expected_revision: int | None,
        *arguments: Any,
        allow_missing: bool = False,
    ) -> WriteResult:
        """Lock the thread, and call `operation(transaction, thread_key, header, *arguments)`."""
        validate_revision(expected_revision, "expected_revision")

        async def write_under_lock(transaction: Transaction) -> WriteOutcome:
            header = await lock_header(transaction, self._key)
            if header is MISSING_HEADER and not allow_missing:
                raise NotFound(f"There is no thread {self.id!r}.")
            require_revision(self._key, header, expected_revision)
            return await operation(transaction, self._key, header, *arguments)

        await wait_for_earlier_writes(self._address)
        result, header = await self._database.write(write_under_lock)
        self._cache.set_header(self._address, header)
        return result


def _describe_thread(thread: ThreadHandle) -> SpanAttributes:
    return {"thread": thread.id, "database": thread._database.kind}


def _describe_write(result: WriteResult) -> SpanAttributes:
    return {name: getattr(result, name) for name in ("revision", "inserted", "updated", "moved", "deleted")}


def validate_parent_id(parent_id: str | None) -> str:
    return ROOT_ID if parent_id is None else validate_identifier(parent_id, "parent_id")


trace_call = trace_method(_describe_thread)
trace_read = trace_method(_describe_thread, lambda items: {"messages": len(items)})
trace_write = trace_method(_describe_thread, _describe_write)
