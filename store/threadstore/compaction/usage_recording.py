"""Record the usage of a summarizer's call in the store that the transcript belongs to."""

from typing import Any

from threadstore.compaction.sources import TranscriptSource
from threadstore.errors import InvalidArgument, Unavailable
from threadstore.storage.usage import create_usage_record, insert_usage, upsert_usage_unless_owner_deleted
from threadstore.streams.usage import parse_usage
from threadstore.telemetry import log_failure


async def record_summary_usage(source: TranscriptSource, response: Any) -> None:
    """Store the usage in `response`, if any. A failure is only logged, so that the summary is not lost."""
    usage, model = parse_usage(response)
    if usage is None or source.usage_scope is None:
        return
    database, thread_key = source.usage_scope
    insert_record = upsert_usage_unless_owner_deleted if thread_key["thread_id"] else insert_usage
    try:
        record = create_usage_record(usage, model, "summary")
        await database.write(
            lambda transaction: insert_record(transaction, thread_key, record), repeatable=True
        )
    except (InvalidArgument, Unavailable) as error:
        log_failure("Recording the usage of a summary", error)
