"""Embed the messages of indexed threads, and the queries that search them.

Indexing a thread resets its `embedded_model`, so the threads that need embedding are found through an index.
"""

import asyncio
import json
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, delete, exists, literal_column, or_, select, union_all, update
from sqlalchemy.dialects.postgresql import insert

from threadstore.concurrency import KeyedLock
from threadstore.database.protocol import Database, Reader, Rows, Transaction
from threadstore.database.statements import InList, bind_parameter, match_thread
from threadstore.database.tables import branches, messages
from threadstore.database.tables.search import (
    HAS_VECTOR,
    IS_THREAD_PROGRESS,
    search_probe,
    search_progress,
    search_vectors,
)
from threadstore.errors import Conflict
from threadstore.formats.attachments import get_reference_body
from threadstore.storage.headers import ThreadKey, lock_header
from threadstore.storage.metadata import decode_or_none
from threadstore.storage.search.analyzer import split_into_chunks
from threadstore.storage.search.embedders import EmbedFunction, compute_vectors
from threadstore.storage.search.planner import match_listed_threads, prefer_indexes
from threadstore.storage.search.request import SearchRequest
from threadstore.storage.search.vectors import Neighbor, encode_vector, find_neighbors, match_vectors_of
from threadstore.telemetry import log_failure, logger

_BATCH_SIZE = 64
_BATCH_TIMEOUT_SECONDS = 120.0
_QUERY_TIMEOUT_SECONDS = 5.0
_MAX_QUERY_CHARACTERS = 4000
_REJECTED_RETRY_SECONDS = 60.0
# A function has no name to compare, so a model is identified by its output for this text.
_PROBE_TEXT = "Which model embeds this text? The quick brown fox jumps over 13 lazy dogs."
_MAX_PROBE_DIFFERENCE = 0.1
"""Relative to the vector's length. A hosted model's output varies slightly between calls."""

_MODEL = bind_parameter("model", BigInteger)
_PROBE_KEY = ThreadKey(owner="", thread_id="")
_SELECT_PROBE = select(search_probe.c.model, search_probe.c.output).where(match_thread(search_probe))
_INSERT_PROBE = insert(search_probe).values(
    {column: bind_parameter(column.name) for column in search_probe.c}
)
_REPLACE_PROBE = _INSERT_PROBE.on_conflict_do_update(
    index_elements=search_probe.primary_key,
    set_={name: _INSERT_PROBE.excluded[name] for name in ("model", "output")},
    where=search_probe.c.model < _INSERT_PROBE.excluded.model,
)
_SELECT_PENDING_THREADS = select(
    search_progress.c.owner, search_progress.c.thread_id, search_progress.c.stamp
).where(IS_THREAD_PROGRESS, search_progress.c.embedded_model < _MODEL)
_MARK_EMBEDDED = (
    update(search_progress)
    .where(match_thread(search_progress), search_progress.c.stamp == bind_parameter("stamp"))
    .values(embedded_model=_MODEL)
)
_SELECT_UNEMBEDDED_MESSAGES = union_all(
    *(
        select(table.c.thread_id, table.c.id, table.c.version).where(
            match_listed_threads(table),
            ~exists().where(match_vectors_of(table), search_vectors.c.model >= _MODEL),
        )
        for table in (messages, branches)
    )
)
_SELECT_VERSIONS, _SELECT_BODIES = (
    union_all(
        *(
            select(*(table.c[name] for name in names)).where(
                match_thread(table), table.c.id.is_not(None), InList(table.c.id, bind_parameter("ids"))
            )
            for table in (messages, branches)
        )
    )
    for names in (("id", "version"), ("version", "body"))
)
_SELECT_VECTOR_SOURCE = (
    select(search_vectors.c.thread_id, search_vectors.c.id)
    .where(
        HAS_VECTOR,
        *(search_vectors.c[name] == bind_parameter(name) for name in ("version", "owner", "model")),
    )
    .limit(literal_column("1"))
)
_IS_LISTED_VECTOR = match_thread(search_vectors) & InList(search_vectors.c.id, bind_parameter("ids"))
_VERSION = search_vectors.c.version + literal_column("''")  # This keeps the planner off the version index.
_SELECT_VECTORS = select(search_vectors.c.chunk_index, search_vectors.c.vector).where(
    _IS_LISTED_VECTOR, bind_parameter("version") == _VERSION
)
_DELETE_VECTORS = delete(search_vectors).where(
    _IS_LISTED_VECTOR, or_(InList(_VERSION, bind_parameter("versions")), search_vectors.c.model < _MODEL)
)

type _VersionVectors = dict[str, list[tuple[int, Any]]]
"""The chunk index and the `vector` column's value of each chunk, by the message's version."""


class _Model(NamedTuple):
    number: int
    dimensions: int


