"""`ThreadMiddleware`: the agent hooks that record messages and replace the model's input with a view."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, NotRequired, override
from uuid import uuid4

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain.agents.middleware.types import OmitFromOutput, PrivateStateAttr
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from threadstore import Compactor, InMemory, InvalidArgument, RecallTool, Store, Thread, View
from threadstore.integrations import blocking
from threadstore.integrations.blocking.event_loop import can_block, run_on_loop, wrap_blocking_function
from threadstore.integrations.langchain.conversion import resolve_message, serialize_messages
from threadstore.integrations.langchain.loaded_checkpoint import OWNER_KEY, LoadedCheckpoint
from threadstore.integrations.langchain.parent_graph import claim_parent_state
from threadstore.integrations.langchain.state_sync import StateSynchronizer
from threadstore.integrations.langchain.sync_record import (
    STATE_KEY,
    MessageId,
    SyncState,
    build_rollback,
    decode_sync_state,
    require_owner,
)
from threadstore.integrations.sub_agents import RunMetadata, is_caller_thread, mark_caller

_HOOK_SUFFIXES = (".before_agent", ".before_model", ".after_model", ".after_agent")


class _MiddlewareState(AgentState[Any]):
    threadstore: NotRequired[Annotated[str, PrivateStateAttr]]
    """A `SyncState`, encoded as JSON."""
    threadstore_owner: NotRequired[Annotated[str, OmitFromOutput]]
    """The owner that the last state update named."""


class ThreadMiddleware(AgentMiddleware[_MiddlewareState, Any]):
    """Stores each run's messages in the thread named by its `thread_id`, and compacts the model's input.

    Args:
        store: An async store for `ainvoke` and `astream`, or a blocking store for `invoke` and `stream`.
        compactor: An async or blocking compactor. With `recall=True`, the agent also gets the recall tool.
        owner: A function that takes the LangGraph runtime and returns the run's owner. By default, every run
            uses the owner of `store`.

    Raises:
        InvalidArgument: An argument has the wrong type. A run raises it if it has no `thread_id`, if it is
            async with a blocking store or the reverse, or if its checkpoint belongs to another owner.
            With `owner`, it also raises it after a state update that does not name the owner.
    """

    state_schema = _MiddlewareState

    def __init__(
        self,
        store: Store | blocking.Store,
        compactor: Compactor | blocking.Compactor,
        *,
        owner: Callable[[Runtime[Any]], str] | None = None,
    ) -> None:
        self._is_blocking = isinstance(store, blocking.Store)
        store, compactor = blocking.unwrap(store), blocking.unwrap(compactor)
        if not isinstance(store, Store):
            raise InvalidArgument(f"store must be a Store, not {type(store)}.")
        if not isinstance(compactor, Compactor):
            raise InvalidArgument(f"compactor must be a Compactor, not {compactor!r:.80}.")
        if owner is not None and not callable(owner):
            raise InvalidArgument(
                f"owner must be a function of the runtime, not {owner!r:.80}. "
                "For a single owner, pass store.scoped(owner) as store."
            )
        self._store, self._compactor, self._get_owner = store, compactor, owner
        recall_tool = StructuredTool(
            name=RecallTool.name,
            description=RecallTool.description,
            args_schema=RecallTool.parameters,
            func=lambda **arguments: self._run_blocking(lambda: self._run_recall_tool(**arguments)),
            coroutine=self._run_recall_tool,
        )
        self.tools = [recall_tool] if compactor.recall else []

    # Each before_* or after_* hook adds a step to the graph, and every step costs a checkpointer write.
    @override
    async def abefore_agent(self, state: _MiddlewareState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Record the owner of the input, before later middleware can interrupt the run or fail."""
        thread, config, messages = self._get_thread(runtime), get_config(), state["messages"]
        checkpoint = LoadedCheckpoint(config, is_blocking=self._is_blocking)
        foreign_ids: set[MessageId] = set()
        if checkpoint.has_parent_state and not _is_sub_agent(thread, config):
            foreign_ids = await claim_parent_state(thread, checkpoint, messages)
        sync, rollback = await self._claim_state(thread, state)
        if foreign_ids and not rollback:
            rollback = build_rollback(sync, messages, foreign_ids, clear=False)
            return {STATE_KEY: sync.encode_json()} | (rollback or {})
        return rollback or {STATE_KEY: sync.encode_json()}

    @override
    async def abefore_model(self, state: _MiddlewareState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Store the user message or the tool results, before later middleware can trim them."""
        thread = self._get_thread(runtime)
        sync, rollback = await self._claim_state(thread, state)
        if rollback or (synchronizer := self._create_synchronizer(thread, state, sync)) is None:
            return rollback or {STATE_KEY: sync.encode_json()}
        await synchronizer.record_and_trim_state()
        return synchronizer.build_state_update() or None

    @override
    async def aafter_agent(self, state: _MiddlewareState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Store changes made after the last model call: a tool's direct return, or an edit of the reply."""
        thread = self._get_thread(runtime)
        sync, rollback = await self._claim_state(thread, state, is_last_hook=True)
        if rollback or (synchronizer := self._create_synchronizer(thread, state, sync)) is None:
            return rollback
        await synchronizer.record_state()
        return synchronizer.build_state_update() or None

    @override
    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        """Call `handler` with a view as the request's messages, retry on overflow, and store the reply."""
        state: Any = request.state
        thread = self._get_thread(request.runtime)
        sync, rollback = await self._claim_state(thread, state)
        if rollback:
            require_owner(thread, sync)
            raise _build_unclaimed_input_error(thread)
        if synchronizer := self._create_synchronizer(thread, state, sync):
            view = await self._build_view(synchronizer, request)
        else:
            source = InMemory(serialize_messages(request.messages), RunMetadata(sync.sub_agent_metadata))
            view = await self._compactor.context(source, **_build_request_options(request))
        originals_by_id = {message.id: message for message in request.messages}
        while True:
            try:
                messages = [resolve_message(data, originals_by_id) for data in view.messages]
                response = await handler(request.override(messages=messages))
                break
            except Exception as error:
                view = await self._compactor.recover(view, error)
        for message in response.result:
            message.id = message.id or str(uuid4())
            if isinstance(message, AIMessage) and message.usage_metadata:
                await self._compactor.report_usage(view, message)
        if synchronizer:
            await synchronizer.record_reply(response.result)
        update = synchronizer.build_state_update() if synchronizer else {STATE_KEY: sync.encode_json()}
        # Middleware that repeats the model call passes this same state object, and discards the command.
        state.update(update)
        return ExtendedModelResponse(response, Command(update=update))

    @override
    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        """Call `handler`. An agent that the tool runs on this thread neither reads nor writes the thread."""
        with self._enter_tool_call(request):
            return await handler(request)

    @override
    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        """Call `handler`. An agent that the tool runs on this thread neither reads nor writes the thread."""
        with self._enter_tool_call(request):
            return handler(request)

    @override
    def before_agent(self, state: _MiddlewareState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Run `abefore_agent` on the background event loop."""
        return self._run_blocking(lambda: self.abefore_agent(state, runtime))

    @override
    def before_model(self, state: _MiddlewareState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Run `abefore_model` on the background event loop."""
        return self._run_blocking(lambda: self.abefore_model(state, runtime))

    @override
    def after_agent(self, state: _MiddlewareState, runtime: Runtime[Any]) -> dict[str, Any] | None:
        """Run `aafter_agent` on the background event loop."""
        return self._run_blocking(lambda: self.aafter_agent(state, runtime))

    @override
    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        """Run `awrap_model_call` on the background event loop, and `handler` in the calling thread."""
        return self._run_blocking(lambda: self.awrap_model_call(request, wrap_blocking_function(handler)))

    async def _claim_state(
        self, thread: Thread, state: Any, *, is_last_hook: bool = False
    ) -> tuple[SyncState, dict[str, Any] | None]:
        """Return the state's record, and the update that removes any input of another or an unknown owner.

        An error would discard that update, so the next hook raises if the run cannot continue.
        """
        config, messages = get_config(), state["messages"]
        checkpoint = LoadedCheckpoint(config, is_blocking=self._is_blocking)
        sync = decode_sync_state(state, thread.owner)
        if STATE_KEY not in state and checkpoint.is_time_travel:
            sync.owner = await checkpoint.find_first_owner(thread.owner)
        elif sync.owner != thread.owner:
            # After the last hook, the result must not contain the other owner's messages.
            message_ids = {message.id for message in messages}
            if rollback := build_rollback(sync, messages, message_ids, clear=is_last_hook):
                return sync, rollback
        require_owner(thread, sync)
        if (unclaimed_ids := await checkpoint.find_unclaimed_ids(sync)) is not None:
            if checkpoint.is_resuming:
                raise _build_unclaimed_input_error(thread)
            if rollback := build_rollback(sync, messages, unclaimed_ids, clear=False):
                return sync, rollback
            if all(message.id in unclaimed_ids for message in messages):
                raise _build_unclaimed_input_error(thread)
        elif self._get_owner is not None and await checkpoint.has_unowned_update(sync, messages):
            raise _build_unowned_update_error(thread)
        sync.step = config["metadata"]["langgraph_step"]
        return sync, None

    def _create_synchronizer(self, thread: Thread, state: Any, sync: SyncState) -> StateSynchronizer | None:
        """Return the synchronizer for the current hook, or None in a sub-agent, which has no thread."""
        if _is_sub_agent(thread, config := get_config()):
            return None
        return StateSynchronizer(thread, state, sync, config, is_blocking=self._is_blocking)

    def _run_blocking[T](self, function: Callable[[], Awaitable[T]]) -> T:
        if not self._is_blocking:
            raise InvalidArgument(
                "ThreadMiddleware's store is async. Call ainvoke or astream, or pass a "
                "threadstore.integrations.blocking.Store as store."
            )
        return run_on_loop(function)

    async def _build_view(self, synchronizer: StateSynchronizer, request: ModelRequest[Any]) -> View:
        """Build the view from the thread if the request matches its transcript, otherwise from a list."""
        thread, options = synchronizer.thread, _build_request_options(request)
        await synchronizer.synchronize_with_thread()
        if synchronizer.matching_revision is not None and request.messages == request.state["messages"]:
            view = await self._compactor.context(thread, **options)
            if view.revision == synchronizer.matching_revision:
                synchronizer.update_trim_boundary(view)
                return view
        messages, trimmable_count = await synchronizer.build_conversation(request.messages)
        view = await self._compactor.context(InMemory(messages, thread.metadata), **options)
        synchronizer.update_trim_boundary(view, trimmable_count)
        return view

    def _enter_tool_call(self, request: ToolCallRequest) -> AbstractContextManager[None]:
        thread = self._resolve_thread(get_runtime())
        # Another owner can resume an interrupted run, which starts at its tools.
        require_owner(thread, decode_sync_state(request.state, thread.owner))
        is_recall = bool(self.tools) and request.tool is self.tools[0]
        return nullcontext() if is_recall else mark_caller(thread)

    async def _run_recall_tool(self, **arguments: Any) -> str:
        thread = self._get_thread(get_runtime())
        if _is_sub_agent(thread, get_config()):
            return "This agent has no stored conversation to recall from."
        return await RecallTool(thread)(arguments)

    def _get_thread(self, runtime: Runtime[Any]) -> Thread:
        # A blocking store's hooks run on the background loop, so any other thread implies an async run.
        if self._is_blocking and can_block():
            raise InvalidArgument(
                "ThreadMiddleware's store is blocking. Call invoke or stream, or pass a threadstore.Store "
                "as store."
            )
        return self._resolve_thread(runtime)

    def _resolve_thread(self, runtime: Runtime[Any]) -> Thread:
        thread_id = get_config().get("configurable", {}).get("thread_id")
        if thread_id is None:
            raise InvalidArgument(
                'The config of this run has no thread_id. Pass config={"configurable": {"thread_id": "..."}}.'
            )
        store = self._store if self._get_owner is None else self._store.scoped(self._get_owner(runtime))
        return store.thread(str(thread_id))


def _build_unowned_update_error(thread: Thread) -> InvalidArgument:
    return InvalidArgument(
        f"An update that does not name this run's owner wrote messages under the thread_id {thread.id!r}. "
        f'Put "{OWNER_KEY}": owner beside "messages" in update_state and Command(update=). '
        "New input is refused once: send it again to discard that update."
    )


def _build_unclaimed_input_error(thread: Thread) -> InvalidArgument:
    return InvalidArgument(
        f"The checkpointer holds an unknown owner's input under the thread_id {thread.id!r}: its run stopped "
        "before ThreadMiddleware's first hook. Send the input again. To resume such a run, list "
        "ThreadMiddleware before the middleware whose before_agent hook stopped it."
    )


def _is_sub_agent(thread: Thread, config: RunnableConfig) -> bool:
    """Return True if the run with `config` was started by a tool or a hook of an agent on `thread`.

    An agent that is a node of another graph is not a sub-agent.
    """
    if is_caller_thread(thread):
        return True
    *parent_tasks, _ = config["configurable"].get("checkpoint_ns", "").split("|")
    node_names = [task.rpartition(":")[0] for task in parent_tasks]
    # LangGraph copies the outermost run's thread_id to the metadata, where nested runs inherit it.
    return any(name == "tools" or name.endswith(_HOOK_SUFFIXES) for name in node_names) and (
        str(config.get("metadata", {}).get("thread_id", thread.id)) == thread.id
    )


def _build_request_options(request: ModelRequest[Any]) -> dict[str, Any]:
    """Return the `model`, `system` and `tools` arguments of `Compactor.context` for `request`."""
    tools = [tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools]
    if request.response_format:
        tools += [spec.json_schema for spec in ToolStrategy(request.response_format.schema).schema_specs]
    model_name = getattr(request.model, "model_name", None) or getattr(request.model, "model", None)
    return {
        "model": model_name if isinstance(model_name, str) else type(request.model).__name__,
        "system": request.system_prompt,
        "tools": tools,
    }
