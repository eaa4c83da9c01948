"""LiteLLM's proxy on loopback, with no database, telemetry or downloads."""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

_START_TIMEOUT_SECONDS = 300
_OFFLINE_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY_DISABLED": "True",
    "LITELLM_LOG": "ERROR",
}


@contextmanager
def run_litellm_proxy(executable, model_url, routes, token):
    """Yield the proxy's URL and process id. Each of `routes` is a model, whose upstream has its protocol."""
    models = []
    for route in routes:
        is_anthropic = route == "messages"
        parameters = {
            "model": "anthropic/claude-sonnet-4-5" if is_anthropic else "openai/gpt-4o",
            "api_base": model_url if is_anthropic else f"{model_url}/v1",
            "api_key": "unused",
        }
        models.append({"model_name": route, "litellm_params": parameters})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.yaml")
        config_path.write_text(json.dumps({"model_list": models}))
        command = [executable, "--config", config_path, "--host", "127.0.0.1", "--port", str(port)]
        environment = os.environ | _OFFLINE_VARIABLES | {"LITELLM_MASTER_KEY": token}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                _wait_until_listening(process, port)
                yield f"http://127.0.0.1:{port}", process.pid
            finally:
                process.terminate()


def _wait_until_listening(process, port):
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.5)
    raise RuntimeError(f"LiteLLM's proxy did not start listening on port {port}.")
