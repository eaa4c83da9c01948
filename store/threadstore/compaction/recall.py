"""A tool with which the model searches and reads stored messages, including compacted ones."""

import re
import reprlib
from bisect import bisect_left
from collections.abc import Callable, Mapping
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial
from itertools import compress
from typing import Any, ClassVar, Self, cast

from threadstore.errors import InvalidArgument, NotFound
from threadstore.formats.text import render_text, role_of
from threadstore.formats.tokens import estimate_tokens
from threadstore.messages.models import Message
from threadstore.messages.serialization import Json, decode_json, encode_json
from threadstore.storage.erasure.cross_thread import record_quoted_messages
from threadstore.storage.erasure.quotations import format_nested_labels, format_quotation
from threadstore.storage.search import Hit
from threadstore.storage.search.analyzer import RECALL_HEADING, RECALL_TOOL, split_into_chunks
from threadstore.storage.search.matches import find_threads_with_id
from threadstore.storage.store import Store
from threadstore.storage.thread import Thread
from threadstore.validation import validate_identifier, validate_integer

_MIN_RESULT_TOKENS = 200
_MAX_HITS = 10
_MAX_NEIGHBORS = 20
_MAX_FULL_HIT_CHARACTERS = 600
"""A hit up to this length is shown in full, which costs less than a second call to read it."""
_PREVIEW_CHARACTERS = 200
_MAX_CHARACTERS_PER_TOKEN = 8
_USAGE = (
    'Search with {"query": "some words"}. Read with {"id": "a message id"}, adding "before" and "after" '
    'for its neighbors or "offset" to go on in a long message.'
)


