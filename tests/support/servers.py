"""Real servers on loopback: an ASGI app in this process, or a `threadstore serve` subprocess."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import uvicorn

from threadstore.concurrency import await_if_needed

SERVE_COMMAND = [sys.executable, "-c", "from threadstore.cli import main; main()", "serve"]


@asynccontextmanager
async def run_test_server(app, lifespan="on"):
    """Serve `app` on a free port, and yield its base URL."""
    config = uvicorn.Config(app, port=0, lifespan=lifespan, log_config=None, ws="none", interface="asgi3")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup()
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        await server.shutdown()


async def run_schemathesis(url, config, working_directory, *options):
    """Run Schemathesis with a fixed seed, assert that it passes, and return its report."""
    (working_directory / "schemathesis.toml").write_text(config)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *options),
        *("--seed=1", "--phases=fuzzing", "--generation-database=none"),
        cwd=working_directory,
        stdout=asyncio.subprocess.PIPE,
    )
    report = (await process.communicate())[0].decode()
    assert process.returncode == 0, report
    return report


def build_environment(**variables):
    """Return this process's environment without its THREADSTORE variables, updated with `variables`."""
    return {name: value for name, value in os.environ.items() if "THREADSTORE" not in name} | variables


@contextmanager
def run_serve_process(*arguments, **variables):
    """Run `threadstore serve` with these command-line `arguments` and environment `variables`."""
    command = [*SERVE_COMMAND, "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, env=build_environment(**variables), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(3))
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+))", banner).groups()
            yield SimpleNamespace(url=url, port=port, banner=banner, process=process)
        finally:
            process.terminate()


def make_messages_body(*messages):
    """Return the HTTP API's request body for appending or saving `messages`."""
    return {"messages": [{"data": message} for message in messages]}


async def wait_until(condition):
    """Poll `condition`, which can be synchronous or asynchronous, and return its first truthy result."""
    async with asyncio.timeout(20):
        while not (value := await await_if_needed(condition())):
            await asyncio.sleep(0.01)
    return value
