"""Terminal output. Stored text is escaped here, so a terminal never interprets it as markup or controls."""

import dataclasses
import json
import re
import sys
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.spinner import Spinner

# C0 and C1 controls except tab and line feed, line separators, bidirectional controls, and lone surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace control characters, except tabs and line feeds, with their JSON escapes."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_line(text: str) -> str:
    """Escape all control characters, including tabs and line feeds, so that `text` occupies one line."""
    return escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t")


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 thread" or "1,200 threads"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_message_counts(active_count: int, inactive_count: int) -> str:
    """Return a phrase such as "3 messages" or "3 messages (plus 2 inactive)"."""
    return format_count(active_count, "message") + (
        f" (plus {inactive_count:,} inactive)" if inactive_count else ""
    )


def format_cell(value: Any) -> str:
    """Format a table cell as one escaped line. None is an empty cell."""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else escape_line(str(value))


def format_json(value: Any) -> str:
    """Serialize `value`, which may contain bytes, datetimes and dataclasses, as ASCII JSON."""
    return json.dumps(value, default=_convert_to_json)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def print_line(text: str = "") -> None:
    """Print `text`, escaping control characters and characters that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding))


def print_error(error_message: str) -> None:
    """Print one line to standard error, after any buffered standard output."""
    sys.stdout.flush()
    print(escape_line(f"Error: {error_message}"), file=sys.stderr)


def print_json(value: Any) -> None:
    print(format_json(value))


def print_result(result: Any, summary: str, *, as_json: bool) -> None:
    """Print `result` as JSON if `as_json` is true, and otherwise the one-line `summary`."""
    print_line(format_json(result) if as_json else escape_line(summary))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print aligned columns. Rows are never wrapped or truncated, so ids can be copied and `grep` works."""
    rows = list(rows)
    numeric_columns = {index for row in rows for index, value in enumerate(row) if isinstance(value, int)}
    lines = [list(header), *([format_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for index, (text, width) in enumerate(zip(line, widths, strict=True)):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if index in numeric_columns else text + padding)
        print_line("  ".join(cells).rstrip())


@contextmanager
def show_progress(label: str, *, hidden: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Show a spinner if standard error is a terminal. Yield a callback for the thread and message counts."""
    if hidden or not sys.stderr.isatty():
        yield lambda thread_count, message_count: None
        return
    spinner = Spinner("dots", label)

    def update_counts(thread_count: int, message_count: int) -> None:
        counts = f"{format_count(thread_count, 'thread')}, {format_count(message_count, 'message')}"
        spinner.update(text=f"{label}: {counts}")

    # By default, Rich would redirect standard output to its console, which is standard error.
    with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False):
        yield update_counts
