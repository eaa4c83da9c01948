"""The providers' official clients, connected to a loopback `ModelServer`."""

import os
import ssl
from contextlib import asynccontextmanager, closing
from functools import cache
from unittest.mock import patch

import anthropic
import boto3
import ollama
import openai
from botocore.config import Config
from google import genai


@cache
def _get_boto_session():
    return boto3.Session(aws_access_key_id="unused", aws_secret_access_key="unused", region_name="us-east-1")


@asynccontextmanager
async def open_client(name, url):
    """Yield the client `name`, such as "gemini" or "gemini-async"."""
    provider, is_async = name.removesuffix("-async"), name.endswith("-async")
    if provider == "bedrock":
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        with (
            patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"),
            closing(_get_boto_session().client("bedrock-runtime", endpoint_url=url, config=config)) as client,
        ):
            yield client
        return
    if provider == "gemini":
        # Loading the system's certificates takes longer than a test, and loopback needs none.
        options = {"base_url": url, "client_args": {"verify": _get_ssl_context()}}
        options["async_client_args"] = {"verify": _get_ssl_context(), "ssl": _get_ssl_context()}
        owner = genai.Client(api_key="unused", vertexai=False, http_options=options)
        client = owner.aio if is_async else owner
    elif provider == "ollama":
        client = (ollama.AsyncClient if is_async else ollama.Client)(url, verify=_get_ssl_context())
    elif provider == "anthropic":
        client = (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(
            base_url=url, api_key="unused"
        )
    else:
        client = (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", api_key="unused")
    if is_async:
        async with client:
            yield client
    else:
        with client:
            yield client


@cache
def _get_ssl_context():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def send_request(name, client, messages, *, stream):
    """Call the model as the SDK's documentation does, and return whatever the SDK returns."""
    match name.removesuffix("-async"):
        case "gemini":
            method = client.models.generate_content_stream if stream else client.models.generate_content
            return method(model="scripted", contents=messages)
        case "bedrock":
            return (client.converse_stream if stream else client.converse)(
                modelId="scripted", messages=messages
            )
        case "ollama":
            return client.chat(model="scripted", messages=messages, stream=stream)
        case "anthropic":
            method = client.messages.stream if stream else client.messages.create
            return method(model="scripted", max_tokens=100, messages=messages)
        case "responses":
            return client.responses.create(model="scripted", input=messages, stream=stream)
    return client.chat.completions.create(model="scripted", messages=messages, stream=stream)


def convert_message(name, message):
    """Return a `{"role", "content"}` text message in the format of the client `name`."""
    role, text = message["role"], message["content"]
    if name.startswith("gemini"):
        return {"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}
    return {"role": role, "content": [{"text": text}]} if name == "bedrock" else message
