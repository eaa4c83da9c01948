"""Store a checkpoint's messages with references to the thread's attachments, so that it copies no media."""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from threadstore.compaction.sources import TranscriptSnapshot, TranscriptSource
from threadstore.compaction.thresholds import MAX_INLINE_COMPACTION_BYTES
from threadstore.concurrency import run_in_thread_if
from threadstore.formats.attachments import MIN_MEDIA_LENGTH, SPLIT_BODY_PREFIX, is_split_body, split_body
from threadstore.formats.registry import analyze_message
from threadstore.messages.serialization import decode_json, encode_json
from threadstore.storage.checkpoints import Checkpoint

_decode_raw_entries = msgspec.json.Decoder(list[list[msgspec.Raw]]).decode


async def _map_bodies(
    checkpoint: Checkpoint, transform: Callable[[list[str]], Awaitable[list[str]]]
) -> Checkpoint:
    """Return `checkpoint` with the result of `transform` as the JSON of its replacement messages."""
    entries = [entry for entry in _decode_raw_entries(checkpoint.replacement_json) if entry]
    bodies = await transform([str(entry[-1], "utf-8") for entry in entries])
    changed = [[*entry[:-1], msgspec.Raw(body)] for entry, body in zip(entries, bodies, strict=True)]
    return replace(checkpoint, replacement_json=encode_json(changed))


async def _join_bodies(snapshot: TranscriptSnapshot, bodies: list[str]) -> list[str]:
    return [body for (body,) in await snapshot.restore_media([(body,) for body in bodies])]


def _split_bodies(bodies: list[str]) -> list[str]:
    return [
        split_body(body, analyze_message(decode_json(body)))[0]
        if len(body) >= MIN_MEDIA_LENGTH and not is_split_body(body)
        else body
        for body in bodies
    ]


async def detach_media(source: TranscriptSource, checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with a reference in place of each attachment of `source`."""

    async def split_if_stored(bodies: list[str]) -> list[str]:
        is_slow = len(checkpoint.replacement_json) > MAX_INLINE_COMPACTION_BYTES
        split_bodies = await run_in_thread_if(is_slow, _split_bodies, bodies)
        if split_bodies == bodies:
            return bodies
        # A row from 0.1.0, or a list, has its media inline and no attachment.
        joined_bodies = await source.read_snapshot(lambda snapshot: _join_bodies(snapshot, split_bodies))
        return [
            body if is_split_body(joined) else split
            for body, split, joined in zip(bodies, split_bodies, joined_bodies, strict=True)
        ]

    if len(checkpoint.replacement_json) < MIN_MEDIA_LENGTH:
        return checkpoint
    return await _map_bodies(checkpoint, split_if_stored)


async def attach_media(snapshot: TranscriptSnapshot, checkpoint: Checkpoint) -> Checkpoint:
    """Undo `detach_media`.

    Raises:
        ValueError: The checkpoint is corrupt, or one of its attachments is missing.
    """

    async def join_all(bodies: list[str]) -> list[str]:
        joined_bodies = await _join_bodies(snapshot, bodies)
        if any(map(is_split_body, joined_bodies)):
            raise ValueError("A replacement refers to a missing attachment.")
        return joined_bodies

    if SPLIT_BODY_PREFIX not in checkpoint.replacement_json:
        return checkpoint
    return await _map_bodies(checkpoint, join_all)
