"""Behavior common to all commands."""

import re
from pathlib import Path

import pytest
import typer

from tests.support.chats import load_transcript, make_user_message
from threadstore.cli import app

CLI_DOCS = (Path(__file__).parents[2] / "docs" / "reference" / "cli.md").read_text(encoding="utf-8")
UNSAFE_TEXT = "zebra \x1b[2J\x9b31m\r\x07\u202e [bold red]x[/] \ud800"


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_and_option_is_documented(name):
    section = re.search(rf"^## {name}\n(.*?)(?=^## |\Z)", CLI_DOCS, re.DOTALL | re.MULTILINE)
    assert section
    text = CLI_DOCS.partition("\n## ")[0] + section[1]
    flags = [parameter.opts[0] for parameter in typer.main.get_command(app).commands[name].params]
    assert [flag for flag in flags if flag.startswith("--") and flag not in text] == []


@pytest.mark.parametrize(
    "command",
    [
        "threads",
        "show a",
        "search a",
        "log a",
        "stats",
        "export",
        "fork a b",
        "delete a -y",
        "import no.json",
    ],
)
async def test_missing_path_fails_without_creating_a_database(run_command, tmp_path, command):
    [line] = (await run_command(*command.split(), "--db", "typo.db", exit_code=1)).stderr.splitlines()
    assert line.startswith("Error: There is no")
    assert list(tmp_path.iterdir()) == []


async def test_output_escapes_control_characters_and_preserves_markup(run_with_database, store):
    id = "[red]\x1b[2J\nx"
    await store.thread(id).append({**make_user_message(UNSAFE_TEXT), "id": id})
    await store.thread(id).update(title=UNSAFE_TEXT[:-1])
    commands = [["threads"], ["show", id], ["show", id, "--view"], ["search", "zebra"], ["export"]]
    for command in [*commands, ["export", "--format", "markdown"]]:
        output = (await run_with_database(*command, color=True)).stdout_bytes.decode()
        assert "[bold red]x[/]" in output
        assert not re.search("[\x1b\x9b\r\x07\u202e]", output)
    assert (await run_with_database("show", id, "--json"))[0]["data"]["content"] == UNSAFE_TEXT
    await run_with_database(
        "import", "-", "--owner", "copy", input=(await run_with_database("export")).stdout_bytes
    )
    assert await load_transcript(store.scoped("copy").thread(id)) == await load_transcript(store.thread(id))
