"""A llama.cpp server on loopback, whose chat template refuses roles that do not alternate."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import openai

# As in Mistral's template, neither tool results nor assistant messages with calls count as turns.
CHAT_TEMPLATE = """
{%- set state = namespace(turn_count=0, previous_role="") -%}
{%- for message in messages -%}
  {%- if message.role == "user" and state.previous_role == "tool" -%}
    {{- raise_exception("Role order: a user message follows a tool message") -}}
  {%- endif -%}
  {%- if not (message.role == "tool" or message.tool_calls or (loop.first and message.role == "system")) -%}
    {%- if message.role != ["user", "assistant"][state.turn_count % 2] -%}
      {{- raise_exception("Role order: user and assistant turns must alternate") -}}
    {%- endif -%}
    {%- set state.turn_count = state.turn_count + 1 -%}
  {%- endif -%}
  {%- set state.previous_role = message.role -%}
  {{- "<|im_start|>" + message.role + "\\n" + (message.content or "") -}}
  {%- for call in message.tool_calls or [] -%}{{- call.function | tojson -}}{%- endfor -%}
  {{- "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "<|im_start|>assistant\\n" -}}{%- endif -%}
"""


@asynccontextmanager
async def run_llama_server(executable, model_path, directory):
    """Start llama-server on a free loopback port, and yield an OpenAI client for it."""
    template_path, log_path = directory / "template.jinja", directory / "server.log"
    template_path.write_text(CHAT_TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [executable, "--model", model_path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "2048", "--cache-ram", "0"]
    command += ["--jinja", "--chat-template-file", template_path]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            base_url = f"http://127.0.0.1:{port}/v1"
            async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
                await wait_until_ready(client, process, log_path)
                yield client
        finally:
            process.terminate()


async def wait_until_ready(client, process, log_path):
    async with asyncio.timeout(120):
        while process.poll() is None:
            try:
                await client.completions.create(model="smollm2", prompt="Hello.", max_tokens=1)
                return
            except openai.APIConnectionError, openai.InternalServerError:
                await asyncio.sleep(0.5)
    sys.exit(f"llama-server exited with status {process.returncode}:\n{log_path.read_text()}")
