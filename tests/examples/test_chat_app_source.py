"""The size of the example's backend, and the tutorial's copy of it."""

import ast
import re
from pathlib import Path

import threadstore
import threadstore.server

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
SOURCE = (DOCS_DIRECTORY / "examples" / "chat_app" / "app.py").read_text(encoding="utf-8")


def list_nonblank_lines(text):
    return [line for line in text.splitlines() if line]


def test_backend_has_at_most_40_lines_apart_from_imports_and_comments():
    lines = [line for line in list_nonblank_lines(SOURCE) if not re.match(r"\s*#|import |from ", line)]
    assert len(lines) <= 40
    # With these, ruff would accept any layout.
    assert not re.search(r"#\s*(fmt|noqa|ruff)", SOURCE)


def test_backend_imports_only_public_names_and_no_local_module():
    public_names = {module.__name__: module.__all__ for module in (threadstore, threadstore.server)}
    local_modules = {path.stem for path in (DOCS_DIRECTORY / "examples" / "chat_app").iterdir()}
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names, module_name = {alias.name for alias in node.names}, getattr(node, "module", "")
            assert not local_modules & {module_name, *names}
            if module_name.startswith("threadstore"):
                assert names <= set(public_names[module_name])


def test_tutorial_code_equals_the_backend():
    tutorial = (DOCS_DIRECTORY / "tutorial.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```", tutorial, re.DOTALL | re.MULTILINE)
    # The file's first line refers to the tutorial.
    assert list_nonblank_lines("".join(blocks)) == list_nonblank_lines(SOURCE)[1:]
