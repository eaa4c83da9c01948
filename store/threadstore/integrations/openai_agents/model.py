"""`CompactingModel`: an Agents SDK model that replaces the input of each call with a view."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any, override

from agents import (
    AgentOutputSchemaBase,
    Handoff,
    ItemHelpers,
    Model,
    ModelResponse,
    ModelSettings,
    MultiProvider,
    Tool,
    TResponseInputItem,
)
from agents.items import TResponseStreamEvent

# Private to the SDK, and covered by a contract test.
from agents.models._run_context import get_model_run_owner

from threadstore import Compactor, InMemory, InvalidArgument, Thread, View, classify_overflow
from threadstore.integrations.openai_agents.callers import is_sub_agent_run
from threadstore.integrations.openai_agents.session import ThreadSession, strip_runner_metadata
from threadstore.integrations.sub_agents import RunMetadata

# The Responses API can start a stream with these events, and only then reject the request as too long.
_NON_OUTPUT_EVENTS = {
    "response.created",
    "response.queued",
    "response.in_progress",
    "response.failed",
    "error",
}

# The attributes that the runner uses on a model, other than get_response and stream_response.
_DELEGATED_ATTRIBUTES = (
    "model",
    "close",
    "get_default_model_settings",
    "get_live_input_mode",
    "get_retry_advice",
    # Private to the SDK, and covered by contract tests.
    "_get_request_settings",
    "_supports_default_prompt_cache_key",
)


class CompactingModel(Model):
    """Sends `model` a view that fits the budget on every call, and retries with a smaller one on overflow.

    Args:
        model: The model to wrap, or a model name for the SDK's default provider.
        session: The run's session, whose thread stores the checkpoints. For a run without a session, the
            thread itself.
        compactor: The compactor. Defaults to the session's.

    Raises:
        InvalidArgument: An argument has the wrong type, or neither `compactor` nor `session` has a compactor.
    """

    def __init__(
        self, model: Model | str, session: ThreadSession | Thread, compactor: Compactor | None = None
    ) -> None:
        self.wrapped = MultiProvider().get_model(model) if isinstance(model, str) else model
        if not isinstance(self.wrapped, Model):
            raise InvalidArgument(f"model must be a Model or a model name, not {model!r:.80}.")
        self._has_session = isinstance(session, ThreadSession)
        self.session = session if isinstance(session, ThreadSession) else ThreadSession(session)
        compactor = compactor or self.session.compactor
        if not isinstance(compactor, Compactor):
            raise InvalidArgument(
                f"compactor must be a Compactor, not {compactor!r:.80}. "
                "Pass one to CompactingModel or to its ThreadSession."
            )
        self.compactor = compactor
        self.session._has_compacting_model = True
        self._sub_agent_metadata: dict[int, RunMetadata] = {}
        for name in _DELEGATED_ATTRIBUTES:
            if hasattr(self.wrapped, name):
                setattr(self, name, getattr(self.wrapped, name))

    @override
    async def _cleanup_on_run_end(self, owner: object) -> None:
        self._sub_agent_metadata.pop(id(owner), None)
        if self.session._active_run is owner:
            self.session._active_run = None
        await self.wrapped._cleanup_on_run_end(owner)

    def _find_sub_agent_metadata(self, input_items: list[Any]) -> RunMetadata | None:
        """Return the checkpoint storage of the current run if it is a sub-agent's, otherwise None.

        An agent that is used as a tool inherits its caller's `RunConfig.model`, but not its session.
        """
        session, run = self.session, get_model_run_owner()
        if is_sub_agent_run(session.thread):
            return self._sub_agent_metadata.setdefault(id(run), RunMetadata())
        if session._active_run is None:
            session._active_run = run
        history = session._run_history
        if run is None or run is session._active_run:
            return None
        if history and history.read_items and history.is_prefix_of(input_items):
            return None  # A concurrent run on the same session.
        return self._sub_agent_metadata.setdefault(id(run), RunMetadata())

    @override
    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        """Return the wrapped model's response to a view of `input`. Other arguments are passed unchanged.

        Raises:
            ContextTooLarge: The compactor could not recover from an overflow.
        """
        other_args: Any = (model_settings, tools, output_schema, handoffs, *args)
        schemas = _collect_schemas(tools, output_schema, handoffs)
        call = _ModelCall(self, system_instructions, input, schemas, kwargs)
        items = await call.build_input()
        while True:
            try:
                response = await self.wrapped.get_response(system_instructions, items, *other_args, **kwargs)
            except Exception as error:
                items = await call.build_retry_input(error)
            else:
                await call.report_usage(response)
                return response

    @override
    async def stream_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        """Stream the wrapped model's response to a view of `input`. Other arguments are passed unchanged.

        Events are buffered until the first output, so that an overflow before it can be retried invisibly.

        Raises:
            ContextTooLarge: The compactor could not recover from an overflow.
        """
        other_args: Any = (model_settings, tools, output_schema, handoffs, *args)
        schemas = _collect_schemas(tools, output_schema, handoffs)
        call = _ModelCall(self, system_instructions, input, schemas, kwargs)
        items = await call.build_input()
        while True:
            buffered_events: list[TResponseStreamEvent] = []
            has_output, stream_error = False, None
            try:
                async with AsyncExitStack() as exit_stack:
                    events = self.wrapped.stream_response(system_instructions, items, *other_args, **kwargs)
                    if hasattr(events, "aclose"):
                        exit_stack.push_async_callback(events.aclose)
                    async for event in events:
                        buffered_events.append(event)
                        has_output = has_output or event.type not in _NON_OUTPUT_EVENTS
                        if event.type == "response.completed":
                            await call.report_usage(event.response)
                        while has_output and buffered_events:
                            yield buffered_events.pop(0)
            except Exception as error:
                if not has_output and (not buffered_events or classify_overflow(error)):
                    items = await call.build_retry_input(error)
                    continue
                stream_error = error
            for event in buffered_events:
                yield event
            if stream_error is not None:
                raise stream_error
            return


def _collect_schemas(
    tools: list[Tool], output_schema: AgentOutputSchemaBase | None, handoffs: list[Handoff]
) -> list[Any]:
    """Return the schemas that count against the budget, as the `tools` argument of `Compactor.context`."""
    definitions = [
        (tool.name, getattr(tool, "description", ""), getattr(tool, "params_json_schema", {}))
        for tool in tools
    ]
    definitions += [
        (handoff.tool_name, handoff.tool_description, handoff.input_json_schema) for handoff in handoffs
    ]
    if output_schema is not None and not output_schema.is_plain_text():
        definitions.append((output_schema.name(), "", output_schema.json_schema()))
    return [
        {"name": name, "description": description, "parameters": parameters}
        for name, description, parameters in definitions
    ]


class _ModelCall:
    """Builds the views for one model call and its retries.

    Input filters and handoffs can change the call's input. The view is built from the thread if the input
    still matches it, and from the input otherwise.
    """

    def __init__(
        self,
        model: CompactingModel,
        system_instructions: str | None,
        input: Any,
        schemas: list[Any],
        call_kwargs: dict[str, Any],
    ) -> None:
        self._compactor = model.compactor
        self._session = model.session
        self._has_session = model._has_session
        self._thread = model.session.thread
        self._history = model.session._run_history
        self._input = ItemHelpers.input_to_new_input_list(input) if isinstance(input, str) else input
        self._options: dict[str, Any] = {"system": system_instructions, "tools": schemas}
        if isinstance(model_name := getattr(model.wrapped, "model", None), str):
            self._options["model"] = model_name
        # With either argument, OpenAI stores the history and the input contains only the new items.
        self._has_server_side_history = bool(
            call_kwargs.get("previous_response_id") or call_kwargs.get("conversation_id")
        )
        self._view: View | None = None
        self._sub_agent_metadata = model._find_sub_agent_metadata(self._input)

    async def build_input(self) -> list[Any]:
        """Return the items to send on the first attempt."""
        if self._has_server_side_history:
            return self._input
        if self._sub_agent_metadata is not None:
            self._history, source = None, InMemory(self._input, self._sub_agent_metadata)
            return await self._apply_view(await self._compactor.context(source, **self._options))
        if self._history is None and self._has_session:
            await self._session._restore_run_history(self._input)
            self._history = self._session._run_history
        history = self._history
        if history is not None and self._input == history.read_items + history.added_items:
            expected_revision = history.revision + history.write_count
            expected_count = history.message_count + len(history.added_items)
            view = await self._compactor.context(self._thread, **self._options)
            # On a mismatch, another run has written to the thread, and this run must not answer its messages.
            if view.revision == expected_revision and view.transcript_messages == expected_count:
                return await self._apply_view(view)
        return await self._apply_view(await self._build_view_from_input())

    async def build_retry_input(self, error: Exception) -> list[Any]:
        """Return the items of a smaller view if `error` is an overflow. Otherwise raise `error`."""
        if self._view is None:
            raise error
        view = await self._compactor.recover(self._view, error)
        if view.revision != self._view.revision:
            view = await self._build_view_from_input()
        return await self._apply_view(view)

    async def report_usage(self, response: Any) -> None:
        if self._view is not None:
            await self._compactor.report_usage(self._view, response)

    async def _build_view_from_input(self) -> View:
        history, metadata = self._history, self._thread.metadata
        if history is not None and history.read_items and history.is_prefix_of(self._input):
            transcript = await self._thread.load(at=history.revision)
            source = InMemory([*transcript, *self._input[len(history.read_items) :]], metadata)
        else:
            # A rewritten history has its own key, so that it does not evict the transcript's checkpoints.
            extends_transcript = history is not None and not history.read_items
            source = InMemory(self._input, metadata, None if extends_transcript else "input")
        return await self._compactor.context(source, **self._options)

    async def _apply_view(self, view: View) -> list[Any]:
        """Make `view` the current view, and return its items."""
        self._view = view
        if view.compaction and self._history:
            await self._history.save_resume_point(self._thread)
        return strip_runner_metadata(view.messages)
