"""Replay a transcript through a compactor, and assert the invariants of every view."""

from functools import cache

import botocore.session
import ollama
from botocore.validate import validate_parameters
from google.genai.types import Content
from langchain_core.messages import messages_from_dict
from pydantic_ai.messages import ModelMessagesTypeAdapter

from tests.support.replay import INVALID_STRATEGIES, STRATEGIES, InMemoryMetadata, ViewInvariantChecker
from threadstore import Compactor, ContextTooLarge, Message


@cache
def load_converse_shape():
    service_model = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service_model.operation_model("Converse").input_shape


def validate_with_sdk(format, messages):
    """Raise if the official SDK of `format` validates requests, and refuses `messages`."""
    match format:
        case "pydantic_ai":
            ModelMessagesTypeAdapter.validate_python(messages)
        case "langchain":
            messages_from_dict(messages)
        case "bedrock":
            validate_parameters({"modelId": "model", "messages": messages}, load_converse_shape())
        case "gemini" | "gemini_sdk":
            for message in messages:
                Content.model_validate(message)
        case "ollama":
            for message in messages:
                ollama.Message(
                    **message | {"images": [{"value": image} for image in message.get("images", ())]}
                )


async def replay_transcript(format, messages, strategy, budget, step=1, thread=None):
    """Check the view after every `step` messages, and then after each rewrite of `messages`.

    If `thread` is given, a warm and a cold compactor must both return the same view as `fit`.
    """
    checker = ViewInvariantChecker(format, budget, is_custom_strategy=strategy in INVALID_STRATEGIES)
    metadata = InMemoryMetadata()
    # The thread's compactors summarize the same messages again, which `checker` must not count.
    summarize_untracked = ViewInvariantChecker(format, budget).summarize

    def make_compactor(summarize=summarize_untracked):
        return Compactor(budget, (STRATEGIES | INVALID_STRATEGIES)[strategy](summarize), strategy_key="test")

    in_memory_compactor, warm_compactor = make_compactor(checker.summarize), make_compactor()
    for message_count in range(step, len(messages) + 1, step):
        if thread:
            await thread.append(*messages[message_count - step : message_count])
        try:
            view = await in_memory_compactor.fit(messages[:message_count], metadata)
        except ContextTooLarge:
            assert checker.may_raise_context_too_large(messages[:message_count]), "unexpected ContextTooLarge"
            return
        violations = list(checker.find_violations(messages[:message_count], view))
        assert not violations, f"after {message_count} messages: {violations}"
        validate_with_sdk(format, view.messages)
        assert (
            await in_memory_compactor.fit(messages[:message_count], metadata)
        ).messages == view.messages, "repeated fit"
        if thread:
            assert (await warm_compactor.context(thread)).messages == view.messages, "warm compactor"
            assert (await make_compactor().context(thread)).messages == view.messages, "cold compactor"
    for rewritten in generate_rewrites(messages):
        try:
            view = await in_memory_compactor.fit(rewritten, metadata)
        except ContextTooLarge:
            assert checker.may_raise_context_too_large(rewritten), "unexpected ContextTooLarge"
            return
        violations = list(checker.find_stateless_violations(rewritten, view))
        assert not violations, f"after a rewrite to {len(rewritten)} messages: {violations}"


def generate_rewrites(messages):
    """Yield variants of `messages` with changed pins, with one message removed, and rewound."""
    for pin_interval in (7, 4, 100):
        yield [
            Message(message.data, pinned=index % pin_interval == 2) for index, message in enumerate(messages)
        ]
    yield messages[:-3] + messages[-2:]
    for message_count in range(len(messages) - 1, 0, -3):
        yield messages[:message_count]
