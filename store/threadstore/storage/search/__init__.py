"""Search over one thread, an owner's threads or every owner's, by words and optionally by embeddings.

Writing: `analyzer` and `spelling` split messages into chunks and terms, `indexer` stores `ranges` of them as
`segments`, and `embedding` stores their `vectors`. `service` runs both in the background.

Reading: `searcher` takes a `request`. `retrieval` finds segments through `fulltext` and loads them as
`batches`, `ranking` scores their entries, and `matches` reads the messages of the best.
"""

from threadstore.storage.search.fulltext import scrub_index
from threadstore.storage.search.indexer import delete_stale_segments, delete_thread_index
from threadstore.storage.search.searcher import Hit

__all__ = ["Hit", "delete_stale_segments", "delete_thread_index", "scrub_index"]