class Embedder:
    """The embedding function of a store, with the identity of its model and its last error."""

    def __init__(self, database: Database, embed: EmbedFunction) -> None:
        self.error: Exception | None = None
        """The error of the last attempt to embed, or None if that succeeded."""
        self._database = database
        self._embed = embed
        self._model: _Model | None = None
        self._locks = KeyedLock()
        self._rejections: dict[str, tuple[float, Exception]] = {}
        """When to retry each version that the model has rejected while it accepted other text."""

    async def find_neighbors(self, request: SearchRequest, slot: asyncio.Semaphore) -> Sequence[Neighbor]:
        """Return the entries nearest to the query, or none if the model fails. `slot` guards the read."""
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                model = await self._identify_model()
                [vector] = await self._compute_vectors([request.query[:_MAX_QUERY_CHARACTERS]], model)
        except Exception as error:
            self._report_error("Embedding a query, which now matches by its words only,", error)
            return ()
        async with slot:
            return await find_neighbors(self._database, request, model.number, vector)

    async def find_pending_threads(self) -> Rows:
        """Return the owner, id and stamp of each indexed thread that may have a message without a vector."""

        async def read_threads(transaction: Transaction) -> Rows:
            async with prefer_indexes(self._database, transaction):
                [(number, _)] = await transaction.run_statement(_SELECT_PROBE, _PROBE_KEY) or [(1, None)]
                return await transaction.run_statement(_SELECT_PENDING_THREADS, {"model": number})

        return await self._database.read(read_threads)

    async def embed_pending_threads(self, owner: str | None) -> bool:
        """Embed the indexed messages of `owner`, or of every owner. Return False if the model has failed."""
        async with self._locks.get_lock("threads"):
            try:
                model = await self._identify_model()
                stamps_by_owner: dict[str, dict[str, int]] = defaultdict(dict)
                for thread_owner, thread_id, stamp in await self.find_pending_threads():
                    if owner in (None, thread_owner):
                        stamps_by_owner[thread_owner][thread_id] = stamp
                for thread_owner, stamps in stamps_by_owner.items():
                    for batch in batched(stamps.items(), _BATCH_SIZE, strict=False):
                        await self._embed_threads(thread_owner, dict(batch), model)
            except Exception as error:
                self._report_error("Embedding messages", error)
                return False
        now = time.monotonic()
        self._rejections = {version: item for version, item in self._rejections.items() if item[0] > now}
        return True

    def _report_error(self, operation: str, error: Exception) -> None:
        self.error = error
        log_failure(operation, error)

    # The model

    async def _identify_model(self) -> _Model:
        """Return the model's number. A model that differs from the stored one gets the next number.

        Raises:
            Conflict: Another process has since replaced this model. Replacing it back would never end.
        """
        if self._model is None:
            async with self._locks.get_lock("model"):
                self._model = self._model or await self._register_model()
        model = self._model
        if [number for number, _ in await _read_probe(self._database)] != [model.number]:
            raise Conflict("Another process has opened this database with a different embedding model.")
        return model

    async def _register_model(self) -> _Model:
        [vector] = await compute_vectors(self._embed, [_PROBE_TEXT], _BATCH_TIMEOUT_SECONDS)
        while True:
            [(number, output)] = await _read_probe(self._database) or [(0, "[]")]
            stored_vector = json.loads(output)
            max_distance = _MAX_PROBE_DIFFERENCE * math.hypot(*vector)
            if len(stored_vector) == len(vector) and math.dist(stored_vector, vector) <= max_distance:
                return _Model(number, len(vector))
            if number:
                logger.warning(
                    "The embedding model has changed (%d to %d dimensions). Messages are embedded again.",
                    len(stored_vector),
                    len(vector),
                )
            params = {**_PROBE_KEY, "model": number + 1, "output": json.dumps(vector.tolist())}
            await self._database.write(partial(_replace_probe, params=params))

    async def _compute_vectors(self, texts: list[str], model: _Model) -> list[array[float]]:
        vectors = await compute_vectors(self._embed, texts, _BATCH_TIMEOUT_SECONDS)
        if len(vectors[0]) != model.dimensions:
            self._model = None
            raise Conflict(f"embed returned {len(vectors[0])} dimensions, after {model.dimensions} earlier.")
        self.error = next((error for _, error in self._rejections.values()), None)
        return vectors

    # Messages

    async def _embed_threads(self, owner: str, stamps: dict[str, int], model: _Model) -> None:
        params = {"owner": owner, "thread_ids": list(stamps), "model": model.number}
        rows = await self._database.run_statement(_SELECT_UNEMBEDDED_MESSAGES, params)
        accepted_rows = [row for row in rows if row[2] not in self._rejections]
        for batch in batched(accepted_rows, _BATCH_SIZE, strict=False):
            versions_by_thread: dict[str, dict[str, str]] = defaultdict(dict)
            for thread_id, message_id, version in batch:
                versions_by_thread[thread_id][message_id] = version
            vectors, bodies = await self._database.read(
                partial(_read_sources, owner=owner, versions_by_thread=versions_by_thread, model=model)
            )
            vectors |= await self._embed_bodies(bodies, model)
            # A transaction that locked several threads could deadlock with an erase.
            for thread_id, versions in versions_by_thread.items():
                key = ThreadKey(owner=owner, thread_id=thread_id)
                await self._database.write(
                    partial(_write_vectors, key=key, ids=list(versions), vectors=vectors, model=model)
                )
        rejected_ids = {thread_id for thread_id, _, version in rows if version in self._rejections}
        for thread_id in stamps.keys() - rejected_ids:
            thread_params = {**params, "thread_id": thread_id, "stamp": stamps[thread_id]}
            await self._database.write(partial(_mark_embedded, params=thread_params))

    async def _embed_bodies(
        self, bodies: dict[str, str], model: _Model, *, is_retry: bool = False
    ) -> _VersionVectors:
        """Return the vectors of `bodies`, except of those that the model rejects while it works otherwise."""
        chunks = await asyncio.to_thread(_extract_chunks, bodies)
        vectors: _VersionVectors = defaultdict(list)
        try:
            for batch in batched(chunks, _BATCH_SIZE, strict=False):
                batch_vectors = await self._compute_vectors([text for _, _, text in batch], model)
                for (version, chunk_index, _), vector in zip(batch, batch_vectors, strict=True):
                    vectors[version].append((chunk_index, encode_vector(self._database.kind, vector)))
        except Conflict, TimeoutError:
            raise
        except Exception as error:
            await self._compute_vectors([_PROBE_TEXT], model)  # This raises if the model is down.
            vectors, items = {}, list(bodies.items())
            if len(items) == 1 and is_retry:
                self._rejections[items[0][0]] = time.monotonic() + _REJECTED_RETRY_SECONDS, error
                self._report_error("Embedding one message", error)
            else:
                for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                    vectors |= await self._embed_bodies(dict(half), model, is_retry=True)
        return vectors


