"""The store and the compactor for synchronous code: Flask, Django, scripts and notebooks.

Each method is generated from the async method of the same name, and has its signature, types and docstring.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable
from typing import Any, Concatenate, Self
from weakref import WeakValueDictionary

import threadstore
from threadstore import Strategy
from threadstore.integrations.blocking.event_loop import run_on_loop, wrap_blocking_function
from threadstore.integrations.blocking.proxy import (
    PROXY_CLASSES,
    ProxyAttribute,
    SyncProxy,
    bind_arguments,
    copy_init_signature,
    iterate_blocking,
    iterate_stream_chunks,
    unwrap,
    wrap_coroutine_function,
    wrap_iterator_method,
    wrap_live_iterator_method,
    wrap_method,
)
from threadstore.integrations.blocking.runs import (
    Run,
    wrap_find_method,
    wrap_get_method,
    wrap_list_method,
    wrap_start_method,
)

__all__ = ["Compactor", "InMemory", "Metadata", "RecallTool", "Run", "Store", "Thread", "compose", "unwrap"]


def _wrap_fork_method[**P](
    method: Callable[Concatenate[Any, P], Awaitable[threadstore.Thread]],
) -> Callable[Concatenate[Any, P], Thread]:
    """`wrap_method`, typed to return a blocking `Thread`."""
    return wrap_coroutine_function(method)


class Metadata(SyncProxy[threadstore.Metadata]):
    """The blocking version of `threadstore.Metadata`, from `store.metadata` or `thread.metadata`."""

    get = wrap_method(threadstore.Metadata.get)
    set = wrap_method(threadstore.Metadata.set)
    compare_and_set = wrap_method(threadstore.Metadata.compare_and_set)
    delete = wrap_method(threadstore.Metadata.delete)
    items = wrap_method(threadstore.Metadata.items)
    namespaces = wrap_method(threadstore.Metadata.namespaces)


class Thread(SyncProxy[threadstore.Thread]):
    """The blocking version of `threadstore.Thread`, from `store.thread(id)`."""

    id = ProxyAttribute[str]()
    owner = ProxyAttribute[str]()
    metadata = ProxyAttribute[Metadata]()

    iterate = wrap_iterator_method(threadstore.Thread.iterate)
    fork = _wrap_fork_method(threadstore.Thread.fork)
    append = wrap_method(threadstore.Thread.append)
    save = wrap_method(threadstore.Thread.save)
    load = wrap_method(threadstore.Thread.load)
    create_branch = wrap_method(threadstore.Thread.create_branch)
    switch_branch = wrap_method(threadstore.Thread.switch_branch)
    list_siblings = wrap_method(threadstore.Thread.list_siblings)
    list_branch_points = wrap_method(threadstore.Thread.list_branch_points)
    list_leaves = wrap_method(threadstore.Thread.list_leaves)
    load_window = wrap_method(threadstore.Thread.load_window)
    sample_token_totals = wrap_method(threadstore.Thread.sample_token_totals)
    match_messages = wrap_method(threadstore.Thread.match_messages)
    load_snapshot = wrap_method(threadstore.Thread.load_snapshot)
    revision = wrap_method(threadstore.Thread.revision)
    get_revision_token = wrap_method(threadstore.Thread.get_revision_token)
    draft = wrap_method(threadstore.Thread.draft)
    drafts = wrap_method(threadstore.Thread.drafts)
    discard_draft = wrap_method(threadstore.Thread.discard_draft)
    info = wrap_method(threadstore.Thread.info)
    update = wrap_method(threadstore.Thread.update)
    update_fields = wrap_method(threadstore.Thread.update_fields)
    get_attachment = wrap_method(threadstore.Thread.get_attachment)
    page = wrap_method(threadstore.Thread.page)
    get = wrap_method(threadstore.Thread.get)
    around = wrap_method(threadstore.Thread.around)
    index = wrap_method(threadstore.Thread.index)
    slice = wrap_method(threadstore.Thread.slice)
    search = wrap_method(threadstore.Thread.search)
    versions = wrap_method(threadstore.Thread.versions)
    log = wrap_method(threadstore.Thread.log)
    restore = wrap_method(threadstore.Thread.restore)
    edit = wrap_method(threadstore.Thread.edit)
    pin = wrap_method(threadstore.Thread.pin)
    unpin = wrap_method(threadstore.Thread.unpin)
    pinned = wrap_method(threadstore.Thread.pinned)
    remove = wrap_method(threadstore.Thread.remove)
    rewind = wrap_method(threadstore.Thread.rewind)
    erase = wrap_method(threadstore.Thread.erase)
    delete = wrap_method(threadstore.Thread.delete)
    was_deleted = wrap_method(threadstore.Thread.was_deleted)
    start_run = wrap_start_method(threadstore.Thread.start_run)
    get_run = wrap_get_method(threadstore.Thread.get_run)
    find_run = wrap_find_method(threadstore.Thread.find_run)
    list_runs = wrap_list_method(threadstore.Thread.list_runs)
    watch_changes = wrap_live_iterator_method(threadstore.Thread.watch_changes)


class Store(SyncProxy[threadstore.Store]):
    """The blocking version of `threadstore.Store`, which any number of threads can share.

    Use it as `with Store(url) as store`, or call `open`. The constructor takes the same arguments and raises
    the same exceptions as `threadstore.Store`.
    """

    owner = ProxyAttribute[str]()
    metadata = ProxyAttribute[Metadata]()

    @copy_init_signature(threadstore.Store)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._target = threadstore.Store(*args, **kwargs)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> Self:
        """Connect to the database, as `threadstore.Store.open` does.

        Returns:
            This store.
        """
        run_on_loop(self._target.open)
        return self

    def close(self) -> None:
        """Close the database connections, as `threadstore.Store.close` does."""
        run_on_loop(self._target.close)

    def scoped(self, owner: str) -> Store:
        """Return a store that shares this store's connections and is restricted to one owner.

        Args:
            owner: The owner whose threads and metadata the returned store accesses.

        Returns:
            A blocking store.

        Raises:
            InvalidArgument: `threadstore.Store.scoped` rejects `owner`.
        """
        scoped_store: Store = self._wrap_result(self._target.scoped(owner))
        return scoped_store

    def thread(self, id: str) -> Thread:
        """Return a handle to a thread, without accessing the database.

        Args:
            id: The thread's id. The thread does not have to exist.

        Returns:
            A blocking thread.

        Raises:
            InvalidArgument: `id` is not a valid thread id.
        """
        thread: Thread = self._wrap_result(self._target.thread(id))
        return thread

    threads = wrap_method(threadstore.Store.threads)
    search = wrap_method(threadstore.Store.search)
    update_search_index = wrap_method(threadstore.Store.update_search_index)
    start_search_indexing = wrap_method(threadstore.Store.start_search_indexing)
    get_search_status = wrap_method(threadstore.Store.get_search_status)
    owners = wrap_method(threadstore.Store.owners)
    stats = wrap_method(threadstore.Store.stats)
    get_usage = wrap_method(threadstore.Store.get_usage)
    record_usage = wrap_method(threadstore.Store.record_usage)
    watch_changes = wrap_live_iterator_method(threadstore.Store.watch_changes)
    get_change_cursor = wrap_method(threadstore.Store.get_change_cursor)
    delete_all = wrap_method(threadstore.Store.delete_all)
    verify = wrap_method(threadstore.Store.verify)
    prune = wrap_method(threadstore.Store.prune)
    vacuum = wrap_method(threadstore.Store.vacuum)


PROXY_CLASSES.update({threadstore.Metadata: Metadata, threadstore.Store: Store, threadstore.Thread: Thread})


class _AsyncMetadataAdapter:
    """Exposes the blocking methods of a user-defined metadata object as async methods."""

    def __init__(self, metadata: Any) -> None:
        self._metadata = metadata

    def __getattr__(self, name: str) -> Any:
        return wrap_blocking_function(getattr(self._metadata, name))


# One adapter per object, because concurrent requests share a summary only if their metadata is identical.
_adapters_by_id: WeakValueDictionary[int, _AsyncMetadataAdapter] = WeakValueDictionary()


class InMemory(threadstore.InMemory):
    """A `threadstore.InMemory` whose metadata object may block.

    Args:
        messages: The transcript.
        metadata: Where checkpoints are stored: a blocking `Metadata`, or any object with `get`, `set` and
            `delete` methods. Blocking methods run in the thread that called the compactor.
        key: Distinguishes transcripts that share one `metadata` object.

    Raises:
        InvalidArgument: `threadstore.InMemory` rejects an argument.
    """

    def __init__(self, messages: Iterable[Any], metadata: Any = None, key: str | None = None) -> None:
        if not isinstance(metadata, Metadata | None):
            metadata = _adapters_by_id.setdefault(id(metadata), _AsyncMetadataAdapter(metadata))
        super().__init__(messages, unwrap(metadata), key)


def _wrap_strategy(strategy: Any) -> Any:
    return strategy if isinstance(strategy, Strategy) else wrap_blocking_function(strategy)


def compose(*strategies: Callable[[list[dict[str, Any]], int], Any]) -> Strategy:
    """Combine strategies as `threadstore.compose` does, allowing custom strategies to block.

    Args:
        *strategies: Built-in strategies or functions of `(messages, budget)`, in the order to apply them.

    Returns:
        The combined strategy.

    Raises:
        InvalidArgument: `threadstore.compose` rejects `strategies`.
    """
    return threadstore.compose(*map(_wrap_strategy, strategies))


def _wrap_view_method[**P, T](
    method: Callable[Concatenate[Any, Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, Thread | threadstore.InMemory, P], T]:
    """`wrap_method`, typed to take a blocking `Thread` as its first argument."""
    return wrap_coroutine_function(method)


def _wrap_call_method[**P, T](
    method: Callable[Concatenate[Any, Any, Any, P], Awaitable[Any]],
) -> Callable[Concatenate[Any, Thread | threadstore.InMemory, Callable[[list[Any]], T], P], T]:
    """Return a blocking `Compactor.call`, whose `send` runs in the caller's thread."""

    @functools.wraps(method)
    def call_model(self: Any, thread: Any, send: Any, *args: Any, **options: Any) -> Any:
        async_send = wrap_blocking_function(send)
        return run_on_loop(bind_arguments(method, (self, thread, async_send, *args), options))

    return call_model  # type: ignore[return-value]


