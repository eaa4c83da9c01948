"""Generation of one reply: build the view, call the upstream, relay its output, and store the reply."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from threadstore import (
    Compactor,
    Conflict,
    Event,
    InMemory,
    InvalidArgument,
    InvalidMessage,
    NotFound,
    Run,
    Store,
    SummaryRequest,
    Thread,
    ThreadstoreError,
    View,
)
from threadstore.concurrency import NonRetryableConflict
from threadstore.messages.serialization import Json
from threadstore.server.chat.adapter import ProtocolAdapter, replace_non_finite_numbers
from threadstore.server.chat.compactors import current_summarizer
from threadstore.server.chat.delivery import OutputBuffer, build_stopped_run_error
from threadstore.server.chat.echoes import remove_restored_fields
from threadstore.server.chat.events import UpstreamEvent
from threadstore.server.chat.upstream import UpstreamClient, UpstreamStream
from threadstore.server.encoding import encode_event, encode_json_bytes
from threadstore.server.errors import CHAT_ERRORS, BadGatewayError, UpstreamError
from threadstore.streams.endings import find_error

_DRAIN_TIMEOUT_SECONDS = 0.25
_MAX_EVENT_BYTES = 4 * 2**20
_MAX_USAGE_TOKENS = 2**32


async def request_text(
    upstream: UpstreamClient,
    adapter_type: type[ProtocolAdapter],
    headers: Mapping[str, str],
    model: str | None,
    messages: list[Json],
    max_tokens: int,
) -> Json:
    """Return the upstream's response to a request for a summary or a title."""
    body = adapter_type.build_prompt_body(messages, max_tokens) | ({"model": model} if model else {})
    return (await upstream.post_json(adapter_type.path, body, headers)).body


