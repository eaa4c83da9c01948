"""Text analysis: extract a message's text, split it into chunks, and tokenize each chunk into terms.

The chunks and terms are stored in the search index, so a change to either needs a migration that empties it.
"""

import json
import re
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import add
from typing import Any, NamedTuple

import Stemmer  # type: ignore[import-not-found]

from threadstore.formats.registry import analyze_message
from threadstore.formats.text import passages
from threadstore.messages.serialization import Json
from threadstore.storage.search.spelling import extract_words, is_unspaced, restore_gershayim

RECALL_TOOL = "recall"
RECALL_HEADING = "[Recalled from this conversation]"
"""The start of every result of the recall tool. Most formats do not name the tool in a result."""


# Text extraction and chunking

_CHUNK_LENGTH = 4000
_CHUNK_OVERLAP = 300  # A phrase that crosses a boundary is then complete in one of the two chunks.
_BASE64_PATTERN = re.compile(
    r";base64,[A-Za-z0-9+/=]+|(?<![A-Za-z0-9+/_-])(?:(?:[A-Za-z0-9+/]{60,}\r?\n){2,}[A-Za-z0-9+/]*"
    r"|[A-Za-z0-9+/_-]{64,})={0,2}"
)
_IS_BASE64_TABLE = bytes(chr(byte).isalnum() or chr(byte) in "+/_-" for byte in range(256))
_JSON_KEY_PATTERN = re.compile(r'(?<=[{,])\s*"[^"\\\n]{1,100}"\s*:')
_WHITESPACE_PATTERN = re.compile(r"\s")
# Matches the start of "Ana: hello" or "[8 May, 13:56] Ana: hello".
_SPEAKER_LABEL_PATTERN = re.compile(r"(?:[\[(][^\])\n]{1,60}[\])]\s*)?([^\W\d_]{2,20})(?: [A-Z]\w{1,20})?: ")


class TextChunk(NamedTuple):
    """A part of a message's text, which becomes one entry of the index."""

    text: str
    recalled: bool
    """True for a call or result of the recall tool, which only repeats other messages."""


def split_into_chunks(message: Json) -> list[TextChunk]:
    """Return the searchable text of `message` in at least one chunk, so that every message has an entry."""
    texts_by_recalled: dict[bool, list[str]] = {False: [], True: []}
    for passage in passages(message):
        if passage.kind != "media":
            text = _strip_base64(_strip_json_keys(passage.text))
            recalled = passage.kind != "text" and (
                passage.name == RECALL_TOOL or text.startswith(RECALL_HEADING)
            )
            texts_by_recalled[recalled].append(f"{passage.name} {text}" if passage.kind == "call" else text)
    chunks = [
        TextChunk(chunk_text, recalled)
        for recalled, texts in texts_by_recalled.items()
        for chunk_text in _split_with_overlap("\n".join(texts))
    ]
    return chunks or [TextChunk("", recalled=False)]


def extract_speaker_term(message: Json, role: str, text: str) -> str:
    """Return the first term of the author's name, from the message's `name` or a label in `text`, or ""."""
    name = message.get("name")
    if role not in ("user", "assistant"):
        name = ""
    elif not isinstance(name, str):
        name = label[1] if (label := _SPEAKER_LABEL_PATTERN.match(text)) else ""
    return next(iter(name and extract_terms(name[:100])), "")


def find_tool_uses(message: Json, names_by_call_id: dict[str, str]) -> list[tuple[str, str]]:
    """Return the call id and the tool's name, or "" if that is not known, of each call and result.

    Most formats name the tool only in the call. `names_by_call_id` carries the names to later messages.
    """
    structure = analyze_message(message)
    names_by_call_id.update((call.id, call.name) for call in structure.calls)
    parts = (*structure.calls, *structure.results)
    return [(part.id, part.name or names_by_call_id.get(part.id, "")) for part in parts]


