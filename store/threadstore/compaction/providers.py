"""Summarizers that call the providers' official clients, sync or async. No SDK is imported."""

from collections.abc import Mapping
from typing import Any

from threadstore.compaction.models import Summarizer, SummaryRequest
from threadstore.formats.tokens import estimate_text_tokens

_OUTPUT_LIMIT_FACTOR = 2
"""A summary that reaches the output limit is discarded, so the limit allows for reasoning and overrun."""
_MIN_GEMINI_OUTPUT_TOKENS = 8192
"""Gemini thinks by default, and its thoughts count against the output limit."""
_OLLAMA_THINKING_TOKENS = 2048
_OLLAMA_PROMPT_MARGIN = 1.5
"""Local models' tokenizers can count well above the estimate."""


def openai_summarizer(client: Any, model: str, **options: Any) -> Summarizer:
    """Create a summarizer that calls Chat Completions. `options` are passed to `create`.

    Args:
        client: An `openai.OpenAI` or `openai.AsyncOpenAI` client.
        model: The name of the model that writes the summaries.
        **options: Additional arguments of `client.chat.completions.create`.

    Returns:
        A function to pass to `summarize_oldest`.
    """

    def request_summary(request: SummaryRequest) -> Any:
        max_output_tokens = request.max_tokens * _OUTPUT_LIMIT_FACTOR
        limit = {} if "max_tokens" in options else {"max_completion_tokens": max_output_tokens}
        messages = [{"role": "user", "content": request.prompt}]
        return client.chat.completions.create(model=model, messages=messages, **limit | options)

    return request_summary


def anthropic_summarizer(client: Any, model: str, **options: Any) -> Summarizer:
    """Create a summarizer that calls Anthropic's Messages API. `options` are passed to `create`.

    Args:
        client: An `anthropic.Anthropic` or `anthropic.AsyncAnthropic` client.
        model: The name of the model that writes the summaries.
        **options: Additional arguments of `client.messages.create`.

    Returns:
        A function to pass to `summarize_oldest`.
    """

    def request_summary(request: SummaryRequest) -> Any:
        limit = {"max_tokens": request.max_tokens * _OUTPUT_LIMIT_FACTOR}
        messages = [{"role": "user", "content": request.prompt}]
        return client.messages.create(model=model, messages=messages, **limit | options)

    return request_summary


def gemini_summarizer(client: Any, model: str, **options: Any) -> Summarizer:
    """Create a summarizer that calls Gemini's `generate_content`.

    Args:
        client: A `google.genai.Client`, or its `aio` attribute.
        model: The name of the model that writes the summaries.
        **options: Additional arguments of `client.models.generate_content`. A `config` keeps the default
            `max_output_tokens` unless it sets its own.

    Returns:
        A function to pass to `summarize_oldest`.
    """
    config = _collect_settings(options.pop("config", None))

    def request_summary(request: SummaryRequest) -> Any:
        max_output_tokens = max(request.max_tokens * _OUTPUT_LIMIT_FACTOR, _MIN_GEMINI_OUTPUT_TOKENS)
        limit = {} if "maxOutputTokens" in config else {"max_output_tokens": max_output_tokens}
        return client.models.generate_content(
            model=model, contents=request.prompt, config=limit | config, **options
        )

    return request_summary


def bedrock_summarizer(client: Any, model: str, **options: Any) -> Summarizer:
    """Create a summarizer that calls Bedrock's Converse API.

    Args:
        client: A `bedrock-runtime` client of boto3, or an async client with the same `converse` method.
        model: The `modelId` of the model that writes the summaries.
        **options: Additional arguments of `client.converse`. An `inferenceConfig` keeps the default
            `maxTokens` unless it sets its own.

    Returns:
        A function to pass to `summarize_oldest`.
    """
    config = _collect_settings(options.pop("inferenceConfig", None))

    def request_summary(request: SummaryRequest) -> Any:
        limit = {"maxTokens": request.max_tokens * _OUTPUT_LIMIT_FACTOR}
        messages = [{"role": "user", "content": [{"text": request.prompt}]}]
        return client.converse(modelId=model, messages=messages, inferenceConfig=limit | config, **options)

    return request_summary


def ollama_summarizer(client: Any, model: str, **options: Any) -> Summarizer:
    """Create a summarizer that calls Ollama's chat API, with a context window that holds the prompt.

    Args:
        client: An `ollama.Client` or `ollama.AsyncClient`.
        model: The name of the model that writes the summaries.
        **options: Additional arguments of `client.chat`. Its `options` argument keeps the default
            `num_predict` and `num_ctx` unless it sets its own.

    Returns:
        A function to pass to `summarize_oldest`.
    """
    model_options = _collect_settings(options.pop("options", None))

    def request_summary(request: SummaryRequest) -> Any:
        max_output_tokens = request.max_tokens * _OUTPUT_LIMIT_FACTOR + _OLLAMA_THINKING_TOKENS
        window_tokens = int(estimate_text_tokens(request.prompt) * _OLLAMA_PROMPT_MARGIN) + max_output_tokens
        # Ollama silently truncates a prompt that exceeds `num_ctx`, and reloads the model when that changes.
        limits = {"num_predict": max_output_tokens, "num_ctx": 1 << window_tokens.bit_length()}
        messages = [{"role": "user", "content": request.prompt}]
        return client.chat(model=model, messages=messages, options=limits | model_options, **options)

    return request_summary


def _collect_settings(settings: Any) -> dict[str, Any]:
    """Return the fields that are set in `settings`, which is a mapping, a Pydantic model or None."""
    items = settings.items() if isinstance(settings, Mapping) else settings or ()
    return {name: value for name, value in items if value is not None}
