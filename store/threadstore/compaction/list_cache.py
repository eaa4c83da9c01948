"""A cache of validated message lists, so that `fit` validates only the messages that are new."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from threadstore.invalidation import ContentCache, ContentToken
from threadstore.messages.models import Message, ValidatedMessage, validate_messages
from threadstore.messages.serialization import compute_prefix_hash, format_prefix_hash
from threadstore.storage.headers import MISSING_HEADER, ThreadHeader

_BLOCK_SIZE = 16
"""The number of messages that are compared with the previous list at once."""
_CACHE_CAPACITY_BYTES = 64 * 2**20
_MAX_CACHED_LISTS = 512
_MESSAGE_OVERHEAD_BYTES = 300

_encode_msgpack = msgspec.msgpack.Encoder().encode
_rewrite_counter = count(1)


class _MessageBlock(NamedTuple):
    packed: bytes | None
    """The caller's input as MessagePack. Unlike `==`, it distinguishes 1 from True, and key orders."""
    messages: list[ValidatedMessage]
    prefix_hash: int
    memory_bytes: int
    digest: bytes | None = None
    """Replaces `packed` in a block whose messages have no content, to fit a long list in the cache."""


class _CachedList(NamedTuple):
    header: ThreadHeader
    blocks: list[_MessageBlock]


class ValidatedList(NamedTuple):
    """An immutable copy of the list of one call."""

    header: ThreadHeader
    """Its `rewritten` field is constant for as long as the list only grows."""
    summaries: list[ValidatedMessage]
    """The id, version and envelope of each message. Only `iterate_messages` is sure to have the content."""
    packed_blocks: dict[int, bytes]
    """The input of each block whose content is not in `summaries`, by the index of its first message."""

    def iterate_messages(self, start: int, stop: int) -> Iterator[ValidatedMessage]:
        stop = min(stop, len(self.summaries))
        for block_start in range(start - start % _BLOCK_SIZE, stop, _BLOCK_SIZE):
            block_stop = block_start + _BLOCK_SIZE
            if packed := self.packed_blocks.pop(block_start, None):
                self.summaries[block_start:block_stop] = validate_messages(
                    _unpack_messages(packed), block_start
                )
            yield from self.summaries[max(start, block_start) : min(stop, block_stop)]


def _pack_messages(messages: list[Any]) -> bytes | None:
    if Message in map(type, messages):
        # Exclude `origin`, which differs from one load to the next.
        messages = [
            (message.data, message.id, message.pinned, message.fields)
            if type(message) is Message
            else message
            for message in messages
        ]
    try:
        return _encode_msgpack(messages)
    except TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError:
        return None


def _unpack_messages(packed: bytes) -> list[Any]:
    return [
        Message(value[0], id=value[1], pinned=value[2], fields=value[3]) if type(value) is list else value
        for value in msgspec.msgpack.decode(packed)
    ]


def _get_values(messages: list[Any]) -> list[Any]:
    return [(value.data, value.fields) if type(value) is Message else value for value in messages]


def _validate_block(
    inputs: list[Any], packed: bytes | None, start_index: int, cached: _MessageBlock | None
) -> tuple[_MessageBlock, bool]:
    """Return the validated block, and whether it starts with all the messages of `cached`."""
    reused: list[ValidatedMessage] = []
    if cached and cached.packed:
        if packed == cached.packed:
            return cached, True
        if _pack_messages(inputs[: len(cached.messages)]) == cached.packed:
            reused = cached.messages
    messages = reused + validate_messages(inputs[len(reused) :], start_index + len(reused))
    body_bytes = len(packed) if packed else sum([len(message.body) for message in messages])
    prefix_hash = compute_prefix_hash([message.version for message in messages], start_index)
    memory_bytes = 3 * body_bytes + _MESSAGE_OVERHEAD_BYTES * len(messages)
    return _MessageBlock(packed, messages, prefix_hash, memory_bytes), cached is None or bool(reused)


def _drop_content(block: _MessageBlock, inputs: list[Any]) -> _MessageBlock:
    """Return `block` without its content, if it is full and MessagePack reproduces `inputs` exactly."""
    if (
        block.packed is None
        or len(inputs) < _BLOCK_SIZE
        or _get_values(_unpack_messages(block.packed)) != _get_values(inputs)
    ):
        return block
    summaries = [
        ValidatedMessage({}, message.version, None, message.id, message.envelope)
        for message in block.messages
    ]
    fields_bytes = sum([len(message.envelope[1] or "") for message in summaries if message.envelope])
    memory_bytes = fields_bytes + _MESSAGE_OVERHEAD_BYTES * len(summaries)
    return _MessageBlock(None, summaries, block.prefix_hash, memory_bytes, xxh3_128_digest(block.packed))


def _get_cache_size(cached: _CachedList) -> int:
    memory_bytes = sum([block.memory_bytes for block in cached.blocks])
    return max(memory_bytes, _CACHE_CAPACITY_BYTES // _MAX_CACHED_LISTS)


class ListCache:
    """The latest list of each recent conversation, so that unchanged messages are not validated again."""

    def __init__(self) -> None:
        self._lists: ContentCache[Any, _CachedList] = ContentCache(_CACHE_CAPACITY_BYTES, _get_cache_size)

    def validate_list(self, inputs: list[Any], address: Any, token: ContentToken) -> ValidatedList:
        previous = self._lists.get(address)
        cached_blocks = iter(previous.blocks if previous else ())
        blocks, summaries, packed_blocks = [], [], {}
        only_appended = previous is not None and len(inputs) >= previous.header.message_count
        for start in range(0, len(inputs), _BLOCK_SIZE):
            block_inputs, block = inputs[start : start + _BLOCK_SIZE], next(cached_blocks, None)
            packed = _pack_messages(block_inputs)
            if block and block.digest and packed and block.digest == xxh3_128_digest(packed):
                packed_blocks[start] = packed
            else:
                block, extends_cached = _validate_block(block_inputs, packed, start, block)
                only_appended &= extends_cached
            blocks.append(block)
            summaries += block.messages
        header = MISSING_HEADER._replace(
            rewritten=previous.header.rewritten if previous and only_appended else next(_rewrite_counter),
            message_count=len(summaries),
            prefix_hash=format_prefix_hash(sum([block.prefix_hash for block in blocks])),
        )
        cached = _CachedList(header, blocks)
        if _MESSAGE_OVERHEAD_BYTES * len(inputs) <= _CACHE_CAPACITY_BYTES < _get_cache_size(cached):
            for index, block in enumerate(blocks):
                blocks[index] = _drop_content(block, inputs[index * _BLOCK_SIZE : (index + 1) * _BLOCK_SIZE])
        self._lists.put(address, cached, token)
        return ValidatedList(header, summaries, packed_blocks)
