import pytest
from google.genai.types import GenerateContentConfig

from tests.support.chats import make_turns
from tests.support.model_server import ModelServer, count_tokens
from tests.support.provider_clients import open_client
from threadstore import Compactor, summarize_oldest
from threadstore.compaction.providers import bedrock_summarizer, gemini_summarizer, ollama_summarizer

# google-genai subclasses an aiohttp class that discourages it.
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")

SUMMARIZERS = {"gemini": gemini_summarizer, "bedrock": bedrock_summarizer, "ollama": ollama_summarizer}


@pytest.mark.parametrize("name", ["gemini", "gemini-async", "bedrock", "ollama", "ollama-async"])
async def test_summarizer_recovers_from_overflow_and_rejects_truncation(name):
    with ModelServer(window=700) as model:
        async with open_client(name, model.url) as client:
            summarize = SUMMARIZERS[name.removesuffix("-async")](client, "small")
            compactor = Compactor(1000, summarize_oldest(summarize))
            view = await compactor.fit(make_turns(12))
            assert (view.summary, view.compaction.error) == ("All is well.", None)
            assert model.refused
            assert "<u0>" in str(model.accepted[0])
            model.cut_off = True
            assert "cut off" in (await compactor.fit(make_turns(13))).compaction.error


@pytest.mark.parametrize(
    ("name", "options", "settings_key", "limit_key"),
    [
        ("gemini", {"config": GenerateContentConfig(temperature=0)}, "generationConfig", "maxOutputTokens"),
        ("bedrock", {"inferenceConfig": {"temperature": 0}}, "inferenceConfig", "maxTokens"),
        ("ollama", {"options": {"temperature": 0}}, "options", "num_predict"),
    ],
)
async def test_options_keep_the_output_limit(name, options, settings_key, limit_key):
    with ModelServer() as model:
        async with open_client(name, model.url) as client:
            strategy = summarize_oldest(
                SUMMARIZERS[name](client, "small", **options), max_input_tokens=20_000
            )
            await Compactor(1000, strategy).fit(make_turns(100))
    [request] = model.accepted
    settings = request[settings_key]
    assert settings["temperature"] == 0
    assert settings[limit_key] >= 200
    if name == "ollama":
        assert settings["num_ctx"] > count_tokens(request) + settings[limit_key]
