"""Open an import source as JSON streams: a file, gzip, a zip archive, a directory or standard input."""

import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from threadstore.errors import InvalidArgument, InvalidMessage
from threadstore.transfer.json_stream import JsonStream

MAX_EXPANDED_BYTES = 16 * 2**30
MAX_EXPANSION_RATIO = 500
"""Real exports expand about 10 times, and deflate at most about 1,000 times."""
_UNCHECKED_BYTES = 32 * 2**20
"""The expanded size up to which any ratio is accepted."""

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK"
_CONVERSATIONS_FILE = re.compile(r"conversations(?:[-_]\d+)?\.json")
# Claude Code keeps `sessions-index.json` and `*.meta.json`, which have no messages, beside its transcripts.
_JSON_FILE = re.compile(
    r"(?!sessions-index\.json|.*\.meta\.json)[^.].*\.(?:json|jsonl|ndjson)(?:\.gz)?", re.IGNORECASE
)
_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile)

type StreamOpener = Callable[[], JsonStream]
"""Opens one file. It raises `InvalidMessage` if that file cannot be read."""


@contextmanager
def open_source_files(source: str | os.PathLike[str]) -> Iterator[list[StreamOpener]]:
    """Yield an opener for each file of `source` that holds conversations. Each call closes the last file."""
    name = "stdin" if source == "-" else os.fspath(source)
    with ExitStack() as source_stack, ExitStack() as file_stack:

        def open_stream(open_file: Callable[[], Any], file_name: str) -> JsonStream:
            file_stack.close()
            try:
                return _build_stream(file_stack.enter_context(open_file()), file_name)
            except (*_READ_ERRORS, NotImplementedError) as error:
                raise _build_read_error(file_name, error) from None

        if source != "-" and os.path.isdir(source):
            paths = _select_files((str(path) for path in Path(source).rglob("*") if path.is_file()), name)
            yield [partial(open_stream, partial(open, path, "rb"), path) for path in paths]
            return
        try:
            # A second buffer makes `peek` wait for a pipe's first bytes.
            file: Any = io.BufferedReader(sys.stdin.buffer if source == "-" else open(source, "rb"))  # noqa: SIM115
            is_zip = source_stack.enter_context(file).peek(2).startswith(_ZIP_MAGIC)
        except OSError as error:
            raise InvalidArgument(f"Cannot read {name!r}: {error.strerror}.") from None
        if not is_zip:
            yield [partial(open_stream, lambda: file, name)]
            return
        if not file.seekable():
            pipe, file = file, source_stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        archive, members = _open_zip(file, name)
        source_stack.enter_context(archive)
        yield [
            partial(open_stream, partial(archive.open, member), f"{name}/{member.filename}")
            for member in members
        ]


def _select_files(paths: Iterable[str], source_name: str) -> list[str]:
    """Return an export's conversation files if there are any, and otherwise every JSON file."""
    sorted_paths = sorted(paths)
    for pattern in (_CONVERSATIONS_FILE, _JSON_FILE):
        if selected := [path for path in sorted_paths if pattern.fullmatch(PurePath(path).name)]:
            return selected
    raise InvalidMessage(f"{source_name} contains no .json or .jsonl file, so there is nothing to import.")


def _open_zip(file: Any, name: str) -> tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]:
    """Open an archive, and return the members to read. `zipfile` stops each at its declared size."""
    archive_bytes = file.seek(0, os.SEEK_END)
    try:
        archive = zipfile.ZipFile(file)
    except (*_READ_ERRORS, ValueError, NotImplementedError) as error:
        raise InvalidMessage(f"{name} is a damaged or incomplete zip archive: {error}.") from None
    # A compressed member would multiply the expansion limit.
    names = {member for member in archive.namelist() if not member.lower().endswith(".gz")}
    members = list(map(archive.getinfo, _select_files(names, name)))
    for member in members:
        # `zipfile` does not bound the memory of the other compression methods.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidArgument(
                f"{name}: {member.filename!r} is encrypted, or is not compressed with deflate. "
                "Extract the archive, and import its directory."
            )
    compressed_bytes = min(archive_bytes, sum(member.compress_size for member in members))
    _check_expansion(name, compressed_bytes, sum(member.file_size for member in members))
    return archive, members


def _check_expansion(name: str, compressed_bytes: int, expanded_bytes: int) -> None:
    if expanded_bytes > min(
        MAX_EXPANDED_BYTES, max(_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * compressed_bytes)
    ):
        raise InvalidArgument(
            f"{name}: {compressed_bytes:,} compressed bytes expand to {expanded_bytes:,}. The limit is "
            f"{MAX_EXPANSION_RATIO} times the compressed size, and {MAX_EXPANDED_BYTES // 2**30} GiB. "
            "If you trust the file, extract it and import the result."
        )


def _build_stream(file: Any, name: str) -> JsonStream:
    reader = compressed = _CountingReader(file, name)
    if not isinstance(file, zipfile.ZipExtFile) and file.peek(2).startswith(_GZIP_MAGIC):
        reader = _CountingReader(gzip.GzipFile(fileobj=compressed), name, compressed)
    # `JsonStream` reports an undecodable byte in the value that contains it, so other values stay readable.
    return JsonStream(io.TextIOWrapper(reader, encoding="utf-8-sig", errors="surrogateescape"), name)  # type: ignore[type-var]


def _build_read_error(name: str, error: Exception) -> InvalidMessage:
    return InvalidMessage(f"{name} is damaged or unreadable: {str(error).rstrip('.')}.")


class _CountingReader(io.RawIOBase):
    """Counts the bytes of `file`, and limits them relative to those of `compressed`."""

    def __init__(self, file: Any, name: str, compressed: _CountingReader | None = None) -> None:
        self.byte_count = 0
        self._file = file
        self._name = name
        self._compressed = compressed
        self._error: InvalidMessage | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        if self._error is not None:
            raise self._error
        try:
            byte_count: int = self._file.readinto1(buffer)
        except _READ_ERRORS as error:
            # The next call raises, because `TextIOWrapper` would discard the text that it has decoded.
            self._error = _build_read_error(self._name, error)
            return 0
        self.byte_count += byte_count
        if self._compressed is not None:
            _check_expansion(self._name, self._compressed.byte_count, self.byte_count)
        return byte_count
