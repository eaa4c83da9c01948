"""`ThreadCompaction`: a Pydantic AI capability that replaces each request's messages with a view.

An *anonymous run* is one whose caller did not name a conversation. Most are never continued, so they must not
create a thread. Their checkpoints stay in memory until another run continues the conversation.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, override
from uuid import UUID

from pydantic_ai import RetryModelRequest, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CapabilityState
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import FunctionToolset
from xxhash import xxh3_128_digest

from threadstore import Compactor, InMemory, InvalidArgument, Message, RecallTool, Store, Thread, View
from threadstore.integrations.pydantic_ai.conversation_store import was_loaded
from threadstore.integrations.pydantic_ai.conversion import (
    HistorySerializer,
    PersistentPart,
    build_request_messages,
    find_persistent_parts,
    mark_pinned_messages,
    split_system_prompts,
)
from threadstore.integrations.pydantic_ai.erasures import ErasureDetector, find_erased_messages
from threadstore.integrations.sub_agents import RunMetadata, is_caller_thread, mark_caller
from threadstore.invalidation import ContentCache, acquire_token
from threadstore.messages.serialization import Json

_UUID7_ONE_SECOND = 1000 << 80
"""One second as a difference between UUID7 integers, whose top 48 bits are a timestamp in milliseconds."""
_MAX_PENDING_RUNS = 64
_RESTARTED_KEY = ("pydantic-ai.compaction", "restarted")


def _is_anonymous_run(ctx: RunContext[Any]) -> bool:
    """Return True if Pydantic AI generated the conversation id: a UUID7 created just after the run id."""
    try:
        run_id, conversation_id = UUID(ctx.run_id), UUID(ctx.conversation_id)
    except TypeError, ValueError:
        return False
    are_uuid7 = run_id.version == conversation_id.version == 7
    if not (are_uuid7 and 0 < conversation_id.int - run_id.int < _UUID7_ONE_SECOND):
        return False
    # Clock skew can also produce such an id, but a generated id occurs in no earlier run's messages.
    return not any(
        message.conversation_id == ctx.conversation_id and message.run_id not in (None, ctx.run_id)
        for message in ctx.messages
    )


class _PendingRun(NamedTuple):
    message_count: int
    history_digest: bytes
    metadata: RunMetadata


class _PendingCheckpoints:
    """The checkpoints of recent anonymous runs, by owner and conversation id."""

    def __init__(self) -> None:
        self._runs: ContentCache[tuple[str, str], _PendingRun] = ContentCache(_MAX_PENDING_RUNS)

    def add_run(self, thread: Thread, history: list[Json], metadata: RunMetadata) -> None:
        run = _PendingRun(len(history), _compute_digest(history), metadata)
        self._runs.put((thread.owner, thread.id), run, acquire_token(thread._address))

    async def persist_checkpoints(self, thread: Thread, history: list[Json]) -> None:
        """Move an anonymous run's checkpoints to `thread`, if `history` continues that run's history."""
        run = self._runs.get((thread.owner, thread.id))
        if run is None or not run.metadata.values:
            return
        values, run.metadata.values = run.metadata.values, {}
        # If the history differs, the summaries may quote a message that has since been erased.
        if _compute_digest(history[: run.message_count]) == run.history_digest:
            for namespace, entries in values.items():
                for key, value in entries.items():
                    await thread.metadata.compare_and_set(namespace, key, None, value)


def _compute_digest(history: list[Json]) -> bytes:
    return xxh3_128_digest(json.dumps(history, sort_keys=True).encode())


@dataclass
class _RunState:
    """What `ThreadCompaction` retains between the hooks of one run."""

    view: View | None = None
    """The view of the latest request, or None before the first."""
    retry_model_id: str | None = None
    """Set if `view` is the recovery from this model's overflow, and has not yet been sent."""
    is_anonymous: bool = False
    run_metadata: RunMetadata | None = None
    """Holds the checkpoints if the run must not write to the thread."""
    erased_messages: list[ModelMessage] = field(default_factory=list)
    pinned_messages: list[Message] = field(default_factory=list)


