"""Remove a thread's text from this process's caches when it is erased, deleted or pruned.

A reader calls `acquire_token` before it reads a thread, and stores what it derives in a `ContentCache` under
that token. Storage destroys messages inside `invalidate_on_exit`, and calls `observe_thread` when it reads
a thread, which detects what another process destroyed.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from threadstore.cache import LRUCache

type _Address = tuple[str, str, str] | None
"""The database name, the owner and the thread id. None stands for text from an unknown thread."""


class ContentToken:
    """Identifies text that was read from one thread since its messages were last destroyed."""

    __slots__ = ("__weakref__", "erasure_state", "is_valid", "prune_count")

    def __init__(self) -> None:
        self.is_valid = True
        self.erasure_state = (0, 0)
        """The thread's last observed incarnation and erasing revision."""
        self.prune_count: int | None = None


class ContentCache[K: Hashable, V]:
    """An `LRUCache` of values that contain message text. A value is removed when its token is invalidated."""

    def __init__(self, capacity: int, get_size: Callable[[V], int] = lambda value: 1) -> None:
        self._entries: LRUCache[K, tuple[V, ContentToken]] = LRUCache(
            capacity, lambda entry: get_size(entry[0])
        )
        with _registry_lock:
            _caches.add(self)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: K, value: V, token: ContentToken) -> None:
        """Store `value`, unless its text may have been destroyed since `token` was acquired."""
        self._entries.put(key, (value, token))
        # Checked afterwards, so that an invalidation on another thread cannot miss the value.
        if not token.is_valid:
            self._entries.pop(key)

    def remove_invalid(self) -> None:
        self._entries.remove_if(lambda entry: not entry[1].is_valid)


_registry_lock = threading.Lock()
_tokens: WeakValueDictionary[_Address, ContentToken] = WeakValueDictionary()
_caches: WeakSet[ContentCache[Any, Any]] = WeakSet()


def acquire_token(address: _Address) -> ContentToken:
    """Return the token for the text that the caller is about to read from the thread at `address`."""
    with _registry_lock:
        return _tokens.get(address) or _tokens.setdefault(address, ContentToken())


def invalidate_content(owner: str, thread_id: str | None = None) -> None:
    """Remove the cached text of one thread, or of all threads of `owner`, and any text of unknown origin.

    The database name is ignored, because two URLs can name one database.
    """
    with _registry_lock:
        for address, token in list(_tokens.items()):
            if address is None or (address[1] == owner and thread_id in (None, address[2])):
                token.is_valid = False
                del _tokens[address]
        caches = list(_caches)
    for cache in caches:
        cache.remove_invalid()


@contextmanager
def invalidate_on_exit(owner: str, thread_id: str | None = None) -> Iterator[None]:
    """Call `invalidate_content` after a destructive write, even a failed one, which may have committed."""
    try:
        yield
    finally:
        invalidate_content(owner, thread_id)


def observe_thread(
    address: tuple[str, str, str], incarnation: int, erased_revision: int, prune_count: int | None = None
) -> None:
    """Record the state of a thread that was just read. If it shows a destruction, invalidate its text."""
    if (token := _tokens.get(address)) is None:
        return
    previous_state, previous_prune_count = token.erasure_state, token.prune_count
    token.erasure_state = (incarnation, erased_revision)
    if prune_count is not None:
        token.prune_count = prune_count
    if (previous_state[0] and previous_state != token.erasure_state) or (
        previous_prune_count is not None and previous_prune_count != token.prune_count
    ):
        invalidate_content(address[1], address[2])
