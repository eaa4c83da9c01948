"""Contract tests for the private names of openai-agents that the integration depends on.

A failure here means that an SDK release renamed one of them or changed how it is used.
"""

from dataclasses import replace

from agents import (
    Agent,
    Model,
    ModelProvider,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    RunConfig,
    SQLiteSession,
)
from agents.models._run_context import get_model_run_owner
from agents.run_internal import items as internal_items
from agents.testing import ModelStep, assistant_message
from openai import AsyncOpenAI

from tests.integrations.openai_agents.builders import make_scripted_model, run_agent
from tests.support.chats import make_user_message
from threadstore import Compactor
from threadstore.integrations.openai_agents import CompactingModel, ThreadSession


async def run_wrapped_model(model, thread):
    """Run one turn with `model` inside a `CompactingModel`."""
    session = ThreadSession(thread, Compactor(2000))
    await run_agent(Agent("support", model=CompactingModel(model, session)), "Hello", session)


def test_strip_internal_input_item_metadata_removes_runner_keys_from_a_copy():
    runner_keys = (
        "created_by",
        internal_items.TOOL_CALL_SESSION_DESCRIPTION_KEY,
        internal_items.TOOL_CALL_SESSION_TITLE_KEY,
    )
    item = make_user_message("Hello") | dict.fromkeys(runner_keys, "value")
    assert internal_items.strip_internal_input_item_metadata(item) == make_user_message("Hello")
    assert item.keys() > set(runner_keys)


async def test_compaction_session_reads_preserves_history_on_append(thread):
    class SessionWithoutDeclaration(ThreadSession):
        """The SDK ignores an inherited declaration."""

    assert SQLiteSession._preserves_history_on_append is True
    async with AsyncOpenAI(base_url="http://127.0.0.1:1", api_key="unused") as client:
        for session_class, expected in ((ThreadSession, True), (SessionWithoutDeclaration, False)):
            wrapper = OpenAIResponsesCompactionSession(thread.id, session_class(thread), client=client)
            assert wrapper._preserves_history_on_append is expected


async def test_runner_calls_cleanup_on_run_end_of_the_wrapped_model(thread):
    async def record_cleanup(owner):
        owners.append(owner)

    assert hasattr(Model, "_cleanup_on_run_end")
    model, owners = make_scripted_model("Fine."), []
    model._cleanup_on_run_end = record_cleanup
    await run_wrapped_model(model, thread)
    assert len(owners) == 1


async def test_get_model_run_owner_returns_the_argument_of_cleanup_on_run_end(thread):
    async def record_cleanup(owner):
        owners.append(owner)

    def record_owner(_):
        owners.append(get_model_run_owner())
        return [assistant_message("Fine.")]

    model, owners = make_scripted_model(ModelStep.respond(record_owner)), []
    model._cleanup_on_run_end = record_cleanup
    await run_wrapped_model(model, thread)
    [call_owner, cleanup_owner] = owners
    assert call_owner is cleanup_owner


async def test_runner_applies_get_request_settings_of_the_wrapped_model(thread):
    class CompactingProvider(ModelProvider):
        def get_model(self, model_name):
            return CompactingModel(model, thread, Compactor(2000))

    assert hasattr(Model, "_get_request_settings")
    model = make_scripted_model("Fine.")
    model._get_request_settings = lambda settings, **_: replace(settings, temperature=0.25)
    # The runner calls the hook only if it inferred settings from a model name.
    config = RunConfig(model_provider=CompactingProvider())
    await run_agent(Agent("support", model="gpt-5"), "Hello", None, run_config=config)
    assert model.last_call.model_settings.temperature == 0.25


async def test_runner_applies_supports_default_prompt_cache_key_of_the_wrapped_model(thread):
    assert hasattr(OpenAIResponsesModel, "_supports_default_prompt_cache_key")
    for is_supported in (True, False):
        model = make_scripted_model("Fine.")
        model._supports_default_prompt_cache_key = lambda is_supported=is_supported: is_supported
        await run_wrapped_model(model, thread)
        assert ("prompt_cache_key" in (model.last_call.model_settings.extra_args or {})) is is_supported
