"""`Compactor`, the public entry point: build views, call the model, and recover from an overflow."""

import asyncio
import reprlib
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AsyncExitStack
from functools import lru_cache
from typing import Any, Self, Unpack

from xxhash import xxh3_64_hexdigest

from threadstore.compaction.calibration import NO_MEDIA_LIMITS, UNCALIBRATED, MediaLimits
from threadstore.compaction.checkpoints import read_records
from threadstore.compaction.custom_strategy import StrategyFunction
from threadstore.compaction.entries import EntryFactory, sum_tokens
from threadstore.compaction.in_memory import InMemory, ListSource
from threadstore.compaction.list_cache import ListCache
from threadstore.compaction.models import Compaction, RequestLimits, RequestOptions, View, ViewRequest
from threadstore.compaction.pipeline import PipelineContext
from threadstore.compaction.recovery import build_retry_view, record_usage
from threadstore.compaction.replies import MessageBuilder, build_reply_messages, relay_reply
from threadstore.compaction.sources import TranscriptSource
from threadstore.compaction.state_cache import ViewStateCache
from threadstore.compaction.strategies import evict_oldest, to_strategy
from threadstore.compaction.streaming import open_stream
from threadstore.compaction.tails import TailReadLimit
from threadstore.compaction.thresholds import MAX_INLINE_ANALYSIS_BYTES
from threadstore.compaction.views import build_view, get_view
from threadstore.concurrency import await_if_needed, run_in_thread_if
from threadstore.errors import InvalidArgument
from threadstore.formats import tokens
from threadstore.formats.cache_marks import count_cache_marks
from threadstore.messages import notes
from threadstore.messages.models import Message, validate_messages
from threadstore.messages.serialization import Json
from threadstore.storage.path_snapshots import PathSource
from threadstore.storage.runs.run import Run
from threadstore.storage.snapshots import ThreadSource
from threadstore.storage.thread import Thread
from threadstore.streams.usage import UsageMeter, extract_prompt_tokens
from threadstore.telemetry import SpanAttributes, trace_method
from threadstore.validation import validate_identifier, validate_integer, validate_optional_integer

type SendFunction = Callable[[list[Json]], Any]

_USABLE_WINDOW_RATIO = 0.85
"""The rest of a model's context window allows for the estimator's error."""


def _describe_view(view: View) -> SpanAttributes:
    return {
        "thread": view.thread,
        "messages": len(view.messages),
        "tokens": view.tokens,
        "budget": view.budget,
        "from_checkpoint": view.from_checkpoint,
    }


_trace_view = trace_method(lambda compactor: {"strategy": compactor.strategy.name}, _describe_view)


def _open_source(
    thread: Thread | InMemory, list_cache: ListCache | None = None, leaf_id: str | None = None
) -> TranscriptSource:
    if isinstance(thread, InMemory):
        if leaf_id is not None:
            raise InvalidArgument(
                f"leaf_id={reprlib.repr(leaf_id)} needs a Thread, because a list has no branches."
            )
        return ListSource(thread, list_cache or ListCache())
    if not isinstance(thread, Thread):
        raise InvalidArgument(
            f"thread must be a Thread, not {type(thread).__name__}. For a list, use fit or InMemory."
        )
    return (
        ThreadSource(thread)
        if leaf_id is None
        else PathSource(thread, validate_identifier(leaf_id, "leaf_id"))
    )


@lru_cache(2)
def _get_read_only_cache(checkpoint_key: str) -> ViewStateCache:
    """Return a cache for `last_view`, which tools call repeatedly for the same thread."""
    return ViewStateCache(checkpoint_key, EntryFactory(), is_stateless=False)


