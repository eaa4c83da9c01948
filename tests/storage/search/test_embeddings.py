"""Hybrid search with sqlite-vec and pgvector. Only the embedding model is scripted."""

import asyncio
import json
import os
import sys
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import openai
import pytest
from pytest_postgresql.janitor import DatabaseJanitor

from tests.storage.search.helpers import append_texts, search_ids
from tests.support.chats import make_assistant_message
from tests.support.postgres_server import PostgresServer
from tests.support.servers import wait_until
from threadstore import InvalidArgument, Message, Store, Unavailable, create_openai_embedder
from threadstore.storage.search import embedding, service

TOPICS = [{"car", "sedan"}, {"doctor", "physician"}, {"lamp", "light"}, {"fox"}]
SELECT_VECTORS = "SELECT thread_id, id FROM threadstore_search_vectors ORDER BY 1, 2"


@pytest.fixture(scope="module")
def pgvector_server():
    if not (binaries := os.environ.get("PGVECTOR_BINARIES")):
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("PGVECTOR_BINARIES does not name the bin directory of a PostgreSQL with pgvector.")
    server = PostgresServer()
    server.binaries = Path(binaries)
    with server:
        yield server


@pytest.fixture
def postgres_url(pgvector_server):
    """Replace the shared fixture with a database that can have pgvector."""
    server, database_name = pgvector_server, f"test_{uuid.uuid4().hex}"
    with DatabaseJanitor(user=server.user, host=server.host, port=server.port, dbname=database_name):
        yield server.url(database_name)


class TopicModel:
    """Counts the words of each topic, and records the batches of messages that it is given."""

    def __init__(self, topics=TOPICS):
        self.topics, self.batches, self.error = topics, [], None

    def __call__(self, texts):
        if self.error or any("rejected" in text for text in texts):
            raise self.error or ValueError("The input is invalid.")
        if texts != [embedding._PROBE_TEXT]:
            self.batches.append(texts)
        return [[sum(word in topic for word in text.split()) for topic in self.topics] for text in texts]


@pytest.fixture
def model():
    return TopicModel()


@pytest.fixture
async def store(url, model):
    async with Store(url, embed=model) as store:
        yield store


async def test_paraphrases_are_found_within_the_scope_and_filters(store, thread):
    await append_texts(thread, sedan="my sedan broke", both="my car broke", other="my physician left")
    boundary = datetime.now(UTC)
    await thread.append(Message(make_assistant_message("poor sedan"), "reply"))
    await append_texts(store.scoped("ann").thread("t"), foreign="her sedan")
    await thread.fork("fork")
    await store.update_search_index()
    for scope in (store, thread):
        first_id, *other_ids = await search_ids(scope, "car")
        assert (first_id, sorted(other_ids)) == ("both", ["reply", "sedan"])
        assert await search_ids(scope, "car", offset=1) == other_ids
        assert await search_ids(scope, "car", role="assistant") == ["reply"]
        assert await search_ids(scope, "car", since=boundary) == ["reply"]
        assert await search_ids(scope, "left") == ["other"]
    assert "foreign" in await search_ids(store, "car", all_owners=True)
    await thread.create_branch(parent_id="both")
    assert await search_ids(thread, "doctor") == []
    assert await search_ids(thread, "doctor", include_branches=True) == ["other"]


