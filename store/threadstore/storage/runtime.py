"""The background work of a store: executing runs, flushing their events, and polling for subscribers.

Tasks and futures belong to one event loop, so each loop has its own `LoopRuntime`. A run on another loop is
treated like a run in another process. No task exists until a run or a subscription needs it.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from threadstore.database.protocol import Database
from threadstore.errors import ThreadstoreError, Unavailable
from threadstore.storage.changes.feed import ChangeFeed
from threadstore.storage.changes.log import read_changes
from threadstore.storage.headers import ThreadKey
from threadstore.storage.periodic import PeriodicTask
from threadstore.storage.runs.cleanup import delete_expired_rows
from threadstore.storage.runs.commits import abandon_if_expired
from threadstore.storage.runs.events import EventCursor, EventPage, read_event_pages
from threadstore.storage.runs.execution import CANCEL_TIMEOUT_SECONDS, Execution
from threadstore.storage.runs.flush import flush_runs
from threadstore.storage.runs.rows import RunRow
from threadstore.storage.runs.settings import RunSettings
from threadstore.storage.termination import register_shutdown, unregister_shutdown

_FLUSH_INTERVAL_SECONDS = 0.1
_EVENT_POLL_INTERVAL_SECONDS = 0.04
_CLEANUP_INTERVAL_SECONDS = 30.0
_FINAL_COMMIT_TIMEOUT_SECONDS = 5.0


class LoopRuntime:
    """The runs and subscriptions of one store on one event loop."""

    def __init__(self, database: Database, settings: RunSettings) -> None:
        self.settings = settings
        self.executions: dict[str, Execution] = {}
        """The runs whose lease this loop holds or is about to take, by token."""
        self.changes = ChangeFeed(database, self._handle_change_poll)
        self.is_closing = False
        self.is_closed = False
        self._database = database
        self._supervisors: dict[asyncio.Task[None], Execution] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._page_requests: dict[asyncio.Future[EventPage | None], EventCursor] = {}
        self._abandoning_tokens: set[str] = set()
        self._next_renewal_time = self._next_cleanup_time = 0.0
        self._flusher = PeriodicTask(
            "flush of run events", _FLUSH_INTERVAL_SECONDS, self.executions.__len__, self._flush_runs
        )
        self._event_poller = PeriodicTask(
            "poll for run events",
            _EVENT_POLL_INTERVAL_SECONDS,
            self._page_requests.__len__,
            self._poll_events,
        )

    def start_task[R](self, coroutine: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        """Start a task that outlives its caller. It runs at once, which keeps writes in call order."""
        task = asyncio.create_task(coroutine, eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._forget_task)
        return task

    def start_execution(self, execution: Execution, supervisor: Coroutine[Any, Any, None]) -> None:
        if self.is_closing:
            supervisor.close()
            raise self._build_closed_error()
        self.executions[execution.request.token] = execution
        self._supervisors[self.start_task(supervisor)] = execution
        register_shutdown(self.shut_down)
        self._flusher.start()
        self._start_cleanup_if_due()

    async def abandon_if_expired(self, thread_key: ThreadKey, token: str) -> RunRow | None:
        """Abandon a run whose lease has expired, and return its current row."""
        retention = self.settings.retention_microseconds
        return await self._database.write(
            lambda transaction: abandon_if_expired(transaction, thread_key, token, retention), repeatable=True
        )

    async def wait_for_page(self, cursor: EventCursor) -> EventPage | None:
        """Wait until a run has events at `cursor`, has ended or has expired. None means it was deleted.

        A subscriber is polled for only while it waits here, so a slow one accumulates nothing.
        """
        if self.is_closed:
            raise self._build_closed_error()
        future: asyncio.Future[EventPage | None] = asyncio.get_running_loop().create_future()
        self._page_requests[future] = cursor
        self._event_poller.start()
        try:
            return await future
        finally:
            del self._page_requests[future]

    async def shut_down(self) -> None:
        """Give the running handlers the grace period, cancel the rest, and end every subscription."""
        self.is_closing = True
        try:
            for execution in list(self.executions.values()):
                await execution.admitted.wait()
                if not execution.released.is_set() and execution.row.status == "queued":
                    execution.request_stop()
            await self._wait_for_supervisors(self.settings.grace_period)
            for execution in self._supervisors.values():
                execution.request_stop()
            await self._wait_for_supervisors(CANCEL_TIMEOUT_SECONDS + _FINAL_COMMIT_TIMEOUT_SECONDS)
        finally:
            self.is_closed = True
            for future in self._page_requests:
                if not future.done():
                    future.set_exception(self._build_closed_error())
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(self._flusher.stop(), self._event_poller.stop(), self.changes.close())
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_FINAL_COMMIT_TIMEOUT_SECONDS)

    async def _wait_for_supervisors(self, timeout: float) -> None:
        if self._supervisors:
            await asyncio.wait(self._supervisors, timeout=timeout)

    def _forget_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if self._supervisors.pop(task, None) and not self._supervisors:
            unregister_shutdown(self.shut_down)
        if not task.cancelled():
            task.exception()  # The caller that would have received it may have been cancelled.

    async def _flush_runs(self) -> None:
        executions = [execution for execution in self.executions.values() if execution.admitted.is_set()]
        if not executions:
            return
        pending = [execution.collect_flush() for execution in executions]
        start_time = time.monotonic()
        is_renewal_due = start_time >= self._next_renewal_time
        states, flushed_tokens = await flush_runs(
            self._database, pending, self.settings.lease_microseconds if is_renewal_due else None
        )
        if is_renewal_due:
            self._next_renewal_time = start_time + self.settings.renewal_interval
        for execution, flush in zip(executions, pending, strict=True):
            if flush.token in flushed_tokens:
                execution.confirm_flush(flush)
            execution.apply_state(states.get(flush.token))
        self._start_cleanup_if_due()

    async def _poll_events(self) -> None:
        requests = dict(self._page_requests)
        pages = await read_event_pages(self._database, set(requests.values()))
        for future, cursor in requests.items():
            page = pages.get(cursor)
            if not future.done() and (page is None or not page.is_idle):
                future.set_result(page)

    def _handle_change_poll(self, expired_runs: list[tuple[ThreadKey, str]]) -> None:
        self._start_abandonments(expired_runs)
        self._start_cleanup_if_due()

    def _start_abandonments(self, expired_runs: list[tuple[ThreadKey, str]]) -> None:
        """Abandon the runs in separate tasks, because each may wait for its thread's lock."""
        for thread_key, token in expired_runs:
            if len(self._abandoning_tokens) >= self._database.max_concurrency * 2:
                return
            if token not in self.executions and token not in self._abandoning_tokens:
                self._abandoning_tokens.add(token)
                task = self.start_task(self.abandon_if_expired(thread_key, token))
                task.add_done_callback(partial(self._forget_abandonment, token))

    def _forget_abandonment(self, token: str, _: asyncio.Task[Any]) -> None:
        self._abandoning_tokens.discard(token)

    def _start_cleanup_if_due(self) -> None:
        if (now := time.monotonic()) >= self._next_cleanup_time and not self.is_closing:
            interval = max(_FLUSH_INTERVAL_SECONDS, self.settings.event_retention)
            self._next_cleanup_time = now + min(_CLEANUP_INTERVAL_SECONDS, interval)
            self.start_task(self._clean_up())

    async def _clean_up(self) -> None:
        """Delete expired rows, and abandon the expired runs that no reader has noticed."""
        with suppress(ThreadstoreError):  # The next cleanup tries again.
            while await self._database.write(delete_expired_rows, repeatable=True):
                pass
            for thread_key, token in (await read_changes(self._database, None)).expired_runs:
                if token not in self.executions:
                    await self.abandon_if_expired(thread_key, token)

    def _build_closed_error(self) -> Unavailable:
        return Unavailable(f"The store on {self._database.name} is closing or closed.")