class Compactor:
    """Builds views of a transcript that fit `max_tokens`. One instance serves every thread."""

    def __init__(
        self,
        max_tokens: int | None,
        strategy: StrategyFunction | None = None,
        *,
        max_bytes: int | None = None,
        max_media_count: int | None = None,
        estimate_tokens: Callable[[Json], int] | None = None,
        strategy_key: str | None = None,
        prepare_at: float | None = None,
        recall: bool = False,
        before_compact: Callable[[Compaction], Any] | None = None,
        on_compact: Callable[[Compaction], Any] | None = None,
        before_send: Callable[[View], Any] | None = None,
        **defaults: Unpack[RequestOptions],
    ) -> None:
        """Create a compactor.

        Args:
            max_tokens: The budget. With None, only an overflow or `compact` starts a compaction.
            strategy: A built-in strategy, or a function of messages and a budget. The default is
                `evict_oldest()`.
            max_bytes: The size limit of a view's messages, as compact JSON in UTF-8.
            max_media_count: The limit on a view's images, audio, video and files.
            estimate_tokens: Returns the size of one message, in place of the built-in estimator.
            strategy_key: Identifies a custom strategy, estimator or marker function. Without it, a
                compactor that has one stores no checkpoints.
            prepare_at: The fraction of the budget above which a view is compacted in the background.
            recall: Whether summaries and markers tell the model about the `recall` tool.
            before_compact: Called before each compaction. Returning False vetoes it.
            on_compact: Called with the record of each finished compaction.
            before_send: Called with each view. It may change the messages, or return others.
            **defaults: The default `model`, `tools`, `system`, `reserve` and `on_event` of each request.

        Raises:
            InvalidArgument: An argument has the wrong type or is out of range, or an option is unknown.
        """
        validate_optional_integer(max_tokens, "The budget, max_tokens,", minimum=1)
        validate_optional_integer(max_bytes, "max_bytes", minimum=1)
        validate_optional_integer(max_media_count, "max_media_count", minimum=0)
        if prepare_at is not None and not (isinstance(prepare_at, float) and 0 < prepare_at < 1):
            raise InvalidArgument(
                f"prepare_at must be a fraction of the budget, such as 0.8, not {reprlib.repr(prepare_at)}."
            )
        on_event = defaults.pop("on_event", None)
        for name, function in (
            ("estimate_tokens", estimate_tokens),
            ("before_compact", before_compact),
            ("on_compact", on_compact),
            ("before_send", before_send),
            ("on_event", on_event),
        ):
            if function is not None and not callable(function):
                raise InvalidArgument(f"{name} must be a function, not {reprlib.repr(function)}.")
        self.max_tokens = max_tokens
        self.recall = recall
        self.strategy = to_strategy(evict_oldest() if strategy is None else strategy)
        self._before_send = before_send
        self._entry_factory = EntryFactory(
            None if estimate_tokens is tokens.estimate_tokens else estimate_tokens
        )
        self._list_cache = ListCache()
        self._defaults = defaults
        self._default_option_tokens = {
            name: self._count_option_tokens(defaults.get(name)) for name in ("tools", "system")
        }
        self._default_model_and_limits = self._resolve_options({})

        has_custom_estimator = self._entry_factory.has_custom_estimator
        is_stateless = strategy_key is None and (self.strategy._has_user_function or has_custom_estimator)
        # Any change to this text orphans every stored checkpoint.
        settings = repr((self.strategy.key, strategy_key, has_custom_estimator, recall, is_stateless))
        checkpoint_key = base_key = f"{max_tokens}:{xxh3_64_hexdigest(settings.encode())}"
        media_limits = MediaLimits(max_bytes, max_media_count)
        if media_limits != NO_MEDIA_LIMITS:
            checkpoint_key = base_key.replace(":", f"+{max_bytes}+{max_media_count}:")
        tail_read_limit = None
        if max_tokens is not None and not self.strategy._is_custom:  # A custom strategy gets the whole view.
            tail_read_limit = TailReadLimit(max_tokens, self.strategy._can_shrink)
        self._state_cache = ViewStateCache(
            checkpoint_key, self._entry_factory, is_stateless=is_stateless, base_key=base_key
        )
        self._context = PipelineContext(
            strategy=self.strategy,
            entry_factory=self._entry_factory,
            checkpoint_key=checkpoint_key,
            is_stateless=is_stateless,
            recall_hint=notes.RECALL if recall else "",
            prepare_at=prepare_at,
            tail_read_limit=tail_read_limit,
            media_limits=media_limits,
            before_compact=before_compact,
            on_compact=on_compact,
            on_event=on_event,
            state_cache=self._state_cache,
        )

    @classmethod
    def for_model(
        cls,
        context_window: int,
        max_output_tokens: int,
        strategy: StrategyFunction | None = None,
        **options: Any,
    ) -> Self:
        """Create a compactor that reserves the reply's tokens, and 15% of the rest for estimation error.

        Args:
            context_window: The model's token limit, including its output.
            max_output_tokens: The token limit of the reply.
            strategy: The strategy, as for `Compactor`.
            **options: The other keyword arguments of `Compactor`, except `reserve`.

        Raises:
            InvalidArgument: `context_window` does not exceed `max_output_tokens` by at least 2.
        """
        validate_integer(max_output_tokens, "max_output_tokens")
        validate_integer(
            context_window, "context_window, which includes the output,", minimum=max_output_tokens + 2
        )
        prompt_tokens = int((context_window - max_output_tokens) * _USABLE_WINDOW_RATIO)
        return cls(prompt_tokens + max_output_tokens, strategy, reserve=max_output_tokens, **options)

    @_trace_view
    async def context(
        self, thread: Thread | InMemory, *, leaf_id: str | None = None, **options: Unpack[RequestOptions]
    ) -> View:
        """Return the view to send, after compacting it if it exceeds the budget.

        Args:
            thread: The transcript.
            leaf_id: The last message of the path to use, on any branch. By default, the transcript's.
            **options: `model`, `tools`, `system`, `reserve` and `on_event`, for this request.

        Raises:
            ContextTooLarge: No view fits, or `before_compact` vetoed a necessary compaction.
            UnknownFormat: A compaction is necessary, and a message is in no registered format.
            NotFound: The thread has no message `leaf_id`.
            Conflict: The thread was rewritten during every attempt, a hook of its compaction called this,
                or a message was erased while `before_send` ran or a list was compacted.
        """
        view = await get_view(self._context, self._build_request(thread, leaf_id, options), "threshold")
        return view if self._before_send is None else await self._apply_before_send(view)

    async def fit(
        self,
        messages: Iterable[Any],
        metadata: Any = None,
        key: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> View:
        """Return the view of a list, as `context` does for a thread. Checkpoints are stored in `metadata`.

        Args:
            messages: The whole transcript.
            metadata: Any object with `get`, `set` and `delete`. Without it, no checkpoint is stored.
            key: Distinguishes the conversations that share `metadata`.
            **options: The options of `context`.

        Raises:
            InvalidMessage: `messages` is not a list of valid messages.
            ContextTooLarge: No view fits.
            Conflict: `metadata` is a thread's, which was deleted or had a message erased during the call.
        """
        return await self.context(InMemory(messages, metadata, key), **options)

    @_trace_view
    async def compact(
        self,
        thread: Thread | InMemory,
        instructions: str | None = None,
        *,
        leaf_id: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> View:
        """Compact now, whatever the size of the view, and return the new view.

        Args:
            thread: The transcript.
            instructions: Additional instructions for the summarizer.
            leaf_id: The last message of the path to use, on any branch. By default, the transcript's.
            **options: The options of `context`.

        Raises:
            InvalidArgument: `instructions` is not a string.
            ContextTooLarge: No view fits.
        """
        if not isinstance(instructions, str | None):
            raise InvalidArgument(f"instructions must be a string, not {type(instructions).__name__}.")
        request = self._build_request(thread, leaf_id, options)
        return await get_view(self._context, request, "manual", instructions=instructions)

    async def peek(
        self, thread: Thread | InMemory, *, leaf_id: str | None = None, **options: Unpack[RequestOptions]
    ) -> View:
        """Return the current view, even if it exceeds the budget. This never compacts or writes.

        Args:
            thread: The transcript.
            leaf_id: The last message of the path to use, on any branch. By default, the transcript's.
            **options: The options of `context`.
        """
        request = self._build_request(thread, leaf_id, options)
        state, calibration = await self._state_cache.read_state(request.source, request.model)
        return await build_view(request, state, calibration)

    @staticmethod
    async def compactions(thread: Thread) -> list[Compaction]:
        """Return the records of the thread's latest compactions, oldest first.

        Args:
            thread: A stored thread.
        """
        return await read_records(_open_source(thread))

    @staticmethod
    async def last_view(thread: Thread, *, leaf_id: str | None = None) -> View:
        """Return what `peek` would for the compactor that last compacted the thread, without that compactor.

        Args:
            thread: A stored thread.
            leaf_id: The last message of the path to use, on any branch. By default, the transcript's.
        """
        records = await Compactor.compactions(thread)
        checkpoint_key, budget = (records[-1].key, records[-1].budget) if records else ("none", None)
        limits = RequestLimits(max_prompt_tokens=budget, reserved_tokens=0, non_message_tokens=0)
        request = ViewRequest(_open_source(thread, leaf_id=leaf_id), "default", limits)
        state, _ = await _get_read_only_cache(checkpoint_key).read_state(request.source, request.model)
        return await build_view(request, state, UNCALIBRATED)

    async def call(
        self,
        thread: Thread | InMemory,
        send: SendFunction,
        *,
        leaf_id: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """Return `send(messages)`. If the provider reports an overflow, compact and retry once.

        Args:
            thread: The transcript.
            send: A sync or async function that calls the model. Usage in its result calibrates the estimates.
            leaf_id: The last message of the path to use, on any branch. By default, the transcript's.
            **options: The options of `context`.

        Raises:
            ContextTooLarge: No view fits, or the provider rejected the compacted view too.
        """
        _validate_send(send)
        view = await self.context(thread, leaf_id=leaf_id, **options)
        while True:
            try:
                reply = await await_if_needed(send(view.messages))
            except Exception as error:
                view = await self.recover(view, error)
            else:
                if not isinstance(reply, int):
                    await self.report_usage(view, reply)
                return reply

    async def stream(
        self,
        thread: Thread | InMemory,
        send: SendFunction,
        *,
        leaf_id: str | None = None,
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[Any]:
        """Yield the chunks of `send(messages)`. Recover as `call` does, but only before the first chunk.

        Args:
            thread: The transcript.
            send: A function that returns a stream, async or blocking, or a context manager of one. It is
                called on the event loop. A blocking stream is read on a worker thread.
            leaf_id: The last message of the path to use, on any branch. By default, the transcript's.
            **options: The options of `context`.

        Raises:
            ContextTooLarge: No view fits, or the provider rejected the compacted view too.
        """
        _validate_send(send)
        view = await self.context(thread, leaf_id=leaf_id, **options)
        meter = UsageMeter()
        async with AsyncExitStack() as exit_stack:
            view, chunks = await open_stream(send, view, self.recover, exit_stack)
            async for chunk in chunks:
                meter.add_chunk(chunk)
                yield chunk
        await self.report_usage(view, meter.prompt_tokens)

    async def stream_reply(
        self,
        run: Run,
        send: SendFunction,
        *,
        finish: bool = False,
        build_messages: MessageBuilder = build_reply_messages,
        **options: Unpack[RequestOptions],
    ) -> list[Message]:
        """Answer in a run's handler: emit each chunk of the model's stream, and store its reply and usage.

        The view is that of the run's leaf. If the run is cancelled, fails or is abandoned meanwhile, the
        partial reply is stored with `fields["interrupted"]`.

        Args:
            run: The handler's argument.
            send: As in `stream`. The chunks may be SDK objects or dicts.
            finish: Whether to end the run in the commit that stores the reply.
            build_messages: Returns the messages to store for a `Reply`, which may be partial. By default,
                those of the reply, with `model` and `finish_reason` in their fields.
            **options: The options of `context`.

        Returns:
            The stored messages, with their ids. Empty if the model wrote nothing.

        Raises:
            InvalidArgument: `run` is not a handler's, or has no message to answer.
            ContextTooLarge: No view fits, or the provider rejected the compacted view too.
            StreamError: A chunk reported an error, or the stream ended before its finish reason.
            Conflict: The run has lost its lease, or its thread was deleted.
        """
        _validate_send(send)
        if not isinstance(run, Run):
            raise InvalidArgument(f"run must be the Run that a handler receives, not {type(run).__name__}.")
        run._require_execution("stream_reply")
        if not callable(build_messages):
            raise InvalidArgument(f"build_messages must be a function, not {reprlib.repr(build_messages)}.")
        if run.leaf_id is None:
            raise InvalidArgument(f"Run {run.id!r} has no message to answer. Pass one to start_run.")
        view, reply, messages = await relay_reply(
            run,
            send,
            lambda: self.context(run.thread, leaf_id=run.leaf_id, **options),
            self.recover,
            requested_model=options.get("model") or self._defaults.get("model"),
            build_messages=build_messages,
            should_finish=finish,
        )
        await self.report_usage(view, reply.usage or 0)
        return messages

    @_trace_view
    async def recover(self, view: View, error: Exception) -> View:
        """Return the view to retry with after the provider rejected `view`. Raise `error` if none can help.

        Args:
            view: The view that was sent.
            error: The exception that the provider's client raised.

        Raises:
            ContextTooLarge: `error` is an overflow, and `view` was already a retry or the compaction failed.
        """
        return await self._apply_before_send(await build_retry_view(self._context, view, error))

    async def report_usage(self, view: View, usage: Any) -> None:
        """Calibrate the thread's estimates with the prompt size that the provider reported.

        Args:
            view: The view that was sent.
            usage: The provider's reply, its usage object, or the number of prompt tokens.
        """
        # A custom estimator may count in other units, and is never overridden.
        if not self._entry_factory.has_custom_estimator:
            await record_usage(view, extract_prompt_tokens(usage))

    async def wait(self) -> None:
        """Wait for the background compactions that `prepare_at` started."""
        while tasks := list(self._context.background_tasks.values()):
            await asyncio.wait(tasks)

    def _build_request(
        self, thread: Thread | InMemory, leaf_id: str | None, options: RequestOptions
    ) -> ViewRequest:
        model, limits = self._resolve_options(options) if options else self._default_model_and_limits
        return ViewRequest(
            _open_source(thread, self._list_cache, leaf_id), model, limits, options.get("on_event")
        )

    def _resolve_options(self, options: RequestOptions) -> tuple[str, RequestLimits]:
        """Merge `options` with the defaults, and return the model's name and the token limits."""
        merged = self._defaults | options
        if unknown_names := merged.keys() - RequestOptions.__annotations__.keys():
            raise InvalidArgument(
                f"There is no option {min(unknown_names)!r}. "
                f"The request options are {', '.join(RequestOptions.__annotations__)}."
            )
        reserved_tokens = validate_integer(merged.get("reserve") or 0, "reserve")
        non_message_tokens = sum(
            self._count_option_tokens(options.get(name)) if name in options else default_tokens
            for name, default_tokens in self._default_option_tokens.items()
        )
        model = validate_identifier(merged.get("model") or f"unnamed:{self.max_tokens}", "model")
        max_prompt_tokens = None if self.max_tokens is None else self.max_tokens - reserved_tokens
        cache_mark_count = count_cache_marks(merged.get("tools")) + count_cache_marks(merged.get("system"))
        return model, RequestLimits(max_prompt_tokens, reserved_tokens, non_message_tokens, cache_mark_count)

    def _count_option_tokens(self, value: Any) -> int:
        """Return the size of the `tools` or `system` option."""
        if not value:
            return 0
        if not self._entry_factory.has_custom_estimator:
            return tokens.estimate_tokens(value)
        content = value if isinstance(value, str) else str(value)
        return self._entry_factory.count_tokens({"role": "system", "content": content})

    async def _apply_before_send(self, view: View) -> View:
        if self._before_send is not None:
            messages = await await_if_needed(self._before_send(view))
            source = view._request.source
            if not source.content_token.is_valid:
                await source.require_intact(view._state.header)
            is_slow = view._state.memory_bytes > MAX_INLINE_ANALYSIS_BYTES
            await run_in_thread_if(
                is_slow, self._set_messages, view, view.messages if messages is None else messages
            )
        return view

    def _set_messages(self, view: View, messages: Any) -> None:
        """Validate the output of `before_send`, and update the messages and sizes of `view` to match."""
        factory = self._entry_factory
        entries = [
            factory.create_entry(
                message.data, "stand-in", tokens=factory.count_tokens_cached(message.version, message.data)
            )
            for message in validate_messages(messages)
        ]
        if view.retry:
            entries = [factory.strip_media(entry) for entry in entries]
        view.messages = [entry.data for entry in entries]
        view._estimated_tokens = sum_tokens(entries)
        view.tokens = view._calibration.predict_prompt_tokens(view._estimated_tokens)


def _validate_send(send: object) -> None:
    if not callable(send):
        raise InvalidArgument(f"send must be a function of the messages, not {type(send).__name__}.")
