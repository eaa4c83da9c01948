"""An incremental JSON reader that tracks line numbers, for input of any size.

The standard `json` module parses each value. Third-party streaming parsers report no line numbers, and
do not preserve big integers or lone surrogates.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

from threadstore.errors import InvalidMessage
from threadstore.messages.serialization import BYTES_KEY, MAX_MESSAGE_BYTES, decode_json

_CHUNK_CHARS = 2**18
_MAX_VALUE_CHARS = 6 * MAX_MESSAGE_BYTES  # A \uXXXX escape encodes one byte in six characters.
# Files concatenated with `cat` contain byte order marks, so those count as whitespace.
_NON_WHITESPACE = re.compile(r"[^ \t\r\n\ufeff]")
_UNDECODABLE_BYTE = re.compile(r"[\udc80-\udcff]")
_FIRST_KEY = re.compile(r'\{\s*+"(\w{1,64})"')
_MAX_PATTERN_CHARS = 256
"""The longest indentation or key with which a sibling of a damaged value can start."""
_decode_value = json.JSONDecoder().raw_decode


class JsonSyntaxError(InvalidMessage):
    """Text that is not valid JSON in UTF-8."""

    offset = 0
    """The number of characters before the error."""


class ValueStart(NamedTuple):
    """How a value starts, by which `skip_to_sibling` recognizes the next one."""

    offset: int
    bracket: str
    indentation: str | None
    """None if the value does not start its line."""
    first_key: str | None


class JsonStream:
    """A cursor over JSON or JSON Lines text. Invalid input raises `InvalidMessage` with the line number."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.name = name
        self._file = file
        self._buffer = "\n"  # The first value also starts a line.
        self._offset = 0
        self._line_number = 0
        self._line_offset = 0
        """The buffer offset up to which `_line_number` has counted line feeds."""
        self._discarded_chars = 0
        self._last_value = range(0)
        """The buffer offsets of the last value. It is retained, as a truncated line can absorb the next."""
        self._last_sibling_offset = 0
        self._has_undecodable_bytes = False
        self._is_abandoned = False
        """True once the rest of the input was skipped, which ends the open containers."""

    def get_location(self) -> str:
        """Return the file name and line number of the next token."""
        self.peek()
        return f"{self.name}, line {self._get_line_number(self._offset)}"

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the input."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._offset = len(self._buffer)
            if not self._fill_buffer():
                self._offset = self._get_text_end()
                return ""
        self._offset = match.start()
        return match[0]

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        """Return True if the buffered input matches `pattern` at the next token."""
        return bool(self.peek() and pattern.match(self._buffer, self._offset))

    def mark_value(self) -> ValueStart:
        """Describe the start of the next value, without consuming it."""
        bracket = "[" if self.peek() == "[" else "{"
        if len(self._buffer) - self._offset < _MAX_PATTERN_CHARS:
            self._read_ahead()
        preceding_text = self._buffer[max(0, self._offset - _MAX_PATTERN_CHARS) : self._offset]
        _, line_feed, indentation = preceding_text.rpartition("\n")
        key = _FIRST_KEY.match(self._buffer, self._offset)
        starts_line = line_feed and not indentation.strip()
        offset = self._discarded_chars + self._offset
        return ValueStart(offset, bracket, indentation if starts_line else None, key[1] if key else None)

    def skip_to_sibling(self, start: ValueStart) -> bool:
        """Move to the next value that starts like the damaged one at `start`. Return False if there is none.

        The value may instead be nested in the damaged one, so the caller must check what it reads.
        """
        if start.indentation is not None:
            pattern = re.compile(f"\n{start.indentation}(?={re.escape(start.bracket)})")
            self._offset = max(0, max(start.offset, self._last_sibling_offset) - self._discarded_chars)
        else:
            # Inside a string, the quotes would be escaped.
            pattern = re.compile(rf'(?=\{{\s*+"{start.first_key or ""}")')
            self._offset = max(self._offset, self._last_sibling_offset + 1 - self._discarded_chars)
        while not (match := pattern.search(self._buffer, self._offset)):
            self._offset = max(self._offset, len(self._buffer) - _MAX_PATTERN_CHARS)
            if not self._fill_buffer():
                self._offset, self._is_abandoned = len(self._buffer), True
                return False
        self._offset = match.end()
        self._last_sibling_offset = self._discarded_chars + self._offset
        return True

    def read_value(self) -> Any:
        """Consume and return one complete JSON value."""
        self.peek()
        while True:
            try:
                value, end = _decode_value(self._buffer, self._offset)
                if self._buffer.find(BYTES_KEY, self._offset, end) >= 0:
                    value = decode_json(self._buffer[self._offset : end])
            except json.JSONDecodeError as error:
                may_be_truncated = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if not (may_be_truncated and self._fill_buffer()):
                    self._offset = min(error.pos, self._get_text_end())
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._build_error(reason) from None
            except RecursionError, ValueError:
                reason = "a value is nested too deeply, a number is too long, or base64 is invalid"
                raise self._build_error(reason) from None
            else:
                # A number at the end of the buffer may continue in the next chunk.
                if end < len(self._buffer) - 2 or not self._read_ahead():
                    break
        if self._has_undecodable_bytes and (
            byte := _UNDECODABLE_BYTE.search(self._buffer, self._offset, end)
        ):
            self._offset = byte.start()
            raise self._build_error("a byte cannot be decoded")
        self._last_value, self._offset = range(self._offset, end), end
        return value

    def iterate_array(self) -> Iterator[None]:
        """Yield before each element of an array. The caller must consume the element."""
        return self._iterate_container("[", "]")

    def iterate_object(self) -> Iterator[str]:
        """Yield each key of an object. The caller must consume the key's value."""
        for _ in self._iterate_container("{", "}"):
            if self.peek() != '"':
                raise self._build_error("expected a key in double quotes")
            key = self.read_value()
            self._consume_character(":")
            yield key

    def _iterate_container(self, opening: str, closing: str) -> Iterator[None]:
        self._consume_character(opening)
        if self.peek() == closing:
            self._consume_character(closing)
            return
        yield
        while not self._is_abandoned and self._consume_character("," + closing) == ",":
            yield

    def _consume_character(self, allowed: str) -> str:
        character = self.peek()
        if not character or character not in allowed:
            expected = " or ".join(map(repr, allowed))
            actual = f"found {character!r}" if character else "the file ends"
            raise self._build_error(f"expected {expected}, but {actual}")
        self._offset += 1
        return character

    def _get_text_end(self) -> int:
        """Return the offset after the buffer's last token, where the end of the input is reported."""
        return max(1, len(self._buffer.rstrip(" \t\r\n")))

    def _get_line_number(self, offset: int) -> int:
        if offset >= self._line_offset:
            self._line_number += self._buffer.count("\n", self._line_offset, offset)
        else:
            self._line_number -= self._buffer.count("\n", offset, self._line_offset)
        self._line_offset = offset
        return self._line_number

    def _read_ahead(self) -> bool:
        """Call `_fill_buffer`, but leave an error to the call that needs the next chunk."""
        with suppress(InvalidMessage):
            return self._fill_buffer()
        return False

    def _fill_buffer(self) -> bool:
        """Discard the consumed text and read another chunk. Return False at the end of the input."""
        unconsumed_chars = len(self._buffer) - self._offset
        if unconsumed_chars > _MAX_VALUE_CHARS:
            raise self._build_error(f"a value exceeds the limit of {MAX_MESSAGE_BYTES:,} bytes")
        # A damaged file ends at the damage, and raises on the next read.
        if not (chunk := self._file.read(max(_CHUNK_CHARS, unconsumed_chars)) or self._file.read(1)):
            return False
        if not (self._has_undecodable_bytes or chunk.isascii()):
            self._has_undecodable_bytes = bool(_UNDECODABLE_BYTE.search(chunk))
        is_after_value = 0 <= self._offset - self._last_value.stop < _MAX_PATTERN_CHARS
        cut = max(0, (self._last_value.start if is_after_value else self._offset) - _MAX_PATTERN_CHARS)
        self._get_line_number(cut)  # Count the consumed lines before discarding them.
        self._buffer = self._buffer[cut:] + chunk
        self._last_value = range(self._last_value.start - cut, self._last_value.stop - cut)
        self._discarded_chars += cut
        self._offset -= cut
        self._line_offset = 0
        return True

    def _build_error(self, reason: str) -> JsonSyntaxError:
        line = self._get_line_number(self._offset)
        if _UNDECODABLE_BYTE.match(self._buffer, self._offset):
            description = "not UTF-8. Save the file as UTF-8"
        else:
            description = f"not valid JSON: {reason[0].lower()}{reason[1:]}"
        error = JsonSyntaxError(f"{self.name}, line {line}: {description}.")
        error.offset = self._discarded_chars + self._offset
        return error
