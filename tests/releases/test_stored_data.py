"""The current code reads and continues what each release stored. See `generate_fixtures`."""

import copy
import gzip
import json
import shutil
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import psycopg
import pytest

from tests.releases import compaction_scenarios as compaction
from tests.releases import integration_scenarios as integrations
from tests.releases import langgraph_scenarios as langgraph
from tests.releases import storage_scenarios as storage
from tests.releases.reads import VERIFICATION_FIELDS, get_ids, read_store, select_fields
from threadstore import Compactor, InvalidMessage, Store, summarize_oldest
from threadstore.integrations.langchain.sync_record import SyncState
from threadstore.integrations.pydantic_ai import ThreadConversations
from threadstore.transfer import import_threads

RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/store.sqlite"))


class RestoredRelease(NamedTuple):
    directory: Path
    url: str
    expected: dict


@pytest.fixture(params=RELEASES)
def release_directory(request):
    return Path(__file__).parent / request.param


@pytest.fixture(params=["sqlite", "postgres", "export"])
def source(request):
    return request.param


@pytest.fixture
def url(request, source):
    return request.getfixturevalue("postgres_url" if source.endswith("postgres") else "sqlite_url")


@pytest.fixture
async def release(release_directory, source, url):
    """A copy of the release's data at `url`, and the results that the release recorded."""
    if source == "sqlite":
        shutil.copyfile(release_directory / "store.sqlite", url.removeprefix("sqlite:///"))
    elif source == "postgres":
        with psycopg.connect(url) as connection:
            connection.execute((release_directory / "postgresql.sql").read_bytes())
    else:
        async with Store(url) as store:
            imported = await import_threads(store, release_directory / "export.jsonl")
        assert imported.conflicts == 0
    results_path = release_directory / ("postgresql.json.gz" if source == "postgres" else "sqlite.json.gz")
    return RestoredRelease(release_directory, url, json.loads(gzip.decompress(results_path.read_bytes())))


@pytest.fixture
async def store(release):
    async with Store(release.url) as store:
        yield store


@pytest.fixture
def summarizer():
    return compaction.CountingSummarizer()


@contextmanager
def assert_index_is_not_written(url):
    if url.startswith("sqlite"):
        connection, query = sqlite3.connect(url.removeprefix("sqlite:///")), "PRAGMA data_version"
    else:
        connection = psycopg.connect(url, autocommit=True)
        query = "SELECT ctid::text, xmin::text FROM threadstore_search_blocks ORDER BY 1"
    with closing(connection):
        before = connection.execute(query).fetchall()
        yield
        assert connection.execute(query).fetchall() == before


def test_the_first_release_has_fixtures():
    assert "0.1.0" in RELEASES


@pytest.mark.parametrize("source", ["sqlite", "postgres", "export", "export-to-postgres"])
async def test_reads_match_the_recorded_values_and_verify_passes(store, release):
    reads, expected = await read_store(store), copy.deepcopy(release.expected)
    # 0.1.0 did not know Gemini's format, so its role filter missed this thread's last message.
    *_, gemini_reply = await store.thread("unusual/ü 线").load()
    expected["reads"][""]["threads"]["unusual/ü 线"]["iterate"] = [gemini_reply.id]
    assert reads == expected["reads"]
    for owner, owner_reads in reads.items():
        for thread_id, thread_reads in owner_reads["threads"].items():
            # Equality ignores key order and the difference between 1 and 1.0.
            expected_messages = expected["reads"][owner]["threads"][thread_id]["load"]
            assert json.dumps(thread_reads["load"]) == json.dumps(expected_messages)
    assert (
        await storage.follow_cursors(store, expected["client_state"]["cursors"]) == expected["cursor_pages"]
    )

    verification = await store.verify()
    assert verification.ok, verification.problems
    assert select_fields(verification, VERIFICATION_FIELDS) == expected["verification"]


async def test_search_rebuilds_the_index_once_and_returns_the_recorded_hits(store, release, source):
    hits = await storage.search_indexed_threads(store)
    with assert_index_is_not_written(release.url):
        assert await storage.search_indexed_threads(store) == hits
    for scope, expected_by_query in release.expected["search"].items():
        for query, expected in expected_by_query.items():
            # 0.1.0 returned an inherited message once for each fork.
            assert all(hit in expected for hit in hits[scope][query]), (scope, query)
            assert {id for _, id in hits[scope][query]} == {id for _, id in expected}, (scope, query)
    assert await storage.search_backlog(store) == release.expected["backlog_search"]


async def test_erased_messages_and_issued_views_are_not_stored_when_resent(store, release):
    for thread in map(store.thread, ("erased", "erased-fork")):
        await thread.append(storage.ERASED_MESSAGE)
        await thread.save([message.data for message in storage.ERASED_TRANSCRIPT])
        assert get_ids(await thread.load()) == ["q1", "a1", "a2"]

    for thread_id, view_messages in release.expected["client_state"]["issued_views"].items():
        with pytest.raises(InvalidMessage):
            await store.thread(thread_id).save(view_messages)


