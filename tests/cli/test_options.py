import os
import subprocess
import sys
from pathlib import Path

import pytest

from threadstore import Store

FORMAT_MODULE = """
from threadstore import Format, Part, register_format

class Utterance(Format):
    name = "utterance"

    def recognises(self, message):
        return "utterance" in message

    def role(self, message):
        return "user"

    def parts(self, message):
        yield Part("text", ("utterance",))

register_format(Utterance())
"""


async def test_listed_modules_register_their_formats(tmp_path):
    (tmp_path / "my_formats.py").write_text(FORMAT_MODULE)
    async with Store(str(tmp_path / "threadstore.db")) as store:
        await store.thread("t").append({"utterance": "Hello."})

    def show_thread(module_names):
        # Registration is global, so it needs its own process. -P omits the directory, as a script does.
        command = [sys.executable, "-P", "-c", "from threadstore.cli import main; main()", "show", "t"]
        environment = os.environ | {"THREADSTORE_FORMATS": module_names, "THREADSTORE_URL": "threadstore.db"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert '"utterance"' in show_thread("")
    output = show_thread("json, my_formats,")
    assert "Hello." in output
    assert '"utterance"' not in output


@pytest.mark.parametrize("command", ["threads", "serve"])
@pytest.mark.parametrize(
    ("module_name", "expected"),
    [
        ("absent_formats", "ModuleNotFoundError"),
        ("broken_formats", "ZeroDivisionError"),
        ("formats.py", "not a module name"),
    ],
)
async def test_bad_module_is_reported_before_the_command_runs(
    run_command, monkeypatch, command, module_name, expected
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("broken_formats.py").write_text("1 / 0")
    result = await run_command(command, exit_code=1, env={"THREADSTORE_FORMATS": module_name})
    [line] = result.stderr.splitlines()
    assert all(text in line for text in ("THREADSTORE_FORMATS", repr(module_name), expected))
    assert not Path("threadstore.db").exists()