def _wrap_stream_method[**P](
    method: Callable[Concatenate[Any, Any, Any, P], AsyncIterator[Any]],
) -> Callable[Concatenate[Any, Thread | threadstore.InMemory, Callable[[list[Any]], Any], P], Generator[Any]]:
    """Return a blocking `Compactor.stream`, whose `send` and its stream run in the caller's thread."""

    @functools.wraps(method)
    def stream_chunks(self: Any, thread: Any, send: Any, *args: Any, **options: Any) -> Any:
        async_send = functools.partial(iterate_stream_chunks, send)
        return iterate_blocking(bind_arguments(method, (self, thread, async_send, *args), options)())

    return stream_chunks  # type: ignore[return-value]


def _wrap_reply_method[**P, T](
    method: Callable[Concatenate[Any, Any, Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, Run, Callable[[list[Any]], Any], P], T]:
    """Return a blocking `Compactor.stream_reply`, whose `send` and its stream run in the caller's thread."""

    @functools.wraps(method)
    def stream_reply(self: Any, run: Any, send: Any, *args: Any, **options: Any) -> Any:
        async_send = functools.partial(iterate_stream_chunks, send)
        return run_on_loop(bind_arguments(method, (self, run, async_send, *args), options))

    return stream_reply  # type: ignore[return-value]


def _wrap_fit_method[**P, T](
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return a blocking `Compactor.fit`, whose `metadata` object may block."""

    @functools.wraps(method)
    def fit_messages(self: Any, messages: Any, metadata: Any = None, key: Any = None, **options: Any) -> Any:
        return self.context(InMemory(messages, metadata, key), **options)

    return fit_messages  # type: ignore[return-value]


class Compactor(SyncProxy[threadstore.Compactor]):
    """The blocking version of `threadstore.Compactor`.

    The constructor takes the same arguments and raises the same exceptions as `threadstore.Compactor`.
    `send`, hooks and a custom strategy run in the calling thread.
    """

    max_tokens = ProxyAttribute[int | None]()
    recall = ProxyAttribute[bool]()
    strategy = ProxyAttribute[Strategy]()

    @copy_init_signature(threadstore.Compactor)
    def __init__(self, max_tokens: int | None, strategy: Any = None, **options: Any) -> None:
        args = max_tokens, _wrap_strategy(strategy)
        self._target = bind_arguments(threadstore.Compactor, args, options)()

    @classmethod
    def for_model(
        cls, context_window: int, max_output_tokens: int, strategy: Any = None, **options: Any
    ) -> Self:
        """Create a compactor from a model's limits, as `threadstore.Compactor.for_model` does.

        Args:
            context_window: The model's context window, in tokens.
            max_output_tokens: The number of tokens to reserve for the reply.
            strategy: The compaction strategy.
            **options: Keyword arguments for the constructor.

        Returns:
            A blocking compactor.

        Raises:
            InvalidArgument: `threadstore.Compactor.for_model` rejects an argument.
        """
        unbound_for_model: Callable[..., Self] = vars(threadstore.Compactor)["for_model"].__func__
        return unbound_for_model(cls, context_window, max_output_tokens, strategy, **options)

    context = _wrap_view_method(threadstore.Compactor.context)
    compact = _wrap_view_method(threadstore.Compactor.compact)
    peek = _wrap_view_method(threadstore.Compactor.peek)
    fit = _wrap_fit_method(threadstore.Compactor.fit)
    call = _wrap_call_method(threadstore.Compactor.call)
    stream = _wrap_stream_method(threadstore.Compactor.stream)
    stream_reply = _wrap_reply_method(threadstore.Compactor.stream_reply)
    recover = wrap_method(threadstore.Compactor.recover)
    report_usage = wrap_method(threadstore.Compactor.report_usage)
    wait = wrap_method(threadstore.Compactor.wait)
    compactions = staticmethod(wrap_method(threadstore.Compactor.compactions))
    last_view = staticmethod(wrap_method(threadstore.Compactor.last_view))


class RecallTool(SyncProxy[threadstore.RecallTool]):
    """The blocking version of `threadstore.RecallTool`: `tool(arguments)` returns the result of a tool call.

    Args:
        thread: The thread to search and read, or a store for all of its owner's threads.
        max_tokens: The maximum size of one result.

    Raises:
        InvalidArgument: `threadstore.RecallTool` rejects an argument.
    """

    name = threadstore.RecallTool.name
    description = threadstore.RecallTool.description
    parameters = threadstore.RecallTool.parameters
    openai_chat = staticmethod(threadstore.RecallTool.openai_chat)
    openai_responses = staticmethod(threadstore.RecallTool.openai_responses)
    anthropic = staticmethod(threadstore.RecallTool.anthropic)
    thread = ProxyAttribute[Thread | Store]()
    max_tokens = ProxyAttribute[int]()

    def __init__(self, thread: Thread | Store, max_tokens: int = 2000) -> None:
        self._target = threadstore.RecallTool(unwrap(thread), max_tokens)
        # A store's tool has a definition of its own.
        for name in ("description", "parameters", "openai_chat", "openai_responses", "anthropic"):
            setattr(self, name, getattr(self._target, name))

    __call__ = wrap_method(threadstore.RecallTool.__call__)
