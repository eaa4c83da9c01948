"""The `import` and `export` commands."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    OwnerOption,
    YesOption,
    exit_with_error,
    open_store,
    require_confirmation,
)
from threadstore.cli.output import (
    escape_control_characters,
    format_count,
    format_message_counts,
    print_result,
    show_progress,
)
lazy from threadstore import InvalidArgument, Store
lazy from threadstore.transfer import Imported, export_threads
lazy from threadstore.transfer.importer import import_source
lazy from threadstore.transfer.readers import is_sqlite_file


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    MARKDOWN = "markdown"


async def run_import(
    source: Annotated[
        str, typer.Argument(help="A file, zip, directory or database URL, or - for standard input.")
    ],
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    thread_id: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="The thread id for a file of bare messages.")
    ] = None,
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Import messages that are in no known format.")
    ] = False,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Import threads from threadstore, ChatGPT, Claude, Open WebUI, LibreChat, JSON or history tables."""
    if source != "-" and "://" not in source and not os.path.exists(source):
        raise InvalidArgument(f"There is no file {source!r}.")
    async with AsyncExitStack() as stack:

        async def open_target_store() -> Store:
            return await stack.enter_async_context(open_store(database_url, owner, create=True))

        with show_progress("Importing") as update_progress:
            result = await import_source(
                open_target_store,
                owner or "",
                source,
                thread_id=thread_id,
                allow_unknown=allow_unknown,
                progress=update_progress,
            )
    print_result(result, _format_import_summary(result), as_json=as_json)
    if result.conflicts or result.skipped:
        exit_with_error(*result.skip_reasons, *result.reasons)


def _format_import_summary(result: Imported) -> str:
    counts = {
        "extended": result.extended,
        "unchanged": result.unchanged,
        "in conflict": result.conflicts,
        "skipped": result.skipped,
    }
    details = [
        format_count(result.threads, "new thread"),
        *(f"{count:,} {label}" for label, count in counts.items() if count),
    ]
    summary = (
        f"Imported {format_message_counts(result.messages, result.inactive_messages)}: {', '.join(details)}."
    )
    if result.erased:
        summary += f" Erased {format_count(result.erased, 'message')} that a parent thread has erased."
    return summary


async def run_export(
    thread_ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[THREAD]...", help="The ids of the threads to export. Default: all."),
    ] = None,
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. Default: standard output.")
    ] = None,
    export_format: Annotated[
        ExportFormat | None, typer.Option("--format", help="Default: markdown for a .md file, else jsonl.")
    ] = None,
    owner: OwnerOption = None,
    assume_yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Export threads as lossless JSON Lines, or their transcripts as Markdown."""
    if output_path == Path("-"):
        output_path = None
    if export_format is None:
        is_markdown = output_path is not None and output_path.suffix == ".md"
    else:
        is_markdown = export_format is ExportFormat.MARKDOWN
    if output_path is not None and is_sqlite_file(output_path):
        raise InvalidArgument(f"--output {str(output_path)!r} is a database. Export to another file.")
    async with open_store(database_url, owner) as store:
        if output_path is not None and output_path.is_file():
            require_confirmation(f"Replace {str(output_path)!r}?", assume_yes)
        # On a terminal, the spinner would be interleaved with the exported lines.
        hide_progress = output_path is None and sys.stdout.isatty()
        with (
            _open_output(output_path) as file,
            show_progress("Exporting", hidden=hide_progress) as update_progress,
        ):
            result = await export_threads(
                store,
                _EscapingWriter(file),
                threads=thread_ids or None,
                format="markdown" if is_markdown else "jsonl",
                progress=update_progress,
            )
    if output_path is not None:
        message_counts = format_message_counts(result.messages, result.inactive_messages)
        counts = f"{format_count(result.threads, 'thread')}, {message_counts}"
        print_result(result, f"Exported {counts}, to {str(output_path)!r}.", as_json=as_json)


class _EscapingWriter:
    """Escapes control characters, because a file can also reach a terminal, through `cat` or /dev/stdout."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, text: str) -> None:
        # JSON decodes these escapes to the original characters, so the export remains lossless.
        self._file.write(escape_control_characters(text.replace("\r\n", "\n")).encode())


@contextmanager
def _open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Open `path` for writing, or standard output if it is None. A regular file is replaced atomically."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.flush()
    elif not path.parent.is_dir():
        raise InvalidArgument(f"There is no directory {str(path.parent)!r} for --output {str(path)!r}.")
    elif path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
    else:
        # A failed export must not overwrite the previous one.
        path = path.resolve()
        descriptor, temporary_path = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary_path, path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)
