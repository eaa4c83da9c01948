"""The documentation: examples run, links resolve, and the reference matches the source."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import threadstore
from tests.support.model_server import ModelServer
from threadstore import schema, server, transfer

REPOSITORY_ROOT = Path(__file__).parents[1]
README = REPOSITORY_ROOT / "README.md"
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = sorted(DOCS_DIRECTORY.rglob("*.md"))


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def extract_relative_links(page):
    return re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))


def format_page_id(page):
    return page.relative_to(REPOSITORY_ROOT).as_posix()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ModelServer() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        for name in ("GOOGLE_GEMINI_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "OLLAMA_HOST"):
            monkeypatch.setenv(name, model.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "false")
        for name in ("GOOGLE_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "unused")
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, "unused")
        yield model


def test_readme_example_runs_as_script(model):
    [example] = extract_examples(README)
    Path("chat.py").write_text(example, encoding="utf-8")
    result = subprocess.run([sys.executable, "chat.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"user: Where is my order?\nassistant: {model.text}\n", "")


# The examples do not close their HTTP clients.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")  # In google-genai.
@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=format_page_id)
async def test_documentation_examples_run(page, model, monkeypatch):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for example in extract_examples(page):
        code = compile(example, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(coroutine := eval(code, vars(module))):
            await coroutine


@pytest.mark.parametrize("page", [*sorted(REPOSITORY_ROOT.glob("*.md")), *PAGES], ids=format_page_id)
def test_relative_links_resolve(page):
    for path, anchor in extract_relative_links(page):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "reference"))
    stored_pages = {
        path.name: path.read_text(encoding="utf-8") for path in script["OUTPUT_DIRECTORY"].iterdir()
    }
    pages = script["build_pages"]()
    outdated_names = [name for name in pages | stored_pages if pages.get(name) != stored_pages.get(name)]
    assert outdated_names == [], "The reference is out of date. Run scripts/reference."


@pytest.mark.parametrize(
    "module", [threadstore, schema, server, transfer], ids=lambda module: module.__name__
)
def test_the_reference_lists_every_exported_name(module):
    index = (DOCS_DIRECTORY / "reference" / "python" / "README.md").read_text(encoding="utf-8")
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    assert [name for name in names if f"[`{name}`]" not in index] == []


def test_the_readme_links_to_every_page():
    linked_pages = {REPOSITORY_ROOT / path for path, _ in extract_relative_links(README)}
    # The reference's index links to its own pages, and a vendor directory's README is no page of the manual.
    pages = [page for page in PAGES if page.parent.name not in ("python", "vendor")]
    assert [page for page in pages if page not in linked_pages] == []
