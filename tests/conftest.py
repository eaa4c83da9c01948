"""Shared fixtures. A test that uses `url`, `store`, `thread` or `sql` runs on SQLite and PostgreSQL."""

import asyncio
import gc
import itertools
import os
import re
import shutil
import sqlite3
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from pytest_postgresql.janitor import DatabaseJanitor

from tests.support.postgres_server import PostgresServer, find_binaries, find_memory_directory
from threadstore import Store
from threadstore.formats import registry

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
# With `tmp_path` on tmpfs, SQLite's commits do not wait for a disk.
if memory_directory := find_memory_directory():
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", memory_directory)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_OUTER_LAYERS = ("tests/cli/", "tests/integrations/", "tests/server/")
_database_counter = itertools.count()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Return one more worker than there are cores, because many tests wait for timeouts or subprocesses."""
    return os.process_cpu_count() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Keep the imported modules out of garbage collection, which would traverse them again and again."""
    # Hypothesis checks its own generator with `gc.get_referrers`, which does not return frozen objects.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_addoption(parser):
    parser.addoption(
        "--all-databases", action="store_true", help="run the tests of the outer layers on both databases too"
    )


def pytest_collection_modifyitems(config, items):
    """Run each test of an outer layer on one database, chosen by a hash of its name.

    These layers use only the public API, whose own tests run on both. Both would exceed CI's time limit.
    """
    if config.getoption("--all-databases"):
        return
    variants = defaultdict(list)
    for item in items:
        if item.nodeid.startswith(_OUTER_LAYERS) and "url" in item.fixturenames:
            variants[re.sub(r"(?<=[\[-])(sqlite|postgres)(?=[\]-])", "", item.nodeid)].append(item)
    deselected = {pair[zlib.crc32(name.encode()) % 2] for name, pair in variants.items() if len(pair) == 2}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


@pytest.fixture(autouse=True)
def restore_registered_formats():
    """A format that a test or a docs example registers could replace a built-in one in later tests."""
    formats = registry._FORMATS.copy()
    yield
    registry._FORMATS[:] = formats


@pytest.fixture(autouse=True)
def postpone_background_indexing(monkeypatch):
    """Its writes would otherwise fall at a random point of each test that runs for over a second."""
    monkeypatch.setattr("threadstore.storage.search.service._POLL_SECONDS", 3600)


@pytest.fixture(scope="session")
def postgres_binaries():
    if find_binaries() is None:
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("PostgreSQL is not installed: pg_ctl is not on PATH or in Debian's directory.")


@pytest.fixture(scope="session")
def postgres_server(postgres_binaries):
    with PostgresServer() as server:
        yield server


class SharedConnectionJanitor(DatabaseJanitor):
    """Creates and drops a database through `connection`, instead of connecting for each operation."""

    def __init__(self, connection, database_name, template):
        info = connection.info
        super().__init__(
            user=info.user, host=info.host, port=info.port, dbname=database_name, template_dbname=template
        )
        self.connection = connection
        # The constructor accepts FILE_COPY only with `copy_method`, which requires PostgreSQL 18.
        self.strategy = "FILE_COPY" if info.server_version >= 150000 else None

    def cursor(self):
        return self.connection.cursor()


def create_schema(url):
    async def open_store():
        async with Store(url):
            pass

    # The calling thread may be running a test's event loop.
    with ThreadPoolExecutor() as executor:
        executor.submit(asyncio.run, open_store()).result()


@pytest.fixture(scope="session")
def postgres_admin_connection(postgres_server):
    with psycopg.connect(postgres_server.url(), autocommit=True) as connection:
        yield connection


@pytest.fixture(scope="session")
def postgres_template(postgres_server, postgres_admin_connection):
    with SharedConnectionJanitor(postgres_admin_connection, "migrated", "template1"):
        create_schema(postgres_server.url("migrated"))
        yield "migrated"


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.db"
    create_schema(f"sqlite:///{path}")
    return path


@pytest.fixture
def migrated_database():
    """Start the test's databases as copies of a migrated template, which is faster than running Alembic."""


@pytest.fixture
def postgres_url(request, postgres_server, postgres_admin_connection):
    database_name, template = f"test_{next(_database_counter)}", "template1"
    if "migrated_database" in request.fixturenames:
        template = request.getfixturevalue("postgres_template")
    with SharedConnectionJanitor(postgres_admin_connection, database_name, template):
        yield postgres_server.url(database_name)


@pytest.fixture
def sqlite_url(request, tmp_path):
    if "migrated_database" in request.fixturenames:
        shutil.copyfile(request.getfixturevalue("sqlite_template"), tmp_path / "chat.db")
    return f"sqlite:///{tmp_path / 'chat.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    """Return the URL of a new database. It has no tables unless the test uses `migrated_database`."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def store(url, migrated_database):
    async with Store(url) as store:
        yield store


@pytest.fixture
def thread(store):
    return store.thread("support-42")


@pytest.fixture
def sql(url):
    """Return a function that executes SQL on a separate connection, with `?` as the placeholder."""

    def execute_sql(statement, *params):
        if url.startswith("sqlite"):
            connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
        else:
            connection, statement = psycopg.connect(url, autocommit=True), statement.replace("?", "%s")
        with closing(connection):
            cursor = connection.execute(statement, params or ())
            return cursor.fetchall() if cursor.description else None

    return execute_sql
