"""Run a pending rewrite of the SQLite file while the server is idle."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from threadstore import Store, ThreadstoreError

_POLL_SECONDS = 5.0
_MIN_IDLE_SECONDS = 30.0
_RETRY_SECONDS = 600.0
"""A rewrite that fails for lack of disk space has blocked writes until then, so it is not repeated soon."""

_logger = logging.getLogger("threadstore")


@asynccontextmanager
async def vacuum_when_idle(store: Store) -> AsyncIterator[None]:
    """While the context is open, run a pending `store.vacuum()` once no process has written for 30 seconds.

    Args:
        store: An open store. A scoped store cannot vacuum, so the context then does nothing.
    """
    task = asyncio.create_task(_poll_pending_vacuum(store))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _poll_pending_vacuum(store: Store) -> None:
    while not store.owner:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            if await store.vacuum(only_if_pending=True, min_idle_seconds=_MIN_IDLE_SECONDS):
                _logger.info("Rewrote the file of %r to remove fragments of deleted text.", store)
        except ThreadstoreError as error:
            _logger.warning("The pending vacuum failed, and is retried in %d s: %s", _RETRY_SECONDS, error)
            await asyncio.sleep(_RETRY_SECONDS)
