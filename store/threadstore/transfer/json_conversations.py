"""Read the conversations of one JSON or JSON Lines file, and continue after a damaged one."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import Any

from threadstore.errors import InvalidArgument, InvalidMessage
from threadstore.formats.text import role_of
from threadstore.messages.serialization import Json
from threadstore.transfer.archive import FORMAT_NAME
from threadstore.transfer.json_stream import JsonStream, JsonSyntaxError
from threadstore.transfer.sources import chatgpt, claude_ai, claude_code, librechat, open_webui, sharegpt
from threadstore.transfer.sources.tree import SourceTree, stage_tree
from threadstore.transfer.staging import MessageCallback, StagedConversation

_ID_KEYS = ("id", "thread_id", "conversation_id", "session_id")
_NAME_KEYS = (*_ID_KEYS, "conversationId", "uuid", "title", "name")
_LAYOUT_HINT = 'Expected a conversation, as {"id": ..., "messages": [...]}, a message, or an array of either.'
_MAX_REPEATED_ERRORS = 100
"""Bounds how often the same text is parsed, when every line is truncated so that it encloses the next."""
_PRODUCTS = {
    "open_webui": (open_webui.is_conversation, open_webui.convert_conversation),
    "librechat": (librechat.is_conversation, librechat.convert_conversation),
    "chatgpt": (chatgpt.is_conversation, chatgpt.convert_conversation),
    "claude_ai": (claude_ai.is_conversation, claude_ai.convert_conversation),
    "sharegpt": (sharegpt.is_conversation, sharegpt.convert_conversation),
}
"""The detector and converter of each product, by the key of its originals in `fields`."""

type _Item = StagedConversation | Json
"""A conversation, or an object that is none, such as a bare message."""


def reject_thread_id(thread_id: str | None, reason: str) -> None:
    if thread_id is not None:
        raise InvalidArgument(f"{reason}, but thread={thread_id!r} applies only to a file of bare messages.")


class JsonConversationReader:
    """Reads conversation objects, a Claude Code transcript or bare messages, as JSON Lines or in arrays."""

    def __init__(
        self,
        stream: JsonStream,
        thread_id: str | None,
        on_message: MessageCallback,
        summaries: Mapping[str, Json],
    ) -> None:
        """`summaries` has the Claude Code summary records of the source's other files, by `leafUuid`."""
        self._summaries = summaries
        self._stream = stream
        self._thread_id = thread_id
        self._on_message = on_message
        self._bare_messages: StagedConversation | None = None
        self._claude_code_records: list[Json] = []
        self._members: Json = {}
        """The members of the current object that have been read, which name it if the rest is damaged."""
        self._has_conversations = self._has_multiple_arrays = self._has_syntax_errors = False

    def read_conversations(self) -> Iterator[StagedConversation]:
        """Yield each conversation, with `error` set if it is damaged.

        Bare messages form one conversation, whose id is the `thread_id` or the file's stem.
        """
        stream = self._stream
        while first_character := stream.peek():
            if first_character == "[" and self._bare_messages is not None:
                reject_thread_id(
                    self._thread_id, f"{stream.get_location()}: a second conversation starts here"
                )
                self._has_multiple_arrays = True
                yield from self._finish_bare_messages()
            location, start = stream.get_location(), stream.mark_value()
            try:
                for _ in stream.iterate_array() if first_character == "[" else (None,):
                    yield from self._read_element()
            except JsonSyntaxError as error:
                self._bare_messages, self._has_multiple_arrays = None, True
                yield self._build_damaged(location, str(error))
                if first_character != "[" or not stream.skip_to_sibling(start):
                    break
        yield from self._finish_bare_messages()
        yield from self._finish_claude_code_sessions()

    def _read_element(self) -> Iterator[StagedConversation]:
        """Read one value. After a syntax error, read on up to the next conversation that can be parsed."""
        stream = self._stream
        start, error_offset, repeat_count = stream.mark_value(), -1, 0
        while True:
            location = stream.get_location()
            try:
                item = self._read_item(location)
            except JsonSyntaxError as error:
                repeat_count = repeat_count + 1 if error.offset <= error_offset else 0
                if repeat_count > _MAX_REPEATED_ERRORS:
                    raise InvalidMessage(f"{error} The values that enclose it are damaged too.") from None
                if self._bare_messages is not None or start.first_key == "role":
                    raise
                # A fragment of the damaged value can fail at the same offset again.
                if error.offset > error_offset:
                    yield self._build_damaged(location, str(error), _find_name(self._members))
                error_offset, self._has_syntax_errors = error.offset, True
            else:
                if error_offset < 0 or isinstance(item, StagedConversation) or claude_code.is_record(item):
                    yield from self._accept_item(item, location)
                    return
            if not stream.skip_to_sibling(start):
                return

    def _accept_item(self, item: _Item, location: str) -> Iterator[StagedConversation]:
        mixed_error = f"{location}: conversations and bare messages are mixed. {_LAYOUT_HINT}"
        if self._bare_messages is not None:
            if isinstance(item, StagedConversation):
                self._bare_messages.set_error(item.error or mixed_error)
            else:
                self._bare_messages.add_message(item, location)
        elif isinstance(item, StagedConversation):
            if item.error is None:
                reject_thread_id(self._thread_id, f"{location}: this value is a complete conversation")
            self._has_conversations = True
            yield item
        elif (self._claude_code_records and "role" not in item) or claude_code.is_record(item):
            reject_thread_id(self._thread_id, f"{location}: this is a Claude Code transcript")
            self._claude_code_records.append(item)
        elif item.get("format") == FORMAT_NAME:
            raise InvalidMessage(
                f"{location}: this is the header of a lossless export, which must start the file as JSON "
                "Lines, outside any array."
            )
        elif "role" not in item and role_of(item) == "unknown":
            keys = reprlib.repr(list(item))
            error = (
                f"{location}: this object has no messages and no role. Its keys are {keys}. {_LAYOUT_HINT}"
            )
            self._has_conversations = True  # Messages that follow would be an incomplete conversation.
            yield self._build_damaged(location, error, _find_name(item))
        elif self._has_conversations:
            yield self._build_damaged(location, mixed_error)
        else:
            self._bare_messages = StagedConversation(location, self._on_message)
            self._bare_messages.add_message(item, location)

    def _finish_bare_messages(self) -> Iterator[StagedConversation]:
        conversation, self._bare_messages = self._bare_messages, None
        if conversation is None:
            return
        name = self._stream.name
        if self._thread_id is not None:
            conversation.set_id(self._thread_id)
        elif self._has_multiple_arrays or name == "stdin":
            conversation.set_id(None)
        else:
            conversation.set_id(PurePath(name.removesuffix(".gz")).stem)
        yield conversation

    def _finish_claude_code_sessions(self) -> Iterator[StagedConversation]:
        location = self._stream.name
        try:
            sessions = claude_code.group_sessions(self._claude_code_records)
        except InvalidMessage as error:
            yield self._build_damaged(location, f"{location}: {error}")
            return
        for thread_id, records in sessions.items():
            records += filter(None, [self._summaries.get(record.get("uuid") or "") for record in records])
            convert = partial(
                claude_code.convert_session, thread_id, records, has_unreadable_lines=self._has_syntax_errors
            )
            yield self._stage_product(convert, "claude_code", location, thread_id)

    def _read_item(self, location: str) -> _Item:
        stream = self._stream
        members = self._members = {}
        if stream.peek() == "[":
            array_conversation = self._stage_messages(self._iterate_messages(), location)
            array_conversation.set_id(None)
            return array_conversation
        if stream.peek() != "{":
            value = reprlib.repr(stream.read_value())
            return self._build_damaged(location, f"{location}: {value} is not a JSON object. {_LAYOUT_HINT}")
        conversation = None
        for key in stream.iterate_object():
            if key != "messages" or stream.peek() != "[" or "role" in members:
                members[key] = stream.read_value()
                continue
            messages = self._iterate_messages()
            first_messages = [first] if (first := next(messages, None)) else []
            if first and librechat.is_message(first[0]):
                members[key] = [message for message, _ in chain(first_messages, messages)]
            else:
                conversation = self._stage_messages(chain(first_messages, messages), location)
        if conversation is not None and not ("history" in members and open_webui.is_conversation(members)):
            conversation.set_id(
                next((members[key] for key in _ID_KEYS if members.get(key) is not None), None)
            )
            conversation.set_title(members.get("title"))
            return conversation
        if "role" in members or claude_code.is_record(members):
            return members
        for field_name, (is_conversation, convert) in _PRODUCTS.items():
            if is_conversation(members):
                return self._stage_product(
                    partial(convert, members), field_name, location, _find_name(members)
                )
        if "messages" in members:
            error = f'"messages" must be an array of messages, not {type(members["messages"]).__name__}.'
            return self._build_damaged(location, f"{location}: {error}", _find_name(members))
        return members

    def _iterate_messages(self) -> Iterator[tuple[Any, str]]:
        for _ in self._stream.iterate_array():
            location = self._stream.get_location()
            yield self._stream.read_value(), location

    def _stage_messages(self, messages: Iterator[tuple[Any, str]], location: str) -> StagedConversation:
        conversation = StagedConversation(location, self._on_message)
        for message, message_location in messages:
            conversation.add_message(message, message_location)
        return conversation

    def _stage_product(
        self, convert: Callable[[], SourceTree], field_name: str, location: str, name: str
    ) -> StagedConversation:
        conversation = StagedConversation(location, self._on_message)
        try:
            tree = convert()
            stage_tree(tree, field_name, conversation)
        except InvalidMessage as error:
            return self._build_damaged(location, f"{location}: {error}", name)
        conversation.set_id(tree.id)
        return conversation

    def _build_damaged(self, location: str, error: str, name: str = "") -> StagedConversation:
        conversation = StagedConversation(location, self._on_message)
        conversation.id = name
        conversation.set_error(error)
        return conversation


def _find_name(members: Json) -> str:
    """Return the id or title by which a user can find a conversation, or an empty string."""
    if "parentUuid" in members:
        return ""  # A Claude Code record is only part of a conversation.
    names = (members.get(key) for key in _NAME_KEYS)
    return next((str(name) for name in names if type(name) in (str, int) and name != ""), "")
