"""Relay a model's stream to the subscribers of a run, and store the reply that it amounts to."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import msgspec

from threadstore.compaction.models import View
from threadstore.compaction.streaming import StreamError, open_stream
from threadstore.database.protocol import Transaction
from threadstore.errors import Conflict, InvalidArgument, InvalidMessage, Unavailable
from threadstore.messages.models import Message, ValidatedMessage, validate_messages
from threadstore.messages.serialization import Json
from threadstore.storage.headers import read_header
from threadstore.storage.runs.commits import Ending
from threadstore.storage.runs.events import encode_event
from threadstore.storage.runs.replies import replace_used_ids
from threadstore.storage.runs.run import Run
from threadstore.storage.usage import NO_USAGE, UsageRecord, add_output_estimate, create_usage_record
from threadstore.storage.writes import WriteResult, validate_write_batch
from threadstore.streams.accumulator import Reply, ReplyAccumulator
from threadstore.streams.events import convert_chunk_to_event
from threadstore.streams.usage import Usage
from threadstore.telemetry import log_failure

type MessageBuilder = Callable[[Reply], Iterable[Message | Json]]

REFUSED_EVENT_TYPE = "threadstore.event_refused"


def build_reply_messages(reply: Reply) -> list[Message]:
    """Return the messages of `reply`, each with the model and the finish reason in its fields."""
    fields = {"model": reply.model, "finish_reason": reply.finish_reason}
    fields = {name: value for name, value in fields.items() if value}
    return [Message(data, fields=dict(fields)) for data in reply.messages]


def _encode_chunk_event(event: Json) -> str:
    """Return the JSON of `event`, or a substitute if a run would refuse it. No chunk may cost the reply."""
    try:
        return encode_event(event)
    except InvalidMessage as error:
        with suppress(InvalidMessage, TypeError, ValueError, RecursionError):
            # The round trip turns infinity, as in a log probability, into null.
            return encode_event(msgspec.json.decode(msgspec.json.encode(event)))
        return encode_event({"type": REFUSED_EVENT_TYPE, "reason": str(error)})


def _build_usage_record(reply: Reply, view: View, requested_model: str | None) -> UsageRecord:
    """Return the counts that the provider reported, with an estimate of those that it did not."""
    try:
        record = create_usage_record(reply.usage or NO_USAGE, reply.model or requested_model)
    except InvalidArgument as error:
        log_failure("Recording the reported usage of a reply", error)
        record = create_usage_record(NO_USAGE)
    if not record.input_tokens:
        record = record._replace(estimated_input_tokens=view.tokens)
    # Anthropic reports the input in its first chunk, but the output only in its last.
    if not record.output_tokens or reply.finish_reason is None:
        record = add_output_estimate(record, reply.messages)
    return record


async def relay_reply(
    run: Run,
    send: Callable[[list[Json]], Any],
    build_view: Callable[[], Awaitable[View]],
    recover: Callable[[View, Exception], Awaitable[View]],
    *,
    requested_model: str | None,
    build_messages: MessageBuilder,
    should_finish: bool,
) -> tuple[View, Reply, list[Message]]:
    """Stream and store one reply. Return the view that was sent, the reply, and the stored messages."""
    view = await run._require_execution("stream_reply").retry_while_unavailable(build_view)
    async with AsyncExitStack() as exit_stack:
        view, chunks = await open_stream(send, view, recover, exit_stack)
        relay = _ReplyRelay(run, build_messages)
        usage_record = None

        def get_usage() -> tuple[Usage | None, str | None]:
            reply = relay.accumulator.build_reply()
            return reply.usage, reply.model or requested_model

        run.set_partial_usage(get_usage, estimated_input_tokens=view.tokens)
        try:
            reply = await relay.relay_chunks(chunks)
            usage_record = _build_usage_record(reply, view, requested_model)
            return view, reply, await relay.store_reply(reply, usage_record, should_finish=should_finish)
        except BaseException:
            # The provider bills a stream that failed or was cancelled. A record is inserted at most once.
            with suppress(Conflict, InvalidArgument, Unavailable):
                reply = relay.accumulator.build_reply()
                await relay.commit((), usage_record or _build_usage_record(reply, view, requested_model))
            raise


class _ReplyRelay:
    """One reply of a run, from its first chunk until it is stored."""

    def __init__(self, run: Run, build_messages: MessageBuilder) -> None:
        self.accumulator = ReplyAccumulator()
        self._run = run
        self._execution = run._require_execution("stream_reply")
        self._build_messages = build_messages
        self._final_events: list[str] = []
        """Withheld until the reply is stored, because a client may reload the thread at a finish reason."""

    async def relay_chunks(self, chunks: AsyncIterable[Any]) -> Reply:
        """Emit `chunks` and return their reply. If they fail, the run keeps the partial reply."""
        accumulator, emit_event = self.accumulator, self._execution.emit_event
        self._run.set_partial_reply(lambda: list(self._build_messages(accumulator.build_reply())))
        async for chunk in chunks:
            accumulator.add_chunk(chunk)
            if (event := convert_chunk_to_event(chunk)) is None:
                continue
            self._final_events.append(_encode_chunk_event(event))
            # Another choice, or another request of Gemini's SDK, may begin after a finish reason.
            while self._final_events and not accumulator.is_finished:
                await emit_event(self._final_events.pop(0))
        reply = accumulator.build_reply()
        if reply.error is not None:
            raise StreamError(reply.error)
        if reply.ending == "interrupted":
            # A proxy that closes the connection in mid-stream causes no error in the provider's client.
            reason = reply.finish_reason
            raise StreamError(
                {"message": f"The stream ended before its reply did: finish_reason is {reason!r}."}
            )
        return reply

    async def store_reply(
        self, reply: Reply, usage_record: UsageRecord, *, should_finish: bool
    ) -> list[Message]:
        """Store the messages of `reply`, its usage and the withheld events in one commit."""
        messages = await self._replace_reused_ids(
            [item if isinstance(item, Message) else Message(item) for item in self._build_messages(reply)]
        )
        batch = await validate_write_batch(self._run.thread._address, messages)
        result = await self.commit(batch, usage_record, Ending("completed") if should_finish else None)
        for message, message_id in zip(messages, result.ids, strict=True):
            message.id = message_id
        return messages

    async def commit(
        self, batch: Sequence[ValidatedMessage], usage_record: UsageRecord, ending: Ending | None = None
    ) -> WriteResult:
        """Commit the arguments together with the withheld events."""
        events, self._final_events = self._final_events, []
        return await self._execution.commit(batch, usage_record, ending, events)

    async def _replace_reused_ids(self, messages: list[Message]) -> list[Message]:
        """Some hosts give the output items of every response the same ids, which a thread would refuse."""
        if not any(message.id is None and "id" in message.data for message in messages):
            return messages
        thread, batch = self._run.thread, validate_messages(messages)

        async def read_free_ids(transaction: Transaction) -> list[str | None]:
            header = await read_header(transaction, thread._key)
            return [message.id for message in await replace_used_ids(transaction, thread._key, header, batch)]

        with suppress(Unavailable):  # Unlike this read, the write outlasts a restart of the database.
            for message, message_id in zip(messages, await thread._database.read(read_free_ids), strict=True):
                message.id = message_id
        return messages