class RecallTool:
    """`await tool(arguments)` runs one tool call. The schemas need no thread: `RecallTool.anthropic()`."""

    name: ClassVar[str] = RECALL_TOOL
    description: ClassVar[str] = (
        "Search and read the full record of this conversation, including messages and tool results that "
        "were summarized, shortened or left out of your context. Use it when you need an earlier detail "
        "that you cannot see, rather than guessing or asking again. Give `query` to search, or the `id` "
        "of a hit to read it."
    )
    parameters: ClassVar[Json] = {
        "type": "object",
        "properties": {
            "query": {
                "type": "string",
                "description": "Words, an identifier or a question. Double quotes make an exact phrase.",
            },
            "id": {"type": "string", "description": "The id of a message to read, from an earlier search."},
            "before": {"type": "integer", "description": "With id: how many earlier messages to show too."},
            "after": {"type": "integer", "description": "With id: how many later messages to show too."},
            "offset": {
                "type": "integer",
                "description": "With id: the character to start reading from. With query: hits to skip.",
            },
            "role": {"type": "string", "description": "With query: only user, assistant or tool messages."},
            "tool": {"type": "string", "description": "With query: only calls and results of this tool."},
            "since": {
                "type": "string",
                "description": "With query: from this ISO 8601 date or time, in UTC.",
            },
            "until": {"type": "string", "description": "With query: before this date or time."},
            "include_branches": {"type": "boolean", "description": "With query: regenerated messages too."},
        },
        "additionalProperties": False,
    }

    def __new__(cls, thread: Thread | Store | None = None, *_: Any, **__: Any) -> Self:
        # The definition is made of class attributes, and a store's tool has another definition.
        is_store_tool = cls is RecallTool and isinstance(thread, Store)
        return cast(Self, super().__new__(_StoreRecallTool if is_store_tool else cls))

    def __init__(self, thread: Thread | Store, max_tokens: int = 2000) -> None:
        """Create the tool for one thread, or for all the threads of a store's owner.

        Args:
            thread: The only thread, or the store of the only owner, that the model can search and read.
            max_tokens: The size limit of one tool result, at least 200.

        Raises:
            InvalidArgument: `thread` is neither a `Thread` nor a `Store`, or `max_tokens` is out of range.
        """
        if not isinstance(thread, Thread | Store):
            raise InvalidArgument(
                f"thread must be a Thread from store.thread(id), or a Store, not {reprlib.repr(thread)}."
            )
        self.thread = thread
        self.max_tokens = validate_integer(max_tokens, "max_tokens", minimum=_MIN_RESULT_TOKENS)

    @classmethod
    def openai_chat(cls) -> Json:
        """Return the definition for `tools` in Chat Completions."""
        return {"type": "function", "function": cls._build_definition("parameters")}

    @classmethod
    def openai_responses(cls) -> Json:
        """Return the definition for `tools` in the Responses API."""
        # Strict mode, the default in this API, would make every argument required.
        return {"type": "function", **cls._build_definition("parameters"), "strict": False}

    @classmethod
    def anthropic(cls) -> Json:
        """Return the definition for `tools` in Anthropic's Messages API."""
        return cls._build_definition("input_schema")

    @classmethod
    def _build_definition(cls, schema_key: str) -> Json:
        return {"name": cls.name, "description": cls.description, schema_key: deepcopy(cls.parameters)}

    async def __call__(self, arguments: Mapping[str, Any] | str) -> str:
        """Run one tool call. An invalid argument is explained in the result, for the model, and not raised.

        Args:
            arguments: The call's arguments, as a mapping or as JSON.

        Returns:
            The text of the tool result, which is at most `max_tokens` in size.
        """
        try:
            text = await self._run_call(_parse_arguments(arguments))
        except InvalidArgument as error:
            text = f"{str(error)[:200]} {_USAGE}"
        except NotFound:
            scope = "No conversation has a" if self._is_store_tool else "This conversation has no"
            text = f"{scope} message with that id. {_USAGE}"
        # The text exceeds `max_tokens` only if a message id has hundreds of characters.
        return _format_result(text[: self._find_largest_fitting(len(text), lambda length: text[:length])])

    async def _run_call(self, arguments: Mapping[str, Any]) -> str:
        # Models set the arguments that they do not use to null or "".
        message_id, query = arguments.get("id"), arguments.get("query")
        if message_id not in (None, ""):
            before, after, offset = (_parse_count(arguments, name) for name in ("before", "after", "offset"))
            thread = await self._find_thread(str(message_id), arguments.get("thread"))
            return await self._read_message(thread, str(message_id), before, after, offset)
        if isinstance(query, str | int) and str(query).strip():
            return await self._search_messages(str(query), arguments)
        raise InvalidArgument("Give a query or an id, as a string.")

    @property
    def _is_store_tool(self) -> bool:
        return isinstance(self.thread, Store)

    async def _find_thread(self, message_id: str, thread_id: object) -> Thread:
        if not isinstance(store := self.thread, Store):
            return store
        if thread_id not in (None, ""):
            return store.thread(str(thread_id))
        thread_ids = await find_threads_with_id(
            store._database, store.owner, validate_identifier(message_id, "id")
        )
        if len(thread_ids) > 1:
            raise InvalidArgument("Several threads have a message with that id. Give its thread too.")
        if not thread_ids:
            raise NotFound(f"No thread has a message {message_id!r}.")
        return store.thread(thread_ids[0])

    async def _record_quotations(self, quoted: list[tuple[str, Message]]) -> list[bool]:
        """Let an erase or a delete find the result in another thread. Return which messages may be quoted."""
        if not (self._is_store_tool and quoted):
            return [True] * len(quoted)
        return await record_quoted_messages(self.thread._database, self.thread.owner, quoted)

    async def _search_messages(self, query: str, arguments: Mapping[str, Any]) -> str:
        offset = _parse_count(arguments, "offset")
        hits = await self.thread.search(
            query,
            _MAX_HITS,
            role=arguments.get("role") or None,
            tool=arguments.get("tool") or None,
            since=_parse_time(arguments, "since"),
            until=_parse_time(arguments, "until"),
            include_branches=arguments.get("include_branches") or False,
            offset=offset,
        )
        hits = [hit for hit in hits if not hit.recalled]
        hits = list(
            compress(hits, await self._record_quotations([(hit.thread, hit.message) for hit in hits]))
        )
        if not hits:
            return "No message matches. Try other words."
        sections = [
            format_nested_labels(hit.message.data) + _format_hit(hit, self._is_store_tool) for hit in hits
        ]

        def format_hits(hit_count: int) -> str:
            introduction = "Best match first. Pass an id to read more."
            if hit_count < len(hits) or hit_count == _MAX_HITS:
                introduction += f" For more hits, search with offset {offset + hit_count}."
            return "\n\n".join([introduction, *sections[:hit_count]])

        return format_hits(max(self._find_largest_fitting(len(sections), format_hits), 1))

    async def _read_message(
        self, thread: Thread, message_id: str, before: int, after: int, offset: int
    ) -> str:
        before, after = min(before, _MAX_NEIGHBORS), min(after, _MAX_NEIGHBORS)
        try:
            messages = list(await thread.around(message_id, before=before, after=after))
        except NotFound:  # An inactive message has ancestors, but no one continuation.
            messages = list(await thread.load(leaf_id=message_id))[-before - 1 :]
        are_stored = await self._record_quotations([(thread.id, message) for message in messages])
        messages = list(compress(messages, are_stored))
        if all(message.id != message_id for message in messages):
            raise NotFound(f"Message {message_id!r} was removed from thread {thread.id!r}.")
        tool_names: dict[str, str] = {}
        texts = [render_text(message.data, tool_names) for message in messages]
        target_index = [message.id for message in messages].index(message_id)
        # Render the target without `tool_names`, so that `offset` does not depend on the neighbors.
        texts[target_index] = render_text(messages[target_index].data)
        if offset and offset >= len(texts[target_index]):
            raise InvalidArgument(f"That message has only {len(texts[target_index])} characters.")
        neighbor_indexes = [
            index
            for index, message in enumerate(messages)
            if index != target_index and not _is_recall_output(message)
        ]
        neighbor_indexes.sort(key=lambda index: abs(index - target_index))
        nested_labels = [format_nested_labels(message.data) for message in messages]

        def format_page(target_length: int, neighbor_count: int, extra_neighbor_length: int = 0) -> str:
            sections = {
                index: _format_excerpt(
                    messages[index], texts[index], 0, _PREVIEW_CHARACTERS + extra_neighbor_length
                )
                for index in neighbor_indexes[:neighbor_count]
            }
            sections[target_index] = _format_excerpt(
                messages[target_index], texts[target_index], offset, target_length
            )
            omitted_count = len(neighbor_indexes) - neighbor_count
            footer = [f"[{omitted_count} more neighbors did not fit.]"] if omitted_count > 0 else []
            return "\n\n".join(
                [nested_labels[index] + sections[index] for index in sorted(sections)] + footer
            )

        # Allocate tokens to previews of the nearest neighbors, then to the target, then to the neighbors.
        find_largest, max_length = self._find_largest_fitting, self.max_tokens * _MAX_CHARACTERS_PER_TOKEN
        neighbor_count = find_largest(
            len(neighbor_indexes), lambda count: format_page(self.max_tokens, count)
        )
        target_length = max(find_largest(max_length, lambda length: format_page(length, neighbor_count)), 1)
        format_with_extra = partial(format_page, target_length, neighbor_count)
        return format_with_extra(find_largest(max_length, format_with_extra) if neighbor_count else 0)

    def _find_largest_fitting(self, maximum: int, format_text: Callable[[int], str]) -> int:
        """Return the largest argument of `format_text`, up to `maximum`, whose result fits, or 0."""

        def is_too_long(argument: int) -> bool:
            content = _format_result(format_text(argument))
            return estimate_tokens({"role": "tool", "content": content}) > self.max_tokens

        return bisect_left(range(1, maximum), True, key=is_too_long) if is_too_long(maximum) else maximum