class Generation:
    """One request's model call, in a run or, if the request stores nothing, outside one."""

    def __init__(self, adapter: ProtocolAdapter, compactor: Compactor, upstream: UpstreamClient) -> None:
        self.output = OutputBuffer()
        self.has_started = False
        self.summary_responses: list[Json] = []
        """Those of in-memory views, whose usage no thread records."""
        self._adapter = adapter
        self._request = adapter.request
        self._compactor = compactor
        self._upstream = upstream
        self._foreign_echoes: Mapping[int, tuple[Json, Json]] = {}
        self._resumable_run: Run | None = None
        self._is_relaying = False
        self._is_usage_recorded = False
        self._final_content: list[bytes] = []
        """Withheld until the reply is stored, because a client may stop reading at a finish reason."""
        self._final_chunks: list[Json] = []

    async def answer_in_run(self, run: Run, foreign_echoes: Mapping[int, tuple[Json, Json]]) -> None:
        """Generate and store the reply of `run`, and end `output` with it or with an error."""
        adapter, output = self._adapter, self.output
        self.has_started, self._foreign_echoes = True, foreign_echoes
        self._resumable_run = run if self._request.is_resumable and self._request.stream else None
        run.set_partial_reply(lambda: adapter.build_messages(is_partial=True))
        try:
            if (chunk := adapter.build_opening_chunk()) is not None:
                output.write_events(adapter.encode_chunk(chunk))
                await self._emit_chunk(chunk)
            view = await self.build_view(run.thread, run.leaf_id)
            run.set_partial_usage(self._get_partial_usage, estimated_input_tokens=view.tokens)
            view = await self._call_upstream(view)
            await self._finish_run(run)
        except CHAT_ERRORS as error:
            # The upstream's message is not stored, because it can quote a message.
            with suppress(ThreadstoreError):
                await run.finish(
                    **self._get_usage_options(),
                    fields=adapter.build_run_fields(),
                    error_type=type(error).__name__,
                    error_message=str(error) if isinstance(error, UpstreamError | BadGatewayError) else None,
                )
            # OpenAI clients retry a 409 by default, which would store the destroyed messages again.
            is_destroyed = isinstance(error, Conflict | NotFound)
            output.close(error=NonRetryableConflict(str(error)) if is_destroyed else error)
        except Exception as error:
            output.close(error=error)
            raise
        else:
            with suppress(ThreadstoreError):
                await self._compactor.report_usage(view, adapter.usage_meter.prompt_tokens)
            output.close(b"".join(self._final_content))
        finally:
            if not output.is_closed:
                output.close(error=build_stopped_run_error(run))

    async def answer_without_storing(self, store: Store, thread_id: str | None, messages: list[Json]) -> None:
        """Generate a reply to `messages`, and record only its usage."""
        try:
            await self._call_upstream(await self.build_view(InMemory(messages)))
        finally:
            await self.record_unstored_usage(store, thread_id)
        self.output.close(b"".join(self._final_content))

    async def record_unstored_usage(self, store: Store, thread_id: str | None) -> None:
        with suppress(InvalidArgument):  # The upstream reported no valid usage.
            if usage_options := self._get_usage_options():
                await store.record_usage(**usage_options, thread=thread_id)
            for response in self.summary_responses:
                await store.record_usage(response, purpose="summary", thread=thread_id)

    async def build_view(
        self, source: Thread | InMemory, leaf_id: str | None = None, *, must_compact: bool = False
    ) -> View:
        request, budget = self._request, self._compactor.max_tokens

        async def request_summary(summary_request: SummaryRequest) -> Json:
            messages = [{"role": "user", "content": summary_request.prompt}]
            response = await self.request_text(request.model, messages, summary_request.max_tokens)
            if isinstance(source, InMemory):
                self.summary_responses.append(response)
            return response

        current_summarizer.set(request_summary)
        # Clients often request the model's maximum output, which only the upstream can validate.
        is_within_budget = budget is None or request.max_output_tokens < budget
        get_view = self._compactor.compact if must_compact else self._compactor.context
        return await get_view(
            source,
            leaf_id=leaf_id,
            model=request.model or "default",
            tools=request.prompt_schemas,
            system=request.system,
            reserve=request.max_output_tokens if is_within_budget else 0,
            on_event=self._write_compaction_event if request.include_events else None,
        )

    async def request_text(self, model: str | None, messages: list[Json], max_tokens: int) -> Json:
        headers = self._request.upstream_headers
        return await request_text(self._upstream, type(self._adapter), headers, model, messages, max_tokens)

    async def _call_upstream(self, view: View) -> View:
        """Send `view`, or a smaller one after an overflow. Return the view that the upstream accepted."""
        call_upstream = self._relay_stream if self._request.stream else self._read_response
        while True:
            try:
                await call_upstream(self._adapter.build_upstream_body(self._get_messages(view)))
                return view
            except UpstreamError as error:
                if self._is_relaying:
                    raise
                try:
                    view = await self._compactor.recover(view, error)
                except Exception:
                    if self._request.stream and error.status_code == 200:
                        self.output.write_events(b"")  # The error was an event, and is passed on as one.
                    raise

    def _get_messages(self, view: View) -> list[Json]:
        if not (echoes := self._foreign_echoes):
            return view.messages
        return [
            remove_restored_fields(message, *echoes[index])
            if index is not None and index in echoes
            else message
            for index, message in zip(view.indexes, view.messages, strict=True)
        ]

    async def _read_response(self, body: Json) -> None:
        adapter = self._adapter
        response = await self._upstream.post_json(adapter.path, body, self._request.upstream_headers)
        adapter.add_chunk(response.body)
        if not adapter.is_complete(has_last_event=True):
            raise BadGatewayError(f"The upstream's response to /{adapter.path} has no reply.")
        self.output.headers += response.headers
        self._final_content.append(adapter.convert_response(response.content, response.body))

    async def _relay_stream(self, body: Json) -> None:
        adapter, has_last_event = self._adapter, False
        async with self._upstream.open_stream(adapter.path, body, self._request.upstream_headers) as stream:
            events = await stream.read_first_events(adapter.preamble_types)
            self._is_relaying = True
            self.output.headers += stream.headers
            self.output.write_events(b"")
            try:
                while events and not (has_last_event := await self._relay_events(events, stream)):
                    events = await stream.read_events()
                # Reading to the end of the body lets the connection be reused.
                async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                    while events := await stream.read_events():
                        await self._relay_events(events, stream)
            except BadGatewayError, TimeoutError:
                if not (has_last_event or adapter.is_finished):
                    raise
        if not adapter.is_complete(has_last_event=has_last_event):
            raise BadGatewayError("The upstream's stream ended before the reply was complete.")

    async def _relay_events(self, events: list[UpstreamEvent], stream: UpstreamStream) -> bool:
        """Accumulate and forward `events`. Return True if one of them ends the stream."""
        adapter, has_last_event = self._adapter, False
        try_add_text_chunk = adapter.accumulator.try_add_text_chunk
        contents: list[bytes] = []
        for raw, chunk in events:
            is_final = bool(self._final_content)
            if chunk is None or not try_add_text_chunk(chunk):
                if chunk is not None:
                    if find_error(chunk) is not None:
                        self.output.write_events(b"".join(contents))
                        raise stream.build_error(raw)
                    adapter.add_chunk(chunk)
                has_last_event |= adapter.is_last_event(raw, chunk)
                is_final |= has_last_event or adapter.is_finished
            if not (content := raw if chunk is None else adapter.convert_event(raw, chunk)):
                continue
            if is_final:
                self._final_content.append(content)
                self._final_chunks += [] if chunk is None else [chunk]
            elif self._resumable_run is None:
                contents.append(content)
            else:  # This run must not wait for its first client.
                self.output.write_events(content)
                if chunk is not None:
                    await self._emit_chunk(chunk)
        if contents:
            await self.output.send_events(b"".join(contents))
        return has_last_event

    async def _emit_chunk(self, chunk: Json) -> None:
        assert self._resumable_run is not None
        try:
            await self._resumable_run.emit_event(chunk)
        except InvalidMessage:
            await self._resumable_run.emit_event(_make_storable(chunk))

    async def _finish_run(self, run: Run) -> None:
        messages = self._adapter.build_messages(is_partial=False)
        usage_options = self._get_usage_options()
        # The commit stores the usage even if it raises Conflict, or this task is cancelled meanwhile.
        self._is_usage_recorded = True
        try:
            await run.finish(
                *messages,
                **usage_options,
                events=list(map(_make_storable, self._final_chunks)) if self._resumable_run else (),
                fields=self._adapter.build_run_fields(),
            )
        except InvalidArgument, InvalidMessage:
            self._is_usage_recorded = False
            raise

    def _get_usage_options(self) -> dict[str, Any]:
        """Return the `usage` and `model` arguments, or none if there is nothing valid left to record."""
        usage = self._adapter.usage_meter.build_usage()
        if (
            self._is_usage_recorded
            or usage is None
            or max(usage.input_tokens, usage.output_tokens) > _MAX_USAGE_TOKENS
        ):
            return {}
        return {"usage": usage, "model": self._get_model()}

    def _get_partial_usage(self) -> tuple[Any, str | None] | None:
        usage = self._get_usage_options().get("usage")
        return (usage, self._get_model()) if usage or self._is_relaying else None

    def _get_model(self) -> str | None:
        model = self._adapter.accumulator.model
        is_valid_model = model and len(model) <= 128 and model.isprintable()
        return model if is_valid_model else self._request.model or None

    def _write_compaction_event(self, event: Event) -> None:
        data: Json = {"type": event.type, "compaction": asdict(event.compaction)}
        if event.messages is not None:
            data["messages"] = event.messages
        if event.error is not None:
            # OpenAI clients abort the stream at an event that has an "error" key.
            data["failure"] = event.compaction.error or type(event.error).__name__
        self.output.write_events(encode_event(data, event.type))


def _make_storable(chunk: Json) -> Json:
    """Return `chunk`, or a substitute if a run would refuse it as an event. No chunk may cost the reply."""
    if len(encode_json_bytes(chunk)) > _MAX_EVENT_BYTES:
        return {"type": "threadstore.event_refused", "reason": "The event is too large to be stored."}
    return replace_non_finite_numbers(chunk)
