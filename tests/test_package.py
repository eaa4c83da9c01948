"""The lazy imports of the package. Each test needs a new interpreter, in which none has been resolved."""

import subprocess
import sys

HELP_PROGRAM = """
import sys
from threadstore.cli import app

app(["--help"], standalone_mode=False)
loaded = {"asyncio", "msgspec", "rich", "sqlalchemy"} & sys.modules.keys()
assert not loaded, loaded
"""
EXPORTS_PROGRAM = """
import pickle
import threadstore

assert set(threadstore.__all__) <= set(dir(threadstore))
error = pickle.loads(pickle.dumps(threadstore.NotFound("text")))
assert type(error) is threadstore.NotFound
from threadstore import *

assert schema.__name__ == "threadstore.schema"
assert isinstance(Store, type)
"""


def run_program(source):
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_help_does_not_import_the_library():
    run_program(HELP_PROGRAM)


def test_lazy_exports_support_dir_pickle_and_star_import():
    run_program(EXPORTS_PROGRAM)