class Runtime:
    """The `LoopRuntime` of each event loop that uses one store. Its scoped stores share it."""

    def __init__(self, database: Database, settings: RunSettings) -> None:
        self._database = database
        self._settings = settings
        self._loop_runtimes: dict[asyncio.AbstractEventLoop, LoopRuntime] = {}

    def get_loop_runtime(self) -> LoopRuntime:
        loop = asyncio.get_running_loop()
        if (runtime := self._loop_runtimes.get(loop)) is None:
            for other_loop in list(self._loop_runtimes):
                if other_loop.is_closed():
                    self._loop_runtimes.pop(other_loop, None)
            runtime = self._loop_runtimes[loop] = LoopRuntime(self._database, self._settings)
        return runtime

    async def shut_down(self) -> None:
        """Shut down the runtime of every loop that is running. The store may be opened again afterwards."""
        running_loop = asyncio.get_running_loop()
        try:
            await asyncio.gather(
                *(
                    runtime.shut_down()
                    if loop is running_loop
                    else asyncio.wrap_future(asyncio.run_coroutine_threadsafe(runtime.shut_down(), loop))
                    for loop, runtime in list(self._loop_runtimes.items())
                    if loop.is_running()
                ),
                return_exceptions=True,  # A loop that stops meanwhile cancels its shutdown.
            )
        finally:
            self._loop_runtimes.clear()
