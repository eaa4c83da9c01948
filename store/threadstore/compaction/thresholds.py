"""The input sizes above which each kind of work moves from the event loop to a worker thread.

Below its threshold, each kind takes a few milliseconds at most.
"""

MAX_INLINE_COPY_BYTES = 2**21
"""Copying messages, or decoding their JSON."""

MAX_INLINE_ANALYSIS_BYTES = 2**19
"""Turning rows or a caller's messages into view entries: decoding, validation and format detection."""

MAX_INLINE_COMPACTION_BYTES = 2**17
"""Work that rewrites messages or estimates their tokens, and decoding the result from a checkpoint."""

MAX_INLINE_REPAIR_MESSAGES = 1000
"""Grouping and repairing view entries, whose cost depends on their number and not on their size."""

MESSAGE_OVERHEAD_BYTES = 400
"""The fixed cost of holding or copying one message, as an equivalent number of body bytes."""

ANALYSIS_OVERHEAD_BYTES = 2000
"""The fixed cost of analyzing and repairing one message, as an equivalent number of body bytes."""
