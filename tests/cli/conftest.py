import asyncio
import json
from functools import partial

import pytest
from typer.testing import CliRunner

from threadstore.cli import app


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run a command in an empty directory and check its exit code. With --json, return the parsed output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("THREADSTORE_URL", raising=False)

    async def invoke_app(*arguments, exit_code=0, **options):
        argv = list(map(str, arguments))
        # A command starts its own event loop, so it needs its own thread.
        result = await asyncio.to_thread(CliRunner().invoke, app, argv, catch_exceptions=False, **options)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in argv else result

    return invoke_app


@pytest.fixture
def run_with_database(run_command, url):
    """Run a command with THREADSTORE_URL set to the test database, on each backend."""
    return partial(run_command, env={"THREADSTORE_URL": url})
