"""The stored format of a segment: a small inverted index of up to 64 adjacent text chunks.

Adjacent chunks share most of their terms, so a segment is a third of the size of separate per-message
entries. It also holds the term frequencies that ranking needs, which neither database reports for a single
thread or owner.
"""

import math
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh32_digest

from threadstore.formats.protocol import Role
from threadstore.formats.text import role_of
from threadstore.messages.serialization import Json
from threadstore.storage.search.analyzer import (
    extract_speaker_term,
    extract_terms,
    find_tool_uses,
    split_into_chunks,
)

MAX_SEGMENT_ENTRIES = 64
BRANCH_OFFSET = 2**62
"""The position of an inactive message in the index is this plus its sequence number."""
CODE_BYTES = 3
"""The size of a code, which is the hash that a segment stores in place of a term."""
_MAX_SEGMENT_TERMS = 20_000  # Far below the 1 MB limit of a tsvector.

ENTRY_STRUCT = struct.Struct("<qH3s5sBB")
"""The entry for one chunk: position, chunk index, speaker code, identity hash, length bucket and flags."""
SPEAKER_OFFSET, LENGTH_OFFSET, FLAGS_OFFSET = 10, 18, 19
ROLE_MASK, RECALLED_FLAG, QUESTION_FLAG = 7, 8, 16
MESSAGE_ROLES: tuple[str, ...] = get_args(Role)
TITLE_ROLE = "title"
ENTRY_ROLES = (*MESSAGE_ROLES, TITLE_ROLE)
"""The role for each value of `flags & ROLE_MASK`."""

_LENGTH_BUCKET_RATIO = 1.15
BUCKET_LENGTHS = [0, *(_LENGTH_BUCKET_RATIO**exponent for exponent in range(63))]
"""The number of terms that each length bucket represents. An entry stores the nearest bucket's index."""

# `_POSTING_BYTES[entry_index][term_frequency]`, for frequencies from 1 to 4.
_POSTING_BYTES = [list(range(entry_index - 64, 256, 64)) for entry_index in range(MAX_SEGMENT_ENTRIES)]

_GIL_HOLD_SECONDS = 0.0005
_next_gil_release = 0.0


class IndexedMessage(NamedTuple):
    position: int
    identity: str
    """The result of `format_identity`."""
    role: str
    data: Json


class Segment(NamedTuple):
    """The four binary columns of a segment's row. The field names are the column names."""

    codes: bytes
    """The code of each distinct term, in descending order of the number of entries that contain it."""
    postings: bytes
    """For each code, one byte per entry that contains it: 2 bits of frequency and 6 bits of entry index."""
    groups: bytes
    """The run-length encoding of the posting list lengths, as 16-bit pairs of (length, number of codes)."""
    entries: bytes
    """One `ENTRY_STRUCT` per chunk."""

    @property
    def entry_count(self) -> int:
        return len(self.entries) // ENTRY_STRUCT.size

    @property
    def checksum(self) -> int:
        return xxh3_64_intdigest(b"|".join(self)) >> 1

    def find_postings(self, code: bytes) -> bytes:
        """Return the posting list of `code`, which is empty if no entry contains it."""
        offset = self.codes.find(code)
        while offset > 0 and offset % CODE_BYTES:
            offset = self.codes.find(code, offset + 1)
        if offset < 0:
            return b""
        code_index, start = offset // CODE_BYTES, 0
        for list_length, code_count in struct.iter_unpack("<HH", self.groups):
            if code_index < code_count:
                start += code_index * list_length
                return self.postings[start : start + list_length]
            code_index -= code_count
            start += code_count * list_length
        return b""


class TermHashCache(dict[str, bytes]):
    """Maps each term to its code. Two terms may have the same code, so every hit is verified."""

    def __missing__(self, term: str) -> bytes:
        code = self[term] = xxh32_digest(term.encode(errors="replace"))[:CODE_BYTES]
        return code


def format_identity(message_id: str, version: str, created_at: int, role: str) -> str:
    """Return a key that is equal for a message and its copies in forks, and for equal system prompts."""
    return version if role == "system" else f"{version} {created_at} {message_id}"


def format_scope_terms(owner: str, thread_id: str) -> tuple[str, str]:
    """Return the terms that every segment of the owner and of the thread has. No word has a space."""
    return f"owner {owner}", f"thread {thread_id}"


def format_tool_term(tool_name: str) -> str:
    """Return the term of the entries with a call or result of the tool. An empty name is an unknown tool."""
    return f"tool {tool_name}"


def build_segments(
    term_codes: TermHashCache, scope_terms: Iterable[str], messages: Iterable[IndexedMessage]
) -> Iterator[Segment]:
    """Yield the segments for the adjacent `messages`. Call it on a worker thread."""
    scope_codes = [term_codes[term] for term in scope_terms]
    postings = defaultdict(bytearray, {code: bytearray() for code in scope_codes})
    entries: list[bytes] = []
    names_by_call_id: dict[str, str] = {}
    for position, identity, stored_role, message in messages:
        # The message's format may have been added or registered since it was stored.
        role = role_of(message) if stored_role == "unknown" else stored_role
        chunks = split_into_chunks(message)
        speaker_code = term_codes[extract_speaker_term(message, role, chunks[0].text)]
        identity_hash = xxh3_64_digest(identity.encode(errors="replace"))
        tool_terms = {format_tool_term(name) for _, name in find_tool_uses(message, names_by_call_id)}
        role_index = ENTRY_ROLES.index(role if role in ENTRY_ROLES else "unknown")
        for chunk_index, (text, recalled) in enumerate(chunks):
            if len(entries) == MAX_SEGMENT_ENTRIES or len(postings) > _MAX_SEGMENT_TERMS:
                yield _pack_segment(postings, entries)
                postings, entries = defaultdict(bytearray, {code: bytearray() for code in scope_codes}), []
                term_codes.clear()  # One message may have millions of distinct terms.
            terms = extract_terms(text)
            posting_bytes = _POSTING_BYTES[len(entries)]
            for code, frequency in Counter(
                map(term_codes.__getitem__, (*terms, *sorted(tool_terms)))
            ).items():
                postings[code].append(posting_bytes[frequency if frequency < 4 else 4])
            is_question = "?" in text[-200:] or "？" in text[-200:]
            flags = role_index | RECALLED_FLAG * recalled | QUESTION_FLAG * is_question
            length_bucket = min(round(math.log(len(terms), _LENGTH_BUCKET_RATIO)) + 1, 63) if terms else 0
            entries.append(
                ENTRY_STRUCT.pack(position, chunk_index, speaker_code, identity_hash, length_bucket, flags)
            )
            _release_gil_periodically()
    yield _pack_segment(postings, entries)


def _release_gil_periodically() -> None:
    """A turn releases the GIL at each statement, and would wait a whole switch interval to get it back."""
    global _next_gil_release
    if time.perf_counter() > _next_gil_release:
        time.sleep(0)
        _next_gil_release = time.perf_counter() + _GIL_HOLD_SECONDS


def _pack_segment(postings: dict[bytes, bytearray], entries: list[bytes]) -> Segment:
    list_lengths = dict(zip(postings, map(len, postings.values()), strict=True))
    codes = sorted(list_lengths, key=list_lengths.__getitem__, reverse=True)
    groups = sorted(Counter(list_lengths.values()).items(), reverse=True)
    return Segment(
        codes=b"".join(codes),
        postings=b"".join(map(postings.__getitem__, codes)),
        groups=b"".join([struct.pack("<HH", *group) for group in groups]),
        entries=b"".join(entries),
    )