@dataclass
class ThreadCompaction(AbstractCapability[Any]):
    """Sends the model a view of the run's history, and stores checkpoints in the conversation's thread.

    Args:
        store: An async store.
        compactor: The compactor. With `recall=True`, the agent also gets the recall tool.
        owner: A function that takes the run context and returns the run's owner. By default, every run uses
            the owner of `store`.

    Raises:
        InvalidArgument: An argument has the wrong type.
    """

    store: Store
    compactor: Compactor
    owner: Callable[[RunContext[Any]], str] | None = None
    _serializer: HistorySerializer = field(
        default_factory=HistorySerializer, init=False, repr=False, compare=False
    )
    _pending_checkpoints: _PendingCheckpoints = field(
        default_factory=_PendingCheckpoints, init=False, repr=False, compare=False
    )
    _erasure_detector: ErasureDetector = field(
        default_factory=ErasureDetector, init=False, repr=False, compare=False
    )

    _get_run_state: ClassVar[CapabilityState[_RunState]] = CapabilityState(_RunState)

    def __post_init__(self) -> None:
        if not isinstance(self.store, Store):
            raise InvalidArgument(f"store must be a threadstore.Store, not {type(self.store)}.")
        if not isinstance(self.compactor, Compactor):
            raise InvalidArgument(f"compactor must be a Compactor, not {self.compactor!r:.80}.")
        if self.owner is not None and not callable(self.owner):
            raise InvalidArgument(
                f"owner must be a function of the run context, not {self.owner!r:.80}. "
                "For a single owner, pass store.scoped(owner) as store."
            )

    @classmethod
    @override
    def get_serialization_name(cls) -> None:
        """Return None, because an agent spec cannot describe a store."""
        return None

    @override
    def get_ordering(self) -> CapabilityOrdering:
        """Run innermost, so that other capabilities' additions to a request count against the budget."""
        return CapabilityOrdering(position="innermost")

    @override
    def get_toolset(self) -> FunctionToolset[Any] | None:
        """Return the recall tool if the compactor has `recall=True`, otherwise None."""
        if not self.compactor.recall:
            return None
        schema = RecallTool.name, RecallTool.description, RecallTool.parameters
        return FunctionToolset(
            [Tool.from_schema(self._run_recall_tool, *schema, takes_ctx=True, strict=False)]
        )

    @override
    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Return a copy of `request_context` whose messages are a view of the history.

        Raises:
            InvalidArgument: The run has no conversation id, or `owner` returned an invalid owner.
        """
        state, thread = self._get_run_state(ctx), self._get_thread(ctx)
        is_first_request, history = state.view is None, request_context.messages
        if is_first_request:
            await self._start_run(ctx, state, thread, history)
        if state.erased_messages:
            history = [message for message in history if message not in state.erased_messages]
        history = split_system_prompts(history)
        serialized = self._serializer.serialize_history(history, thread)
        persistent_parts = find_persistent_parts(history)
        if is_first_request and state.run_metadata is None:
            await self._pending_checkpoints.persist_checkpoints(thread, serialized)
        if state.view is None or state.retry_model_id != request_context.model.model_id:
            source = InMemory(
                mark_pinned_messages(serialized, state.pinned_messages),
                state.run_metadata or thread.metadata,
            )
            options = _build_request_options(request_context, persistent_parts)
            state.view = await self.compactor.context(source, **options)
        state.retry_model_id = None
        if state.is_anonymous and state.run_metadata and state.view.compaction:
            self._pending_checkpoints.add_run(thread, serialized, state.run_metadata)
        messages = build_request_messages(state.view, history, serialized, persistent_parts)
        return replace(request_context, messages=messages)

    @override
    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """Retry the request with a smaller view if `error` is an overflow. Otherwise raise `error`.

        Raises:
            RetryModelRequest: A smaller view is ready.
            ContextTooLarge: The compactor could not recover from the overflow.
        """
        state = self._get_run_state(ctx)
        if state.view is None:
            raise error
        state.view = await self.compactor.recover(state.view, error)
        state.retry_model_id = request_context.model.model_id
        raise RetryModelRequest

    @override
    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Calibrate the token estimate from `response.usage`, and return `response` unchanged."""
        view, input_tokens = self._get_run_state(ctx).view, response.usage.input_tokens
        # With a tool that the provider runs, input_tokens is a sum over several passes.
        has_server_tool = any(part.part_kind.startswith("builtin-tool") for part in response.parts)
        # Calibration costs a commit, so skip it if the estimate was too high by at most 10%.
        if view and not has_server_tool and not 0.9 * view.tokens <= input_tokens <= view.tokens:
            await self.compactor.report_usage(view, input_tokens)
        return response

    @override
    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, handler: Callable[[Any], Awaitable[Any]], args: Any, **_: Any
    ) -> Any:
        """Run a tool. An agent that it runs under this conversation's id does not use the thread."""
        with mark_caller(self._get_thread(ctx)):
            return await handler(args)

    async def _start_run(
        self, ctx: RunContext[Any], state: _RunState, thread: Thread, history: list[ModelMessage]
    ) -> None:
        """Decide where the run's checkpoints go, and read the thread's pins and erasures."""
        state.is_anonymous = _is_anonymous_run(ctx)
        if state.is_anonymous or is_caller_thread(thread):
            state.run_metadata = RunMetadata()
            return
        earlier_messages = [message for message in history if message.run_id != ctx.run_id]
        if not earlier_messages:
            if await thread.was_deleted():
                # A new conversation reuses the id. This creates its thread, so that it can store checkpoints.
                await thread.metadata.set(*_RESTARTED_KEY, True)
            return
        log_summary = await self._erasure_detector.read_log_summary(thread)
        if log_summary.has_erasure:
            state.erased_messages = await find_erased_messages(thread, earlier_messages)
        if log_summary.revision:
            state.pinned_messages = await thread.pinned()
        elif was_loaded(thread) or (await thread.was_deleted() and await thread.info() is None):
            state.run_metadata = RunMetadata()  # A checkpoint would bring back the deleted thread.

    async def _run_recall_tool(self, ctx: RunContext[Any], /, **arguments: Any) -> str:
        thread = self._get_thread(ctx)
        # A run can pass the conversation id of another scope, but cannot have loaded that history.
        run_ids = {message.run_id for message in ctx.messages} - {None}
        if not any(message.data.get("run_id") in run_ids for message in await thread.slice(-50)):
            return "Nothing of this conversation has been saved yet."
        return await RecallTool(thread)(arguments)

    def _get_thread(self, ctx: RunContext[Any]) -> Thread:
        if not ctx.conversation_id:
            raise InvalidArgument(
                f"The run's conversation_id is {ctx.conversation_id!r}. "
                "Pass conversation= or conversation_id= to agent.run."
            )
        store = self.store if self.owner is None else self.store.scoped(self.owner(ctx))
        return store.thread(ctx.conversation_id)


def _build_request_options(
    request_context: ModelRequestContext, persistent_parts: list[PersistentPart]
) -> dict[str, Any]:
    """Return the `model`, `system` and `tools` arguments of `Compactor.context` for a request."""
    parameters = request_context.model_request_parameters
    tools = [*parameters.function_tools, *parameters.output_tools]
    schemas = [[tool.name, tool.description, tool.parameters_json_schema] for tool in tools]
    if parameters.output_object and not parameters.output_tools:
        schemas.append([parameters.output_object.json_schema])
    instructions: list[Any] = [part.content for part in parameters.instruction_parts or ()]
    instructions += [getattr(part, "content", None) or "" for _, part in persistent_parts]
    return {
        "model": request_context.model.model_id,
        "system": "\n\n".join(map(str, instructions)),
        "tools": schemas,
    }
