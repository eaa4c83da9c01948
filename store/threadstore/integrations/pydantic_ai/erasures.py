"""Keep erased messages out of the views and summaries of a history that was loaded before the erase."""

from typing import NamedTuple

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from threadstore import Thread
from threadstore.cache import LRUCache

_MAX_CACHED_THREADS = 4096
_FIRST_PAGE_SIZE = 2
_PAGE_SIZE = 1000


class LogSummary(NamedTuple):
    revision: int = 0
    has_erasure: bool = False


class ErasureDetector:
    """Reads only the new part of each thread's log, so that a thread without erasures needs no matching."""

    def __init__(self) -> None:
        self._summaries: LRUCache[tuple[str, str], LogSummary] = LRUCache(_MAX_CACHED_THREADS)

    async def read_log_summary(self, thread: Thread) -> LogSummary:
        if not (page := await thread.log(_FIRST_PAGE_SIZE)):
            return LogSummary(await thread.revision())
        revision, known = page[0].revision, self._summaries.get((thread.owner, thread.id))
        if known is None or known.revision > revision:
            known = LogSummary()
        has_erasure = known.has_erasure or any(change.erased for change in page)
        while not has_erasure and page and page[-1].revision > known.revision + 1:
            page = await thread.log(_PAGE_SIZE, page[-1].revision)
            has_erasure = any(change.erased for change in page)
        self._summaries.put((thread.owner, thread.id), summary := LogSummary(revision, has_erasure))
        return summary


async def find_erased_messages(thread: Thread, history: list[ModelMessage]) -> list[ModelMessage]:
    """Return the messages of `history` that were erased from `thread`."""
    serialized = ModelMessagesTypeAdapter.dump_python(history, mode="json", fallback=repr)
    matches = await thread.match_messages(serialized)
    return [message for message, match in zip(history, matches, strict=True) if match.status == "erased"]
