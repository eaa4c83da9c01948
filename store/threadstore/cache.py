"""A size-bounded cache that is safe to share between threads."""

import threading
from collections.abc import Callable, Hashable

import cachetools


class LRUCache[K: Hashable, V]:
    """Evicts the least recently used values once their total size exceeds `capacity`.

    `get_size` returns the size of a value. Without it, every value has size 1.
    """

    def __init__(self, capacity: int, get_size: Callable[[V], int] | None = None) -> None:
        self._values: cachetools.LRUCache[K, V] = cachetools.LRUCache(capacity, get_size)
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: K, value: V) -> None:
        """Store `value`. A value larger than the capacity only removes the previous one."""
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
            else:
                self._values.pop(key, None)

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._values.pop(key, None)

    def remove_if(self, predicate: Callable[[V], bool]) -> None:
        """Remove each value for which `predicate` is true. The others keep their order of use."""
        with self._lock:
            for key in list(self._values):
                if predicate(cachetools.Cache.__getitem__(self._values, key)):
                    del self._values[key]