async def _read_probe(reader: Reader) -> Rows:
    return await reader.run_statement(_SELECT_PROBE, _PROBE_KEY)


async def _replace_probe(transaction: Transaction, params: dict[str, Any]) -> None:
    await transaction.run_statement(_REPLACE_PROBE, params)


async def _mark_embedded(transaction: Transaction, params: dict[str, Any]) -> None:
    await transaction.run_statement(_MARK_EMBEDDED, params)


def _extract_chunks(bodies: dict[str, str]) -> list[tuple[str, int, str]]:
    """Return the version, index and text of each chunk to embed. Indexing reports a corrupt body."""
    return [
        (version, chunk_index, chunk.text)
        for version, body in bodies.items()
        if isinstance(data := decode_or_none(get_reference_body(body)), dict)
        for chunk_index, chunk in enumerate(split_into_chunks(data))
        if chunk.text.strip() and not chunk.recalled
    ]


async def _read_sources(
    transaction: Transaction, owner: str, versions_by_thread: dict[str, dict[str, str]], model: _Model
) -> tuple[_VersionVectors, dict[str, str]]:
    """Return the vectors that the owner has for some of the versions, and the bodies of the others."""
    vectors: _VersionVectors = {}
    bodies: dict[str, str] = {}
    for thread_id, versions in versions_by_thread.items():
        for version in set(versions.values()).difference(vectors, bodies):
            params = {"owner": owner, "version": version, "model": model.number}
            for source_thread_id, source_id in await transaction.run_statement(_SELECT_VECTOR_SOURCE, params):
                params |= {"thread_id": source_thread_id, "ids": [source_id]}
                vectors[version] = list(map(tuple, await transaction.run_statement(_SELECT_VECTORS, params)))
        ids = [id for id, version in versions.items() if version not in vectors]
        params = {"owner": owner, "thread_id": thread_id, "ids": ids}
        bodies.update(map(tuple, await transaction.fetch_rows(_SELECT_BODIES, params)))
    return vectors, bodies


async def _write_vectors(
    transaction: Transaction, key: ThreadKey, ids: list[str], vectors: _VersionVectors, model: _Model
) -> None:
    """Store the vectors of those messages that were not erased or edited while the model ran."""
    await lock_header(transaction, key)
    if [number for number, _ in await _read_probe(transaction)] != [model.number]:
        return
    current_rows = await transaction.run_statement(_SELECT_VERSIONS, {**key, "ids": ids})
    versions = {id: version for id, version in current_rows if version in vectors}
    params = {**key, "ids": list(versions), "versions": list(versions.values()), "model": model.number}
    await transaction.run_statement(_DELETE_VECTORS, params)
    rows = [
        (key["owner"], key["thread_id"], id, version, chunk_index, model.number, vector)
        for id, version in versions.items()
        for chunk_index, vector in vectors[version]
    ]
    await transaction.insert(search_vectors, rows)
