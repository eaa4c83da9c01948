"""Build blocking proxies: convert async methods, attributes and iterators to their blocking equivalents."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Concatenate

from pydantic import BaseModel

from threadstore import InvalidArgument, ThreadstoreError
from threadstore.integrations.blocking.event_loop import (
    can_block,
    run_in_caller_thread,
    run_on_loop,
    wrap_blocking_function,
)

_HOOK_PARAMETERS = ("before_compact", "on_compact", "before_send", "on_event")
_EXHAUSTED = sentinel("_EXHAUSTED")
_BATCH_SIZE = 100

PROXY_CLASSES: dict[type, type[SyncProxy[Any]]] = {}
"""The proxy class for each async class that a method or an attribute can return."""


class SyncProxy[T]:
    """Base class of the blocking objects. `_target` is the async object that one delegates to."""

    _target: T

    def __repr__(self) -> str:
        return f"blocking.{self._target!r}"

    def _wrap_result(self, value: Any) -> Any:
        """Return a proxy for `value` if its class has one, otherwise `value`."""
        if value is self._target:
            return self
        if (proxy_class := PROXY_CLASSES.get(type(value))) is None:
            return value
        proxy = object.__new__(proxy_class)
        proxy._target = value
        return proxy


class ProxyAttribute[T]:
    """A descriptor that reads the target's attribute of the same name."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, proxy: SyncProxy[Any] | None, _: type) -> T:
        value: Any = self if proxy is None else proxy._wrap_result(getattr(proxy._target, self._name))
        return value  # type: ignore[no-any-return]


def unwrap(value: Any) -> Any:
    """Return the async object behind a blocking one.

    Args:
        value: A blocking `Store`, `Thread`, `Run`, `Metadata`, `Compactor` or `RecallTool`, or another value.

    Returns:
        The async object, or `value` itself if it is not a blocking object.
    """
    return value._target if isinstance(value, SyncProxy) else value


def bind_arguments[T](
    function: Callable[..., T], args: Iterable[Any], kwargs: dict[str, Any]
) -> Callable[[], T]:
    """Bind arguments to a function of the async API, with proxies unwrapped and hooks made async."""
    keywords = {
        name: wrap_blocking_function(value) if name in _HOOK_PARAMETERS else unwrap(value)
        for name, value in kwargs.items()
    }
    return functools.partial(function, *map(unwrap, args), **keywords)


def copy_init_signature[**P](
    source_class: Callable[P, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Return a decorator that gives an `__init__` the signature of `source_class.__init__`."""
    return lambda init: functools.update_wrapper(init, vars(source_class)["__init__"], assigned=())


def wrap_coroutine_function(function: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """Return a blocking version of `function`. Callers declare the static type of the result."""

    @functools.wraps(function)
    def call_blocking(*args: Any, **kwargs: Any) -> Any:
        result = run_on_loop(bind_arguments(function, args, kwargs))
        return args[0]._wrap_result(result) if args and isinstance(args[0], SyncProxy) else result

    return call_blocking


def wrap_method[**P, T](
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return a blocking version of an async method, with the same parameter and result types."""
    return wrap_coroutine_function(method)


def wrap_iterator_method[**P, T](
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Generator[T]]:
    """Return a blocking version of an async generator method, which reads ahead in batches."""

    @functools.wraps(method)
    def iterate_items(*args: Any, **kwargs: Any) -> Generator[T]:
        batches = iterate_blocking(_iterate_batches(bind_arguments(method, args, kwargs)()))
        return (item for batch in batches for item in batch)

    return iterate_items


def wrap_live_iterator_method[**P, T](
    method: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Generator[T]]:
    """Return a blocking version of an async generator method that waits between items."""

    @functools.wraps(method)
    def iterate_items(*args: Any, **kwargs: Any) -> Generator[T]:
        return iterate_blocking(bind_arguments(method, args, kwargs)())

    return iterate_items


def iterate_blocking(async_generator: Any) -> Generator[Any]:
    """Yield the items of `async_generator`, advancing it on the background loop."""
    try:
        while (item := run_on_loop(lambda: anext(async_generator, _EXHAUSTED))) is not _EXHAUSTED:
            yield item
    finally:
        # The garbage collector can run this on any thread. The loop finalizes a generator that is left open.
        if can_block() and not async_generator.ag_running:
            run_on_loop(async_generator.aclose)


async def _iterate_batches[T](items: AsyncIterator[T]) -> AsyncIterator[list[T]]:
    """Group `items` into lists: a round trip to the loop costs ten times as much as reading one message."""
    batch: list[T] = []
    try:
        async for item in items:
            batch.append(item)
            if len(batch) == _BATCH_SIZE:
                yield batch
                batch = []
    except ThreadstoreError:
        yield batch
        raise
    yield batch


async def iterate_stream_chunks(send: Callable[..., Any], messages: list[Any]) -> AsyncIterator[Any]:
    """Yield the chunks of the blocking stream `send(messages)`, which is read in the caller's thread."""
    exit_stack = ExitStack()

    def open_stream() -> Any:
        stream = send(messages)
        if isinstance(stream, Mapping):  # The result of boto3's converse_stream.
            stream = stream.get("stream", stream)
        if isinstance(stream, AbstractContextManager):
            stream = exit_stack.enter_context(stream)
        elif hasattr(stream, "close"):
            exit_stack.callback(stream.close)
        # A complete response is iterable too, over its keys or fields.
        if not isinstance(stream, Iterable) or isinstance(stream, str | bytes | Mapping | BaseModel):
            raise InvalidArgument(f"send must return a blocking stream, not {type(stream).__name__}.")
        return iter(stream)

    try:
        chunks = await run_in_caller_thread(open_stream)
        while (chunk := await run_in_caller_thread(next, chunks, _EXHAUSTED)) is not _EXHAUSTED:
            yield chunk
    finally:
        await run_in_caller_thread(exit_stack.close)
