"""The request handler that every protocol shares."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from fastapi import Response

from threadstore import Compactor, InvalidArgument, Run, Store, Thread, generate_title
from threadstore.messages.serialization import Json
from threadstore.server.chat.adapter import ProtocolAdapter
from threadstore.server.chat.admission import Admission, InputSource
from threadstore.server.chat.appending import plan_append
from threadstore.server.chat.delivery import (
    TurnResponse,
    build_follower_response,
    build_id_headers,
    build_stopped_run_error,
)
from threadstore.server.chat.generation import Generation
from threadstore.server.chat.history import plan_history
from threadstore.server.chat.request import ChatRequest
from threadstore.server.chat.upstream import UpstreamClient
from threadstore.server.encoding import RawHeaders
from threadstore.server.errors import CHAT_ERRORS
from threadstore.server.limits import OwnerLimiter

logger = logging.getLogger("threadstore")

_MAX_REPORTED_INDEXES = 400
"""Keeps the response's headers within the 4 KiB that nginx buffers by default."""
_MAX_TITLE_TOKENS = 100


def select_input_source(thread: Thread, request: ChatRequest) -> InputSource:
    """Return the source that the request's X-Thread-Mode names."""
    if request.mode == "append":
        return InputSource(partial(plan_append, thread, request), "append")
    return InputSource(partial(plan_history, thread, request), "history")


def _build_skipped_header(indexes: Sequence[int]) -> RawHeaders:
    items = [*indexes[:_MAX_REPORTED_INDEXES], *["..."] * (len(indexes) > _MAX_REPORTED_INDEXES)]
    return [(b"x-skipped-messages", ",".join(map(str, items)).encode())] if items else []


@dataclass(frozen=True, slots=True)
class TurnHandler:
    """Answers one request, with its owner's store and the compactor that its headers select."""

    store: Store
    compactor: Compactor
    upstream: UpstreamClient
    thread_header: str
    title_model: str | None
    limiter: OwnerLimiter

    def create_generation(self, adapter: ProtocolAdapter) -> Generation:
        return Generation(adapter, self.compactor, self.upstream)

    async def start_turn(
        self, adapter: ProtocolAdapter, thread: Thread, source: InputSource
    ) -> tuple[Run, Response]:
        """Start the request's run, or find that of an earlier attempt. Return it with its response."""
        generation = self.create_generation(adapter)
        admission = Admission(thread, adapter.request, source, adapter.reply_id)
        output = generation.output

        async def answer_request(run: Run) -> None:
            output.headers += build_id_headers(run.id) + _build_skipped_header(admission.plan.skipped_indexes)
            is_resumable = adapter.request.is_resumable
            with self.limiter.count_stream(self.store.owner) if is_resumable else nullcontext():
                await generation.answer_in_run(run, admission.plan.foreign_echoes)
            if self.title_model is not None and run.status == "completed":
                await self._generate_title(thread, generation)

        run = await admission.start_run(answer_request)
        if not run.is_new:
            adapter.reply_id = run.id
            return run, build_follower_response(adapter, run)

        async def report_unstarted_run() -> None:
            if not generation.has_started:
                await run.wait()
            if not generation.has_started:
                raise build_stopped_run_error(run)

        async def stop_run() -> None:
            if output.error is not None:
                await run.wait()  # The client may reload the thread as soon as it gets the error.
            elif not adapter.request.is_resumable:
                await run.cancel()

        return run, TurnResponse(adapter, output, report_unstarted_run, stop_run)

    async def _generate_title(self, thread: Thread, generation: Generation) -> None:
        send = partial(generation.request_text, self.title_model, max_tokens=_MAX_TITLE_TOKENS)
        try:
            await generate_title(thread, send)
        except CHAT_ERRORS as error:
            logger.warning("No title was generated for thread %r: %s", thread.id, error)

    def answer_without_storing(
        self, adapter: ProtocolAdapter, thread_id: str | None, messages: list[Json]
    ) -> Response:
        """Return the response to a request that stores nothing but its usage."""
        if adapter.request.is_resumable:
            raise InvalidArgument("X-Thread-Resumable needs a thread, and this request stores nothing.")
        generation = self.create_generation(adapter)
        generation.output.headers.append((b"x-thread-mode", b"ephemeral"))
        answer_request = partial(generation.answer_without_storing, self.store, thread_id, messages)
        return TurnResponse(adapter, generation.output, answer_request)
