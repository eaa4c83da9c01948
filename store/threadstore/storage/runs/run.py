"""`Run`, the public handle on one run, for its handler and for its subscribers in any process."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from datetime import datetime
from itertools import count
from typing import TYPE_CHECKING, Any

from threadstore.errors import InvalidArgument, NotFound
from threadstore.invalidation import acquire_token
from threadstore.messages.models import validate_fields
from threadstore.messages.serialization import Json, decode_json
from threadstore.storage.runs.commits import Ending, request_cancel
from threadstore.storage.runs.events import RunEvent, encode_event, read_event_pages
from threadstore.storage.runs.execution import Execution, build_failure
from threadstore.storage.runs.partial_usage import PartialUsage, UsageGetter
from threadstore.storage.runs.rows import ACTIVE_STATUSES, RunRow, RunStatus, read_run
from threadstore.storage.usage import MAX_CALL_TOKENS, create_usage_record
from threadstore.storage.writes import WriteResult, validate_write_batch
from threadstore.timestamps import to_datetime
from threadstore.validation import MAX_INT64, validate_identifier, validate_integer, validate_optional_integer

if TYPE_CHECKING:
    from threadstore.storage.runtime import LoopRuntime
    from threadstore.storage.thread import Thread

MAX_FIELDS_BYTES = 2**16


def validate_run_fields(fields: Json | None) -> str | None:
    """Return the JSON of a run's fields, or None if there are none."""
    text = validate_fields(fields, "The run")
    if text is not None and (size := len(text.encode())) > MAX_FIELDS_BYTES:
        raise InvalidArgument(f"fields is {size:,} bytes of JSON, and the limit is {MAX_FIELDS_BYTES:,}.")
    return text