def _split_with_overlap(text: str) -> Iterator[str]:
    def find_boundary(offset: int) -> int:
        whitespace = _WHITESPACE_PATTERN.search(text, offset, offset + _CHUNK_OVERLAP // 3)
        return whitespace.start() if whitespace else offset

    start = 0
    while len(text) - start > _CHUNK_LENGTH + _CHUNK_OVERLAP:
        end = find_boundary(start + _CHUNK_LENGTH)
        yield text[start:end]
        start = find_boundary(end - _CHUNK_OVERLAP)
    if text:
        yield text[start:]


def _strip_base64(text: str) -> str:
    # The pattern is slow, and most texts have no run of 60 base64 characters.
    if ";base64," in text or b"\1" * 60 in text.encode("ascii", "replace").translate(_IS_BASE64_TABLE):
        return _BASE64_PATTERN.sub(_replace_if_base64, text)
    return text


def _replace_if_base64(match: re.Match[str]) -> str:
    # A long path or slug has the same alphabet, but not base64's even mix of upper and lower case.
    sample = match[0][:2000]
    upper_count, lower_count = sum(map(str.isupper, sample)), sum(map(str.islower, sample))
    is_mixed_case = upper_count > len(sample) / 5 and (lower_count > len(sample) / 10 or "AAAA" in sample)
    return " " if is_mixed_case or sample.startswith(";") else match[0]


def _strip_json_keys(text: str) -> str:
    """Return only the string and number values of `text` if it is JSON, and otherwise `text` itself."""
    if not text.lstrip().startswith(("{", '["', "[{", "[[", "[\n", "[ ")):
        return text
    try:
        return _join_json_values([_JSON_DECODER.decode(text)])
    except ValueError, RecursionError:
        # Tools return truncated JSON, or JSON Lines.
        return _JSON_KEY_PATTERN.sub(" ", text)


def _join_json_values(values: Iterable[Any]) -> str:
    return "\n".join(
        [
            _strip_json_keys(value) if kind is str else _join_json_values(value) if kind is list else value[0]
            for value in values
            if (kind := type(value)) in (str, list, tuple)
        ]
    )


# Each object is reduced to its text as soon as it is parsed, in a 1-tuple that marks it as already converted.
# Keeping every object of a large result would trigger the garbage collector, which also pauses the event
# loop. Numbers keep their source text.
_JSON_DECODER = json.JSONDecoder(
    object_hook=lambda members: (_join_json_values(members.values()),),
    parse_int=str,
    parse_float=str,
    parse_constant=str,
)


# English word lists

_STOP_WORD_LIST = """
    a about after all also am an and any are as at be because been before being both but by can could did do
    does doing done during each for from had has have having he her hers herself him himself his how i if in
    into is it its many me might much must my of on or our ours shall she should so some such than that the
    their theirs them then there these they this those to us was we were what when where whether which while
    who whom whose why will with would you your yours s
"""
STOP_WORDS = frozenset(_STOP_WORD_LIST.split())
"""Words that give a question its grammar, and say nothing about its subject."""

# The stemmer does not relate "bought" to "buy". Forms that are also other words are omitted.
_IRREGULAR_FORM_LIST = """
    become:became begin:began,begun break:broke,broken bring:brought build:built buy:bought catch:caught
    child:children choose:chose,chosen come:came draw:drew,drawn drink:drank drive:drove,driven eat:ate,eaten
    fall:fell,fallen feed:fed feel:felt fight:fought find:found fly:flew,flown foot:feet
    forget:forgot,forgotten get:got,gotten give:gave,given go:went,gone,goes grow:grew,grown hear:heard
    hide:hid,hidden hold:held keep:kept know:knew,known lend:lent lose:lost make:made man:men mean:meant
    meet:met pay:paid ride:rode,ridden run:ran say:said see:saw,seen sell:sold send:sent sing:sang,sung
    sleep:slept speak:spoke,spoken spend:spent stand:stood steal:stole,stolen swim:swam take:took,taken
    teach:taught tell:told think:thought throw:threw,thrown tooth:teeth understand:understood wake:woke
    wear:wore,worn win:won woman:women write:wrote,written
"""
_LEMMAS = {
    form: lemma
    for lemma, _, forms in (entry.partition(":") for entry in _IRREGULAR_FORM_LIST.split())
    for form in forms.split(",")
}


# Tokenization

# Lowercases ASCII, and maps each ASCII character that no word contains to a space. Text can then be split
# into tokens without a regular expression.
_TOKEN_SPLIT_TABLE = bytes(
    byte if byte > 127 or chr(byte).isalnum() or chr(byte) == "'" else ord(" ") for byte in range(256)
).lower()
_MAX_CACHED_TOKEN_BYTES = 40
_MAX_CACHED_TOKENS = 2**16

_STEMMER = Stemmer.Stemmer("english", 0)
_STEMMER_LOCK = threading.Lock()  # A stemmer keeps state between calls.


def extract_terms(text: str) -> list[str]:
    """Return the index terms of `text` in order, so that a phrase is a contiguous run of terms."""
    tokens = restore_gershayim(text).encode(errors="replace").translate(_TOKEN_SPLIT_TABLE).split()
    return list(chain.from_iterable(map(_get_token_terms, tokens)))


def analyze_word(word: str) -> tuple[str, ...]:
    """Return the stem of `word`, or, for an unspaced script, its characters interleaved with its bigrams."""
    if is_unspaced(word):
        terms = [""] * (2 * len(word) - 1)
        terms[::2], terms[1::2] = word, map(add, word, word[1:], strict=False)
        return tuple(terms)
    word = word if word.endswith("'t") else word.partition("'")[0]
    if not word.isalpha():
        return (word,)
    with _STEMMER_LOCK:
        return (_STEMMER.stemWord(_LEMMAS.get(word, word)),)


class _TokenCache(dict[bytes, tuple[str, ...]]):
    """The terms of each token. Every indexed word is looked up, and a hit costs half of `lru_cache`'s."""

    def __missing__(self, token: bytes) -> tuple[str, ...]:
        terms = tuple(chain.from_iterable(map(analyze_word, extract_words(token.decode()))))
        if len(self) >= _MAX_CACHED_TOKENS:
            self.clear()
        if len(token) <= _MAX_CACHED_TOKEN_BYTES:
            self[token] = terms
        return terms


_get_token_terms = _TokenCache().__getitem__
