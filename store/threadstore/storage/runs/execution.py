"""The part of a run that lives in the process that started it: its tasks, its events and its commits."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from threadstore.database.protocol import Operation, Transaction
from threadstore.database.tables import ROOT_ID
from threadstore.errors import Conflict, ThreadstoreError, Unavailable
from threadstore.invalidation import acquire_token
from threadstore.messages.models import ValidatedMessage
from threadstore.storage.runs.admission import Admission, RunRequest, StoredInput, admit_run, start_queued_run
from threadstore.storage.runs.commits import Commit, CommitOutcome, Ending, Rejection, apply_commit
from threadstore.storage.runs.events import EventBuffer, EventRange
from threadstore.storage.runs.flush import PendingFlush, RunState
from threadstore.storage.runs.partial_usage import PartialUsage, add_reply_estimate, append_usage_line
from threadstore.storage.runs.replies import decode_partial_reply, encode_partial_reply, list_stored_ids
from threadstore.storage.runs.rows import RunRow, read_run
from threadstore.storage.usage import UsageRecord
from threadstore.storage.writes import WriteResult
from threadstore.telemetry import logger

if TYPE_CHECKING:
    from threadstore.storage.handles import ThreadHandle
    from threadstore.storage.runtime import LoopRuntime

CANCEL_TIMEOUT_SECONDS = 3.0
"""The time that a cancelled handler has to return, after which the run ends without it."""
_RETRY_SECONDS = 60.0
_RETRY_DELAY_SECONDS = 0.25
_BUFFER_LIFETIME_SECONDS = 1.0
_MAX_UNCOMMITTED_CHARACTERS = 4 * 2**20
_EVENTS_PER_YIELD = 256

_REJECTION_REASONS: dict[Rejection, str] = {
    "deleted": "its thread was deleted",
    "erased": "a message of its thread was erased, which cancelled it",
    "abandoned": "its lease expired, and it was abandoned. Its messages were stored as an inactive branch",
    "ended": "it has ended",
    "leaf_removed": "the message that it answers was removed. Restoring it brings back the reply",
}


class Execution:
    """One run that this event loop executes. It holds the lease until the run ends or is fenced."""

    def __init__(self, runtime: LoopRuntime, thread: ThreadHandle, request: RunRequest) -> None:
        self.request = request
        self.row = RunRow(request.run_id, 0, request.token, None, "queued", ROOT_ID, "[]", ROOT_ID, 0)
        """A placeholder until the run is stored."""
        self.events = EventBuffer()
        self.admitted = asyncio.Event()
        self.admission: Admission | BaseException = asyncio.CancelledError()
        self.released = asyncio.Event()
        """Set when the run has ended, or this process has lost it."""
        self.exception: BaseException | None = None
        self.get_partial_reply: Callable[[], Any] | None = None
        self.partial_usage: PartialUsage | None = None
        self.leaf_id = ROOT_ID
        """Unlike the stored leaf, it does not move to the partial reply that an abandonment stores."""
        self._runtime = runtime
        self._thread = thread
        self._content_token = acquire_token(thread._address)
        self._rejection: Rejection | None = None
        self._is_ending = False
        self._is_committing_events = False
        """True while a commit has reserved the next sequence numbers for events that are not in memory."""
        self._stop_signal: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._commit_lock = asyncio.Lock()
        self._commit_number = 0
        self._registered_ids: dict[str, str] = {}
        """The id under which each record that ended a `PartialUsage` is stored, if it is committed again."""
        self._next_sample_time = 0.0
        self._stored_sample_hash = hash("[]")

    async def supervise(
        self, call_handler: Callable[[], Awaitable[Any]], wait_for_run: Callable[[RunRow], Awaitable[Any]]
    ) -> None:
        """Store the run, execute it unless it existed already, and store how it ended."""
        try:
            if (stored_input := await self._admit()) is None:
                return
            work = asyncio.create_task(self._execute(stored_input, call_handler, wait_for_run))
            signals: list[asyncio.Future[Any]] = [work, self._stop_signal]
            # When its event loop shuts down, this task is cancelled, and must still store the partial reply.
            with suppress(asyncio.CancelledError):
                await asyncio.wait(signals, return_when=asyncio.FIRST_COMPLETED)
            if not (is_finished := work.done()):
                if not work.cancelling():
                    work.cancel()
                await asyncio.wait([work], timeout=CANCEL_TIMEOUT_SECONDS)
            await self._end_run(
                work.result() if is_finished and not work.cancelled() else Ending("cancelled")
            )
        finally:
            if not self.released.is_set():
                self.events.discard()
                self._release()

    def request_stop(self) -> None:
        if not self._stop_signal.done():
            self._stop_signal.set_result(None)

    async def emit_event(self, line: str) -> None:
        while self.events.uncommitted_size > _MAX_UNCOMMITTED_CHARACTERS:
            await self.events.wait_for_commit()
        if self.may_be_destroyed:
            await self.refresh_state()
        while self._is_committing_events:
            async with self._commit_lock:
                pass
        if self._rejection == "abandoned":
            return  # The handler must go on, so that its reply is stored.
        if self._rejection or self._is_ending or self.released.is_set():
            raise self._build_conflict(self._rejection or "ended")
        # A handler that never suspends would otherwise starve its subscribers and the flush.
        if self.events.add_event(line) % _EVENTS_PER_YIELD == _EVENTS_PER_YIELD - 1:
            await asyncio.sleep(0)

    @property
    def may_be_destroyed(self) -> bool:
        """True if this process has erased or deleted messages of the owner since the last check."""
        return not self._content_token.is_valid

    async def refresh_state(self) -> None:
        content_token = acquire_token(self._thread._address)
        self.apply_state(await read_run(self._thread._database, self.request.token))
        self._content_token = content_token

    def apply_state(self, state: RunState | RunRow | None) -> None:
        """React to what another writer did to the run. None means that its thread was deleted."""
        if state is None:
            # Until then the handler's next call raises `Conflict`, which tells it more than a cancellation.
            self._reject("deleted", stop_delay=CANCEL_TIMEOUT_SECONDS)
        elif state.erased:
            self._reject("erased", stop_delay=0)
        elif state.status == "abandoned":
            self._reject("abandoned", stop_delay=None)
        elif state.cancel_requested and not self.released.is_set():
            self.request_stop()

    def collect_flush(self) -> PendingFlush:
        """Return the uncommitted events, and a sample of the partial reply if one is due and has changed."""
        sample = None
        if (now := time.monotonic()) >= self._next_sample_time:
            sample = self._sample_partial_reply()
            if sample is not None:
                self._next_sample_time = now + self._runtime.settings.renewal_interval
            usage = self.partial_usage.sample_record() if self.partial_usage else None
            sample = append_usage_line(sample or "[]", usage)
            if hash(sample) == self._stored_sample_hash:
                sample = None
        events = self.events.get_uncommitted()
        return PendingFlush(self._thread._key, self.request.token, events, self.leaf_id, sample)

    def confirm_flush(self, flush: PendingFlush) -> None:
        self.events.mark_committed(flush.events.end)
        if flush.partial_reply is not None and flush.leaf_id == self.leaf_id:
            self._stored_sample_hash = hash(flush.partial_reply)

    async def commit(
        self,
        batch: Sequence[ValidatedMessage] = (),
        usage: UsageRecord | None = None,
        ending: Ending | None = None,
        last_events: Sequence[str] = (),
        fields: str | None = None,
    ) -> WriteResult:
        """Write for the handler. If the handler is cancelled meanwhile, the write still completes."""
        task = self._runtime.start_task(self._write_commit(batch, usage, ending, last_events, fields))
        await asyncio.wait([task])
        outcome = task.result()
        is_usage_only = not (batch or ending) and outcome.rejection != "deleted"
        if outcome.rejection and not is_usage_only:
            raise self._build_conflict(outcome.rejection)
        return outcome.result

    async def retry_while_unavailable[R](self, call: Callable[[], Awaitable[R]]) -> R:
        """Repeat `call` for up to `_RETRY_SECONDS`, so that the run outlasts a restart of the database."""
        deadline = time.monotonic() + _RETRY_SECONDS
        while True:
            try:
                return await call()
            except Unavailable:
                if self._runtime.is_closed or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _admit(self) -> StoredInput | None:
        attempts: list[Admission] = []

        async def write_run(transaction: Transaction) -> Admission:
            runtime, thread_key = self._runtime, self._thread._key
            admission = await admit_run(
                transaction, thread_key, self.request, runtime.settings, runtime.executions
            )
            if admission.stored_input is not None:
                attempts.append(admission)
            return attempts[-1] if admission.row.token == self.request.token else admission

        try:
            self.admission = admission = await self._thread._database.write(write_run, repeatable=True)
        except Exception as error:
            self.admission = error
            return None
        finally:
            self.admitted.set()
        self.row, self.leaf_id = admission.row, admission.row.leaf_id
        if admission.header is not None:
            self._thread._cache.set_header(self._thread._address, admission.header)
        return admission.stored_input

    async def _execute(
        self,
        stored_input: StoredInput,
        call_handler: Callable[[], Awaitable[Any]],
        wait_for_run: Callable[[RunRow], Awaitable[Any]],
    ) -> Ending:
        try:
            while self.row.status == "queued":
                row, earlier_row = await self._write_with_retries(
                    lambda transaction: start_queued_run(
                        transaction, self._thread._key, self.request, stored_input
                    )
                )
                self.apply_state(row)
                if row is None or self._rejection or row.cancel_requested:
                    return Ending("cancelled")
                self.row, self.leaf_id = row, row.leaf_id
                if earlier_row is not None:
                    with suppress(Unavailable):
                        await wait_for_run(earlier_row)
            await call_handler()
        except Exception as error:
            self.exception = error
            if not (self._rejection and isinstance(error, Conflict)):
                logger.exception("The handler of run %r of thread %r failed.", self.row.id, self._thread.id)
            # Another library's message may quote a credential, and any reader of the run can see this one.
            message = str(error) if isinstance(error, ThreadstoreError) else None
            return build_failure(type(error).__name__, message)
        return Ending("completed")

    async def _end_run(self, ending: Ending) -> None:
        async with self._commit_lock:  # The handler's last write may have ended the run.
            if self.released.is_set() and self.partial_usage is None:
                return
        try:
            await self._write_commit((), None, ending, (), None)
        except Exception:
            logger.exception(
                "The end of run %r of thread %r could not be stored, so it will be abandoned.",
                self.row.id,
                self._thread.id,
            )

    async def _write_commit(
        self,
        batch: Sequence[ValidatedMessage],
        usage: UsageRecord | None,
        ending: Ending | None,
        last_events: Sequence[str],
        fields: str | None,
    ) -> CommitOutcome:
        get_partial_reply, partial_usage = self.get_partial_reply, self.partial_usage
        async with self._commit_lock:
            if is_partial := ending is not None and not batch:
                batch = decode_partial_reply(self._sample_partial_reply())
            is_usage_registered = False
            if partial_usage is not None:
                if usage is None and ending and (usage := partial_usage.sample_record()):
                    usage = add_reply_estimate(usage, batch)
                if usage is not None and usage.purpose == "reply":
                    self._registered_ids.setdefault(usage.id, partial_usage.record_id)
            if usage is not None and (registered_id := self._registered_ids.get(usage.id)):
                usage, is_usage_registered = usage._replace(id=registered_id), True
            start, lines = self.events.get_uncommitted()
            self._commit_number += 1
            commit = Commit(
                number=self._commit_number,
                leaf_id=self.leaf_id,
                batch=batch,
                is_partial=is_partial,
                usage=usage,
                is_usage_registered=is_usage_registered,
                events=EventRange(start, [*lines, *last_events]),
                ending=ending,
                fields=self.row.fields if fields is None else fields,
            )
            self._is_ending, self._is_committing_events = ending is not None, bool(last_events)
            try:
                outcome = await self._apply_commit(commit)
            finally:
                self._is_ending = self._is_committing_events = False
            self._thread._cache.set_header(self._thread._address, outcome.header)
            if (is_usage_registered or ending) and self.partial_usage is partial_usage:
                self.partial_usage = None
            if stored_ids := list_stored_ids(outcome.result):
                self.leaf_id = stored_ids[-1]
                self._stored_sample_hash, self._next_sample_time = hash("[]"), 0.0
                if self.get_partial_reply is get_partial_reply:
                    self.get_partial_reply = None
            if outcome.rejection or self.released.is_set():
                self.apply_state(outcome.row)
            elif outcome.row is not None:
                self._confirm_commit(outcome.row, commit, last_events)
            return outcome

    def _confirm_commit(self, row: RunRow, commit: Commit, last_events: Sequence[str]) -> None:
        self.row = row
        for line in last_events:
            self.events.add_event(line)
        self.events.mark_committed(commit.events.end)
        if commit.ending:
            self.events.close()
            # A slow subscriber must not keep text that another process may erase.
            asyncio.get_running_loop().call_later(_BUFFER_LIFETIME_SECONDS, self.events.discard)
            self._release()

    async def _apply_commit(self, commit: Commit) -> CommitOutcome:
        attempts: list[CommitOutcome] = []
        thread_key, retention = self._thread._key, self._runtime.settings.retention_microseconds

        async def write_commit(transaction: Transaction) -> CommitOutcome:
            if outcome := await apply_commit(transaction, thread_key, self.request.token, commit, retention):
                attempts.append(outcome)
            return attempts[-1]

        return await self._write_with_retries(write_commit)

    async def _write_with_retries[R](self, operation: Operation[R]) -> R:
        database = self._thread._database
        return await self.retry_while_unavailable(lambda: database.write(operation, repeatable=True))

    def _sample_partial_reply(self) -> str | None:
        if self.get_partial_reply is None:
            return None
        try:
            return encode_partial_reply(self.get_partial_reply())
        except Exception:
            logger.exception(
                "The partial reply of run %r of thread %r is invalid.", self.row.id, self._thread.id
            )
            return None

    def _reject(self, rejection: Rejection, stop_delay: float | None) -> None:
        self.events.discard()
        if self._rejection in (None, "abandoned"):
            self._rejection = rejection
            if stop_delay is not None and self.row.is_active:
                asyncio.get_running_loop().call_later(stop_delay, self.request_stop)
            self._release()

    def _release(self) -> None:
        self._runtime.executions.pop(self.request.token, None)
        self.released.set()

    def _build_conflict(self, rejection: Rejection) -> Conflict:
        reason = _REJECTION_REASONS[rejection]
        return Conflict(f"Run {self.row.id!r} of thread {self._thread.id!r} cannot write: {reason}.")


def build_failure(error_type: str, error_message: str | None) -> Ending:
    """Return the ending of a failed run, with a message that both databases can store."""
    if error_message is not None:
        error_message = error_message[:2000].replace("\0", "").encode(errors="replace").decode()
    return Ending("failed", error_type, error_message)
