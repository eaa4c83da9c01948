"""Call the application's embedding function, and check what it returns."""

import asyncio
import inspect
import math
import reprlib
from array import array
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from threadstore.concurrency import await_if_needed, run_in_thread_if
from threadstore.errors import InvalidArgument

type Vectors = Iterable[Iterable[float]]
type EmbedFunction = Callable[[list[str]], Vectors | Awaitable[Vectors]]

MAX_DIMENSIONS = 8192
"""The limit of sqlite-vec, which is below pgvector's."""


def create_openai_embedder(client: Any, model: str, **options: Any) -> EmbedFunction:
    """Return a function for `Store(embed=)` that calls an OpenAI-compatible embeddings API.

    Args:
        client: An `openai.OpenAI` or `openai.AsyncOpenAI` client.
        model: The name of the embedding model.
        options: Further arguments of `client.embeddings.create`, such as `dimensions`.

    Raises:
        InvalidArgument: `client` has no embeddings API, or `model` is not a string.
    """
    if not hasattr(client, "embeddings"):
        raise InvalidArgument(f"client must be an OpenAI client, not {type(client).__name__}.")
    if not isinstance(model, str):
        raise InvalidArgument(f"model must be a string, not {reprlib.repr(model)}.")

    async def embed_texts(texts: list[str]) -> Vectors:
        response = await _call_function(
            partial(client.embeddings.create, input=texts, model=model, **options)
        )
        return [item.embedding for item in sorted(response.data, key=lambda item: item.index)]

    return embed_texts


async def _call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    is_blocking = not inspect.iscoroutinefunction(function)
    return await await_if_needed(await run_in_thread_if(is_blocking, function, *arguments))


async def compute_vectors(embed: EmbedFunction, texts: list[str], timeout: float) -> list[array[float]]:
    """Return one vector for each of `texts`. An error of `embed` propagates.

    Raises:
        InvalidArgument: `embed` returned something else than such vectors.
        TimeoutError: `embed` took more than `timeout` seconds.
    """
    texts = [text.encode(errors="replace").decode() for text in texts]  # Clients reject a lone surrogate.
    async with asyncio.timeout(timeout):
        result = await _call_function(embed, list(texts))
    try:
        vectors = [array("f", vector) for vector in result]
    except TypeError:
        raise InvalidArgument(
            f"embed must return a list of lists of numbers, and its {type(result).__name__} is not one."
        ) from None
    if len(vectors) != len(texts):
        raise InvalidArgument(f"embed returned {len(vectors)} vectors for {len(texts)} texts.")
    dimensions = sorted(set(map(len, vectors)))
    if len(dimensions) > 1 or not 0 < dimensions[0] <= MAX_DIMENSIONS:
        raise InvalidArgument(
            f"embed must return vectors of one length from 1 to {MAX_DIMENSIONS}, not of {dimensions}."
        )
    if not all(math.isfinite(sum(vector)) for vector in vectors):
        raise InvalidArgument("embed returned a vector with NaN or infinity.")
    return vectors