class _StoreRecallTool(RecallTool):
    """What `RecallTool(store)` returns."""

    description = (
        "Search and read all of this user's conversations, earlier ones and this one, including what was "
        "left out of your context. Use it when you need a detail that you cannot see, rather than guessing "
        "or asking again. Give `query` to search, or the `id` and `thread` of a hit to read it. Each hit "
        "has its date."
    )
    parameters: ClassVar[Json] = {
        **RecallTool.parameters,
        "properties": {
            **RecallTool.parameters["properties"],
            "thread": {"type": "string", "description": "With id: the hit's thread."},
        },
    }


def _parse_arguments(arguments: object) -> Mapping[str, Any]:
    try:
        value = decode_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, Mapping):
        raise InvalidArgument("The arguments must be a JSON object.")
    return value


def _parse_count(arguments: Mapping[str, Any], name: str) -> int:
    match = re.fullmatch(r"(\d{1,15})(\.0)?", str(arguments.get(name) or 0))
    if not match:
        raise InvalidArgument(f"{name} must be a whole number from 0.")
    return int(match[1])


def _parse_time(arguments: Mapping[str, Any], name: str) -> datetime | None:
    if not (value := arguments.get(name)):
        return None
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:
        raise InvalidArgument(
            f"{name} must be a date such as 2026-03-15, not {reprlib.repr(value)}."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _is_recall_output(message: Message) -> bool:
    return all(chunk.recalled for chunk in split_into_chunks(message.data))


def _format_result(text: str) -> str:
    # Clients cannot send a lone surrogate.
    return f"{RECALL_HEADING}\n{text}".encode(errors="replace").decode()


def _quote_message(message: Message, text: str) -> str:
    assert message.id is not None
    assert message.created_us is not None
    return format_quotation(message.id, message.created_us, text)


def _format_hit(hit: Hit, show_thread: bool) -> str:
    text = render_text(hit.message.data)
    if len(text) > _MAX_FULL_HIT_CHARACTERS:
        excerpt, offset = text[:_PREVIEW_CHARACTERS], 0
        if not hit.is_title:  # A title is not quoted, because an erase could not tell it from other text.
            excerpt = f"{role_of(hit.message.data).capitalize()}: {hit.snippet}"
            offset = max(_find_snippet_offset(text, hit.snippet) - _PREVIEW_CHARACTERS, 0)
        text = f"{excerpt}\n[From a message of {len(text)} characters. Read it with offset {offset}.]"
    if show_thread or not hit.is_active:
        text += (
            f"\n[In thread {encode_json(hit.thread)}{'' if hit.is_active else ', on an inactive branch'}.]"
        )
    return _quote_message(hit.message, text)


def _find_snippet_offset(text: str, snippet: str) -> int:
    """Locate `snippet` by its rarest word, because it lacks the JSON keys and the spacing of `text`."""
    word_counts = [(text.count(word), word) for word in set(re.findall(r"\w+", snippet))]
    candidates = [(count, -len(word), word) for count, word in word_counts if count]
    if not candidates:
        return 0
    _, _, rarest_word = min(candidates)
    return text.find(rarest_word)


def _format_excerpt(message: Message, text: str, offset: int, length: int) -> str:
    stop = offset + length
    footer = (
        f"\n[Cut at {stop} of {len(text)} characters. Go on with offset {stop}.]" if stop < len(text) else ""
    )
    return _quote_message(message, text[offset:stop] + footer)