async def test_each_version_is_embedded_once_in_the_background_in_batches(url, model, sql, monkeypatch):
    monkeypatch.setattr(service, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(service, "_IDLE_MICROSECONDS", 0)
    async with Store(url, embed=model) as store:
        await append_texts(store.thread("t"), **{f"m{index}": f"car {index}" for index in range(70)})
        await wait_until(lambda: len(sql(SELECT_VECTORS)) == 70)
    async with Store(url, embed=model) as store:
        await store.thread("t").fork("fork")
        await store.thread("t").edit("m0", make_assistant_message("physician"))
        await store.update_search_index()
        assert list(map(len, model.batches)) == [64, 6, 1]
        assert len(sql(SELECT_VECTORS)) == 141  # The edited message has two versions.
        assert await search_ids(store, "doctor") == ["m0"]
        assert (await store.verify()).ok


async def test_a_failing_model_is_reported_and_degrades_to_words(store, thread, model, caplog):
    model.error = ConnectionError("The secret text was refused.")
    await append_texts(thread, sedan="my sedan", car="my car")
    await store.update_search_index()
    assert await search_ids(thread, "car") == ["car"]
    status = await store.get_search_status()
    assert (status.unembedded_thread_count, status.embedding_error) == (1, model.error)
    assert "failed with ConnectionError" in caplog.text
    assert "secret" not in caplog.text

    model.error = None
    await store.update_search_index()
    assert await search_ids(thread, "car") == ["car", "sedan"]
    assert await store.get_search_status() == service.SearchStatus(0, 0, None)


async def test_a_rejected_message_does_not_hold_up_the_others(store, thread, sql):
    await append_texts(thread, first="sedan", second="rejected", third="light")
    await store.update_search_index()
    assert sql(SELECT_VECTORS) == [(thread.id, "first"), (thread.id, "third")]
    assert isinstance((await store.get_search_status()).embedding_error, ValueError)


async def test_a_stalled_model_blocks_nothing_and_cannot_restore_an_erased_vector(
    url, model, sql, monkeypatch
):
    monkeypatch.setattr(embedding, "_QUERY_TIMEOUT_SECONDS", 0.05)
    has_started, may_finish = asyncio.Event(), asyncio.Event()

    async def embed_slowly(texts):
        if texts != [embedding._PROBE_TEXT]:
            has_started.set()
            await may_finish.wait()
        return model(texts)

    async with Store(url, embed=embed_slowly) as store:
        thread = store.thread("t")
        await append_texts(thread, secret="sedan", kept="car")
        update_task = asyncio.create_task(store.update_search_index())
        await has_started.wait()
        assert await search_ids(thread, "car") == ["kept"]
        await thread.erase("secret")
        may_finish.set()
        await update_task
    assert sql(SELECT_VECTORS) == [("t", "kept")]


async def test_a_store_without_embed_destroys_vectors(url, store, thread, sql):
    await append_texts(thread, secret="sedan", edited="light", kept="physician")
    await thread.fork("fork")
    await store.update_search_index()
    await store.close()
    async with Store(url) as plain_store:
        await plain_store.thread(thread.id).erase("secret")
        assert {id for _, id in sql(SELECT_VECTORS)} == {"edited", "kept"}
        await plain_store.thread(thread.id).delete()
        await plain_store.thread("fork").edit("edited", make_assistant_message("other"))
        await plain_store.prune(versions_older_than=timedelta(0))
        assert sql(SELECT_VECTORS) == [("fork", "kept")]
        await plain_store.delete_all()
        assert sql(SELECT_VECTORS) == []


@pytest.mark.parametrize("topics", [TOPICS[::-1], [*TOPICS, {"extra"}]], ids=["model", "dimension"])
async def test_another_model_embeds_every_message_again(url, store, thread, topics, caplog):
    await append_texts(thread, sedan="my sedan", light="my light", physician="my physician")
    await store.update_search_index()
    async with Store(url, embed=TopicModel(topics)) as new_store:
        await new_store.update_search_index()
        assert "The embedding model has changed" in caplog.text
        assert await search_ids(new_store, "doctor") == ["physician"]
    assert await search_ids(store, "doctor") == []
    assert "different embedding model" in str((await store.get_search_status()).embedding_error)


@pytest.mark.parametrize(
    ("result", "expected"),
    [(None, "lists of numbers"), ([], "0 vectors for 1"), ([[]], "length"), ([[float("nan")]], "NaN")],
)
async def test_an_invalid_result_is_reported(result, expected):
    async with Store(":memory:", embed=lambda texts: result) as store:
        await store.update_search_index()
        assert expected in str((await store.get_search_status()).embedding_error)


async def test_a_missing_extension_is_named_in_the_error(sqlite_url, postgres_url, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlite_vec", None)
    with pytest.raises(Unavailable, match=r"pip install 'threadstore\[sqlite-vec\]'"):
        await Store(sqlite_url, embed=model).open()
    await (await Store(postgres_url).open()).close()
    with pytest.raises(Unavailable, match="CREATE EXTENSION vector"):
        await Store(f"{postgres_url}?default_transaction_read_only=on", embed=model).open()
    with pytest.raises(InvalidArgument, match=r"embed .* not 'model'"):
        Store(sqlite_url, embed="model")


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_openai_embedder_calls_the_embeddings_api(model, is_async):
    def handle_request(request):
        body = json.loads(request.content)
        assert (request.url.path, body["model"], body["dimensions"]) == ("/v1/embeddings", "small", 4)
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(model(body["input"]))]
        return httpx.Response(200, json={"data": data[::-1]})

    client_type, http_type = (
        (openai.AsyncOpenAI, httpx.AsyncClient) if is_async else (openai.OpenAI, httpx.Client)
    )
    http_client = http_type(transport=httpx.MockTransport(handle_request))
    client = client_type(base_url="http://127.0.0.1/v1", api_key="unused", http_client=http_client)
    async with Store(":memory:", embed=create_openai_embedder(client, "small", dimensions=4)) as store:
        await append_texts(store.thread("t"), sedan="my sedan", light="my light")
        await store.update_search_index()
        assert await search_ids(store, "lamp") == ["light"]