class Run:
    """One attempt to answer, from `thread.start_run`, `thread.get_run` or `thread.list_runs`.

    Its properties are as of the last call on this handle. `get_status` refreshes them.
    """

    def __init__(self, thread: Thread, row: RunRow, execution: Execution | None = None) -> None:
        self.thread = thread
        self.id = row.id
        self.idempotency_key = row.idempotency_key
        self.is_new = execution is not None
        """True if `start_run` created this run, and False if it found the run by its idempotency key."""
        self.skipped_ids: list[str] = []
        """The ids of the erased input messages that `start_run` left out."""
        self._read_row = row
        self._execution = execution

    def __repr__(self) -> str:
        return f"Run({self.id!r}, thread={self.thread.id!r}, status={self.status!r})"

    @property
    def status(self) -> RunStatus:
        """The last status that this handle has seen."""
        return self._row.status

    @property
    def parent_id(self) -> str | None:
        """The id of the message that precedes the input, or None for the root."""
        return self._row.parent_id or None

    @property
    def input_ids(self) -> list[str]:
        """The ids of the messages that were passed to `start_run`."""
        return list(decode_json(self._row.input_ids))

    @property
    def leaf_id(self) -> str | None:
        """The id of the last message on the run's path, below which it appends. None for the root."""
        return self._row.leaf_id or None

    @property
    def fields(self) -> Json:
        """A copy of the JSON object that was passed to `start_run` and `finish`."""
        return dict(decode_json(self._row.fields or "{}"))

    @property
    def created_at(self) -> datetime:
        """When the run was stored, in UTC."""
        return to_datetime(self._row.created_at)

    @property
    def finished_at(self) -> datetime | None:
        """When the run ended, in UTC, or None while it is active."""
        return None if self._row.finished_at is None else to_datetime(self._row.finished_at)

    @property
    def error_type(self) -> str | None:
        """The class name of the exception that made the run fail."""
        return self._row.error_type

    @property
    def error_message(self) -> str | None:
        """The message of a `ThreadstoreError`, or the one passed to `finish`. No other is stored."""
        return self._row.error_message

    @property
    def exception(self) -> BaseException | None:
        """The exception that the handler raised. Only the handle that started the run has it."""
        return None if self._execution is None else self._execution.exception

    async def emit_event(self, data: Any) -> None:
        """Send an event to the run's subscribers. It is stored within about 100 ms. For the handler.

        Args:
            data: A JSON value or a Pydantic model, of at most 4 MiB as JSON.

        Raises:
            InvalidMessage: `data` is not JSON, or is too large.
            Conflict: The run has ended, or its thread was deleted.
        """
        await self._require_execution("emit_event").emit_event(encode_event(data))

    def set_partial_reply(self, get_messages: Callable[[], Any] | None) -> None:
        """Register the reply in progress, so that it is kept if the run stops early. For the handler.

        Such a reply is stored with `fields["interrupted"]`. Appending messages ends the registration.

        Args:
            get_messages: Returns the message or list of messages so far, or None. It is called about once
                a second, in case the process dies, and when the run ends. None ends the registration.

        Raises:
            InvalidArgument: `get_messages` is not callable.
        """
        if get_messages is not None and not callable(get_messages):
            raise InvalidArgument(
                f"get_messages must be a function or None, not {type(get_messages).__name__}."
            )
        self._require_execution("set_partial_reply").get_partial_reply = get_messages

    def set_partial_usage(self, get_usage: UsageGetter, *, estimated_input_tokens: int = 0) -> None:
        """Register the model call in progress, so that it is counted however the run ends. For the handler.

        That includes a deletion of the thread and the death of the process. Unreported output is estimated
        from the partial reply. Recording a usage whose purpose is `reply` ends the registration.

        Args:
            get_usage: Returns the usage so far and the model's name, each None if it is unknown. It
                returns None instead of the pair while the provider has not accepted the call.
            estimated_input_tokens: The estimate to record if the usage has no input tokens.

        Raises:
            InvalidArgument: `get_usage` is not callable, or `estimated_input_tokens` is not a token count.
        """
        if not callable(get_usage):
            raise InvalidArgument(f"get_usage must be a function, not {type(get_usage).__name__}.")
        validate_integer(estimated_input_tokens, "estimated_input_tokens", maximum=MAX_CALL_TOKENS)
        execution = self._require_execution("set_partial_usage")
        execution.partial_usage = PartialUsage(get_usage, estimated_input_tokens)

    async def append_messages(
        self, *messages: Any, usage: Any = None, model: str | None = None
    ) -> WriteResult:
        """Store messages below the run's leaf, in one commit with the events so far. For the handler.

        They extend the transcript if it still ends at the leaf, and are an inactive branch otherwise.

        Args:
            *messages: Dicts, Pydantic models or `Message` objects.
            usage: As in `record_usage`, which this stores in the same commit.
            model: The model that `usage` is recorded for.

        Returns:
            The thread's revision, and the id of each message.

        Raises:
            InvalidMessage: A message cannot be stored.
            InvalidArgument: `usage` or `model` is invalid.
            Conflict: The run has ended or its thread was deleted, and no message was stored. Or it was
                abandoned or its leaf was removed, and the messages were stored outside the transcript.
        """
        execution = self._require_execution("append_messages")
        record = None if usage is None else create_usage_record(usage, model)
        return await execution.commit(await validate_write_batch(self.thread._address, messages), record)

    async def record_usage(self, usage: Any, model: str | None = None, *, purpose: str = "reply") -> None:
        """Record the tokens of one model call, for `store.get_usage`. For the handler.

        Args:
            usage: A `Usage`, or a provider's response or usage object.
            model: The model's name. By default, the one in the response.
            purpose: What the call was for.

        Raises:
            InvalidArgument: `usage` has no token counts, or `model` or `purpose` is invalid.
            Conflict: The thread was deleted.
        """
        await self._require_execution("record_usage").commit(usage=create_usage_record(usage, model, purpose))

    async def finish(
        self,
        *messages: Any,
        usage: Any = None,
        model: str | None = None,
        events: Iterable[Any] = (),
        fields: Json | None = None,
        error_type: str | None = None,
        error_message: str | None = None,
    ) -> WriteResult:
        """End the run, in one commit with its reply, usage and last events. Optional, for the handler.

        Args:
            *messages: As in `append_messages`. With none, a registered partial reply is stored.
            usage: As in `record_usage`.
            model: The model that `usage` is recorded for.
            events: The last events, which subscribers receive only after the commit.
            fields: Keys to add to the run's fields.
            error_type: If given, the status is `failed` instead of `completed`.
            error_message: The message of that error, which every reader of the run can see.

        Returns:
            The thread's revision, and the id of each message.

        Raises:
            InvalidMessage: A message or event cannot be stored.
            InvalidArgument: Another argument is invalid.
            Conflict: As in `append_messages`.
        """
        execution = self._require_execution("finish")
        record = None if usage is None else create_usage_record(usage, model)
        if isinstance(events, str | bytes | dict) or not isinstance(events, Iterable):
            raise InvalidArgument(f"events must be a list, not {type(events).__name__}.")
        if error_message is not None and (error_type is None or not isinstance(error_message, str)):
            raise InvalidArgument("error_message must be a string, and requires error_type.")
        ending = Ending("completed")
        if error_type is not None:
            ending = build_failure(validate_identifier(error_type, "error_type"), error_message)
        merged_fields = validate_run_fields(fields) and validate_run_fields(self.fields | (fields or {}))
        last_events = list(map(encode_event, events))
        batch = await validate_write_batch(self.thread._address, messages)
        return await execution.commit(batch, record, ending, last_events, merged_fields)

    async def stream_events(self, after: int | None = None) -> AsyncGenerator[RunEvent]:
        """Yield the run's stored events and then its live ones, until it ends. Works in any process.

        Args:
            after: The `sequence` of the last event that the caller has. None starts with the first.

        Yields:
            Each event once, in order.

        Raises:
            InvalidArgument: `after` is not a sequence number.
            NotFound: The events have expired or were erased, or the thread was deleted.
        """
        content_token = acquire_token(self.thread._address)
        async with aclosing(self.stream_event_batches(after)) as batches:
            async for batch in batches:
                for event in batch:
                    # A slow subscriber may still be in a batch that was read before an erase or a deletion.
                    if not content_token.is_valid:
                        content_token = acquire_token(self.thread._address)
                        row = await read_run(self.thread._database, self._read_row.token)
                        if row is None or row.erased:
                            if await self.get_status() == "cancelled":
                                return
                            raise self._build_missing_events_error()
                    yield event

    async def stream_event_batches(self, after: int | None = None) -> AsyncGenerator[list[RunEvent]]:
        """Yield the events of `stream_events` in lists, so that a server can send each list in one write.

        Args:
            after: The `sequence` of the last event that the caller has. None starts with the first.

        Yields:
            The events that are available, at least one.

        Raises:
            InvalidArgument: `after` is not a sequence number.
            NotFound: The events have expired or were erased, or the thread was deleted.
        """
        validate_optional_integer(after, "after", minimum=-1, maximum=MAX_INT64 - 1)
        sequence = 0 if after is None else after + 1
        runtime, token = self._get_runtime(), self._read_row.token
        execution = runtime.executions.get(token)
        was_active, is_caught_up = execution is not None, False
        while True:
            if execution is not None and execution.may_be_destroyed:
                await execution.refresh_state()
            if execution is not None and execution.events.is_discarded:
                execution = None
            if execution is not None and sequence >= execution.events.start:
                if not (lines := execution.events.get_lines(sequence)):
                    if execution.events.is_closed:
                        return
                    await execution.events.wait_for_change()
            else:
                if is_caught_up and execution is None:
                    page = await runtime.wait_for_page((token, sequence))
                else:
                    pages = await read_event_pages(self.thread._database, [(token, sequence)])
                    page = pages.get((token, sequence))
                if page is None and was_active:
                    return
                if page is None or (not page.has_events and sequence < page.event_count):
                    raise self._build_missing_events_error()
                lines, was_active = page.lines, page.status in ACTIVE_STATUSES
                if not (lines or was_active):
                    return
                is_caught_up = was_active and not page.is_full
                if page.is_expired and execution is None:
                    await runtime.abandon_if_expired(self.thread._key, token)
            if lines:
                yield list(map(RunEvent, count(sequence), lines))
                sequence += len(lines)

    async def get_status(self) -> RunStatus:
        """Return the run's current status, and refresh this handle's properties.

        A run whose thread was deleted keeps its last status, or is `cancelled` if it was active.
        """
        await self._apply_row(await read_run(self.thread._database, self._read_row.token))
        return self.status

    async def wait(self) -> RunStatus:
        """Wait until the run has ended, and return its final status. Works in any process."""
        runtime, token = self._get_runtime(), self._read_row.token
        if execution := runtime.executions.get(token):
            await execution.released.wait()
            self._read_row = execution.row
        while self._row.is_active and await self.get_status() in ACTIVE_STATUSES:
            await runtime.wait_for_page((token, MAX_INT64))
        return self.status

    async def cancel(self) -> RunStatus:
        """Cancel the run's handler, and wait until its partial reply is stored. Works in any process.

        Returns:
            The final status, which is not `cancelled` if the run ended in another way first.
        """
        token = self._read_row.token
        if execution := self._get_runtime().executions.get(token):
            execution.request_stop()
        elif self._row.is_active:
            await self.thread._database.write(
                lambda transaction: request_cancel(transaction, token), repeatable=True
            )
        return await self.wait()

    @property
    def _row(self) -> RunRow:
        is_execution_newer = self._execution is not None and self._read_row.is_active
        return self._execution.row if self._execution and is_execution_newer else self._read_row

    async def _apply_row(self, row: RunRow | None) -> None:
        """Adopt a row that was just read, and abandon the run if its lease has expired."""
        runtime, token = self._get_runtime(), self._read_row.token
        if (execution := runtime.executions.get(token)) is not None:
            await execution.admitted.wait()
            execution.apply_state(row)
        elif row is not None and row.is_expired:
            row = await runtime.abandon_if_expired(self.thread._key, token)
        if row is not None:
            self._read_row = row
        elif self._row.is_active:
            self._read_row = self._row._replace(status="cancelled")

    def _build_missing_events_error(self) -> NotFound:
        return NotFound(
            f"The events of run {self.id!r} of thread {self.thread.id!r} have expired or were deleted. "
            "Load the thread instead."
        )

    def _get_runtime(self) -> LoopRuntime:
        return self.thread._store._get_runtime()

    def _require_execution(self, method_name: str) -> Execution:
        if self._execution is None:
            raise InvalidArgument(
                f"{method_name}() is for the handler of run {self.id!r}. Call it on the handler's argument."
            )
        return self._execution
