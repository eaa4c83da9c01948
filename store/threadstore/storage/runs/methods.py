"""The methods of `Thread` that start and find runs."""

import reprlib
from collections.abc import Awaitable, Callable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, cast, get_args

from threadstore.database.protocol import require_unbound
from threadstore.errors import InvalidArgument, NotFound
from threadstore.messages.models import generate_id
from threadstore.messages.serialization import Json
from threadstore.storage.handles import ThreadHandle, trace_call, validate_parent_id
from threadstore.storage.metadata import MetadataValues, validate_metadata_update
from threadstore.storage.runs.admission import ConflictPolicy, RunRequest
from threadstore.storage.runs.execution import Execution
from threadstore.storage.runs.rows import RunRow, find_run, read_runs_before
from threadstore.storage.runs.run import Run, validate_run_fields
from threadstore.storage.writes import validate_write_batch
from threadstore.validation import MAX_INT64, validate_identifier, validate_limit, validate_revision

if TYPE_CHECKING:
    from threadstore.storage.thread import Thread

_POLICIES = get_args(ConflictPolicy.__value__)


class RunMethods(ThreadHandle):
    @trace_call
    async def start_run(
        self,
        handler: Callable[[Run], Awaitable[Any]],
        *messages: Any,
        parent_id: str | EllipsisType | None = ...,
        idempotency_key: str | None = None,
        on_conflict: ConflictPolicy = "reject",
        run_id: str | None = None,
        fields: Json | None = None,
        expected_revision: int | None = None,
        metadata: MetadataValues | None = None,
        expected_metadata: MetadataValues | None = None,
    ) -> Run:
        """Store input messages and take a lease in one commit, and call `handler` in a task of its own.

        The task outlives the caller, even a cancelled one.

        Args:
            handler: An async function that receives the `Run`.
            *messages: The input, as dicts, Pydantic models or `Message` objects.
            parent_id: The message to continue from, or None for the root. By default, the transcript's end.
                What followed it becomes an inactive branch, so with no messages this regenerates a reply.
            idempotency_key: If a run of this thread has this key, it is returned and nothing else happens.
            on_conflict: What to do if another run is active: `reject` this one, `enqueue` it, `interrupt`
                the other, or run on a `branch` beside it, which requires `parent_id`.
            run_id: The run's id, unique in its thread. By default, one is generated.
            fields: Your own JSON object about the run, of at most 64 KiB. An erase does not clear it.
            expected_revision: Start only if the thread is at this revision.
            metadata: Values by (namespace, key), set in the same commit. None as a value deletes the entry.
            expected_metadata: Start only if these entries have these values. None matches a missing entry.

        Returns:
            The run. Its `is_new` is False if `idempotency_key` was known.

        Raises:
            InvalidMessage: A message cannot be stored, or two messages have the same id.
            InvalidArgument: Another argument is invalid.
            NotFound: The thread has no message `parent_id`.
            Conflict: Another run is active and `on_conflict` is `reject`, `run_id` or a message's id is in
                use, the last message was erased, or an expectation does not hold.
        """
        if not callable(handler):
            raise InvalidArgument(f"handler must be an async function, not {type(handler).__name__}.")
        if on_conflict not in _POLICIES:
            raise InvalidArgument(
                f"on_conflict must be one of {', '.join(_POLICIES)}, not {reprlib.repr(on_conflict)}."
            )
        if on_conflict == "branch" and parent_id is ...:
            raise InvalidArgument("on_conflict='branch' requires parent_id, the message to continue from.")
        if idempotency_key is not None:
            idempotency_key = validate_identifier(idempotency_key, "idempotency_key")
        validate_revision(expected_revision, "expected_revision")
        request = RunRequest(
            run_id=generate_id() if run_id is None else validate_identifier(run_id, "run_id"),
            token=generate_id(),
            parent_id=None if parent_id is ... else validate_parent_id(parent_id),
            idempotency_key=idempotency_key,
            on_conflict=on_conflict,
            fields=validate_run_fields(fields),
            expected_revision=expected_revision,
            metadata_update=validate_metadata_update(metadata, expected_metadata),
            batch=await validate_write_batch(self._address, messages),
        )
        thread, runtime = cast("Thread", self), self._store._get_runtime()
        execution = Execution(runtime, self, request)

        async def wait_for_run(row: RunRow) -> None:
            earlier_run = Run(thread, row)
            await (earlier_run.cancel() if on_conflict == "interrupt" else earlier_run.wait())

        def call_handler() -> Awaitable[Any]:
            return handler(Run(thread, execution.row, execution))

        runtime.start_execution(execution, execution.supervise(call_handler, wait_for_run))
        await execution.admitted.wait()
        if isinstance(admission := execution.admission, BaseException):
            raise admission
        if admission.stored_input is None:
            return await self._build_run(admission.row)
        run = Run(thread, admission.row, execution)
        run.skipped_ids = admission.stored_input.skipped_ids
        return run

    async def get_run(self, run_id: str) -> Run:
        """Return a run of this thread, whichever process started it.

        Args:
            run_id: The run's id.

        Raises:
            InvalidArgument: `run_id` is not a valid identifier.
            NotFound: The thread has no such run.
        """
        return await self._build_run(await self._require_run(run_id, "run_id"))

    async def find_run(self, *, idempotency_key: str) -> Run | None:
        """Return the run of this thread that has an idempotency key, or None. Starts nothing.

        Args:
            idempotency_key: The key that was passed to `start_run`.

        Raises:
            InvalidArgument: `idempotency_key` is not a valid identifier.
        """
        key = validate_identifier(idempotency_key, "idempotency_key")
        require_unbound(self._database, "runs")
        row = await find_run(self._database, self._key, "idempotency_key", key)
        return None if row is None else await self._build_run(row)

    async def list_runs(
        self, *, active_only: bool = False, limit: int | None = None, before: str | None = None
    ) -> list[Run]:
        """List this thread's runs, newest first. Pass the last id as `before` for the next page.

        Args:
            active_only: Whether to list only the runs that are queued or running.
            limit: The maximum number of runs, from 1 to 100,000. None lists all.
            before: List only the runs that are older than the run with this id.

        Raises:
            InvalidArgument: An argument is invalid.
            NotFound: The thread has no run `before`.
        """
        if not isinstance(active_only, bool):
            raise InvalidArgument(f"active_only must be True or False, not {active_only!r:.80}.")
        require_unbound(self._database, "runs")
        limit = MAX_INT64 if limit is None else validate_limit(limit, "limit")
        number = MAX_INT64 if before is None else (await self._require_run(before, "before")).number
        while True:
            rows = await read_runs_before(self._database, self._key, number, limit, active_only=active_only)
            runs = [await self._build_run(row) for row in rows]
            # An expired run has just been abandoned, so another may belong on the page.
            if not active_only or all(run._row.is_active for run in runs):
                return runs

    async def _require_run(self, run_id: str, name: str) -> RunRow:
        require_unbound(self._database, "runs")
        row = await find_run(self._database, self._key, "id", validate_identifier(run_id, name))
        if row is None:
            raise NotFound(f"Thread {self.id!r} has no run {run_id!r}.")
        return row

    async def _build_run(self, row: RunRow) -> Run:
        run = Run(cast("Thread", self), row)
        await run._apply_row(row)
        return run