async def test_views_and_next_turns_reuse_the_stored_checkpoints(store, release, summarizer):
    assert await compaction.read_views(store, summarizer) == release.expected["views"]
    assert await compaction.run_next_turns(store, summarizer) == release.expected["next_views"]
    assert summarizer.call_count == 0
    assert (await store.verify()).ok


async def test_a_new_compaction_extends_the_summary_and_preserves_checkpoint_fields(store):
    thread, requests = store.thread("resummarized"), []
    record = (await Compactor.compactions(thread))[-1]
    stored_checkpoint, *_ = await thread.metadata.get(compaction.CHECKPOINTS, record.key)

    def summarize_messages(request):
        requests.append(request)
        return "New summary."

    await thread.append(*compaction.build_plain_turns(16, 24))
    await Compactor(300, summarize_oldest(summarize_messages)).context(thread)
    assert [request.previous for request in requests] == [record.summary]

    # The older checkpoint was decoded and encoded again, which drops any field that is no longer read.
    checkpoints = await thread.metadata.get(compaction.CHECKPOINTS, record.key)
    assert stored_checkpoint in [
        {name: each.get(name) for name in stored_checkpoint} for each in checkpoints[1:]
    ]


async def test_another_budget_starts_from_the_stored_summary(store, summarizer):
    thread = store.thread("resummarized")
    record = (await Compactor.compactions(thread))[-1]
    view = await Compactor(400, summarize_oldest(summarizer)).context(thread)
    assert view.compaction
    assert view.summary == record.summary
    assert summarizer.call_count == 0


async def test_calibration_and_the_learned_limit_apply(store, release, summarizer, monkeypatch):
    # A learned limit expires after a week.
    monkeypatch.setattr(time, "time", lambda: release.expected["generated_at"])
    assert await compaction.read_calibration(store, summarizer) == release.expected["calibration"]
    assert summarizer.call_count == 0


async def test_the_chat_endpoint_recognizes_retries_and_erased_replies(store, release):
    results = await integrations.resume_chat_endpoint(store, release.url)
    assert results["retry"] == [200, release.expected["client_state"]["reply_ids"][2]]
    assert results["erased_retry_status"] == 409
    assert "answer 1" not in results["keyed_transcript"]
    assert len(results["upstream_prompts"]) == 2, "Expected one call per new question, and no summary."
    assert results == release.expected["chat_endpoint"]


async def test_framework_integrations_resume(store, release, summarizer):
    expected, client_state = release.expected, release.expected["client_state"]
    openai_agents = await integrations.resume_openai_agents(store, summarizer, client_state["run_state"])
    assert openai_agents == expected["openai_agents"]
    assert await integrations.resume_pydantic_ai(store, summarizer) == expected["pydantic_ai"]
    assert await integrations.resume_chatkit(store, client_state["chatkit_cursor"]) == expected["chatkit"]
    assert summarizer.call_count == 0


@pytest.mark.parametrize("source", ["sqlite", "postgres"])
async def test_pydantic_ai_returns_to_a_branch_that_only_earlier_revisions_hold(store):
    store = store.scoped("pydantic-ai")
    conversations = ThreadConversations(store)
    record = await conversations.read_record("branched")
    await conversations.branch("branched", from_entry=record.branches[0], expected_revision=record.revision)
    assert get_ids(await store.thread("branched").load()) == get_ids(await store.thread("main").load())


async def test_a_langgraph_agent_resumes_without_duplicates(store, release, summarizer, tmp_path):
    checkpointer_path = shutil.copyfile(release.directory / "langgraph.sqlite", tmp_path / "langgraph.sqlite")
    results = await langgraph.resume_langgraph(store, checkpointer_path, summarizer)
    assert results == release.expected["langgraph"]
    assert all(len(set(result["prompt"])) == len(result["prompt"]) for result in results.values())
    assert summarizer.call_count == 0


async def test_the_middleware_writes_the_released_field_names(release_directory, tmp_path):
    released_path = shutil.copyfile(release_directory / "langgraph.sqlite", tmp_path / "released.sqlite")
    async with Store(f"sqlite:///{tmp_path / 'store.sqlite'}") as store:
        await langgraph.populate_langgraph(store, tmp_path / "current.sqlite")
    released_names = await langgraph.read_sync_field_names(released_path)
    current_names = await langgraph.read_sync_field_names(tmp_path / "current.sqlite")
    # 0.1.0 wrote these two after time travel, which now makes a branch instead.
    assert set(released_names) - set(current_names) == {"released", "whole"}
    assert set(released_names) <= {field.encode_name for field in msgspec.structs.fields(SyncState)}
