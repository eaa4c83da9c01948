"""Keep every message of a conversation, and give the model a view of them that fits."""

# Lazy, so that a process which uses no store, such as `threadstore --help`, does not import SQLAlchemy.
lazy from threadstore import schema
lazy from threadstore.compaction.compactor import Compactor
lazy from threadstore.compaction.in_memory import InMemory
lazy from threadstore.compaction.models import Compaction, Event, SummaryRequest, View
lazy from threadstore.compaction.overflow import Overflow, classify_overflow, register_overflow
lazy from threadstore.compaction.providers import (
    anthropic_summarizer,
    bedrock_summarizer,
    gemini_summarizer,
    ollama_summarizer,
    openai_summarizer,
)
lazy from threadstore.compaction.recall import RecallTool
lazy from threadstore.compaction.strategies import (
    Strategy,
    clear_tool_results,
    compose,
    evict_oldest,
    named_strategy,
    strategy_names,
    strip_media,
    summarize_oldest,
    truncate_large_messages,
)
lazy from threadstore.compaction.streaming import StreamError
lazy from threadstore.compaction.titles import generate_title
lazy from threadstore.errors import (
    Conflict,
    ContextTooLarge,
    CorruptData,
    InvalidArgument,
    InvalidMessage,
    NotFound,
    SchemaMismatch,
    ThreadstoreError,
    Unavailable,
    UnknownFormat,
)
lazy from threadstore.formats.attachments import Attachment
lazy from threadstore.formats.display import DisplayPart, extract_display_parts
lazy from threadstore.formats.fingerprints import compute_fingerprint
lazy from threadstore.formats.protocol import Format, Part
lazy from threadstore.formats.registry import register_format
lazy from threadstore.formats.text import Passage, passages, role_of
lazy from threadstore.formats.tokens import estimate_tokens
lazy from threadstore.messages.models import Message
lazy from threadstore.storage.changes.log import Change
lazy from threadstore.storage.history import Revision
lazy from threadstore.storage.listing import Stats, ThreadInfo
lazy from threadstore.storage.matching import MessageMatch
lazy from threadstore.storage.metadata import Metadata
lazy from threadstore.storage.pagination import Page
lazy from threadstore.storage.reads import ThreadSnapshot
lazy from threadstore.storage.retention import Pruned
lazy from threadstore.storage.revision_tokens import RevisionToken
lazy from threadstore.storage.runs.events import RunEvent
lazy from threadstore.storage.runs.rows import RunStatus
lazy from threadstore.storage.runs.run import Run
lazy from threadstore.storage.search import Hit
lazy from threadstore.storage.search.embedders import create_openai_embedder
lazy from threadstore.storage.search.service import SearchStatus
lazy from threadstore.storage.store import Store
lazy from threadstore.storage.thread import Thread
lazy from threadstore.storage.usage import UsageTotal
lazy from threadstore.storage.verification_report import Problem, Verification
lazy from threadstore.storage.windows import Window
lazy from threadstore.storage.writes import WriteResult
lazy from threadstore.streams.accumulator import Reply, ReplyAccumulator
lazy from threadstore.streams.usage import Usage

__all__ = [
    "Attachment",
    "Change",
    "Compaction",
    "Compactor",
    "Conflict",
    "ContextTooLarge",
    "CorruptData",
    "DisplayPart",
    "Event",
    "Format",
    "Hit",
    "InMemory",
    "InvalidArgument",
    "InvalidMessage",
    "Message",
    "MessageMatch",
    "Metadata",
    "NotFound",
    "Overflow",
    "Page",
    "Part",
    "Passage",
    "Problem",
    "Pruned",
    "RecallTool",
    "Reply",
    "ReplyAccumulator",
    "Revision",
    "RevisionToken",
    "Run",
    "RunEvent",
    "RunStatus",
    "SchemaMismatch",
    "SearchStatus",
    "Stats",
    "Store",
    "Strategy",
    "StreamError",
    "SummaryRequest",
    "Thread",
    "ThreadInfo",
    "ThreadSnapshot",
    "ThreadstoreError",
    "Unavailable",
    "UnknownFormat",
    "Usage",
    "UsageTotal",
    "Verification",
    "View",
    "Window",
    "WriteResult",
    "anthropic_summarizer",
    "bedrock_summarizer",
    "classify_overflow",
    "clear_tool_results",
    "compose",
    "compute_fingerprint",
    "create_openai_embedder",
    "estimate_tokens",
    "evict_oldest",
    "extract_display_parts",
    "gemini_summarizer",
    "generate_title",
    "named_strategy",
    "ollama_summarizer",
    "openai_summarizer",
    "passages",
    "register_format",
    "register_overflow",
    "role_of",
    "schema",
    "strategy_names",
    "strip_media",
    "summarize_oldest",
    "truncate_large_messages",
]
