"""Code shared by the commands: common options, opening the store, confirmation prompts and error exits."""

import functools
import importlib
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated, Any, NoReturn
lazy import asyncio

import typer

from threadstore.cli.output import escape_line, print_error
lazy from threadstore import NotFound, Store, Thread, ThreadInfo, ThreadstoreError

DEFAULT_DATABASE_URL = "threadstore.db"

DatabaseOption = Annotated[
    str,
    typer.Option("--db", envvar="THREADSTORE_URL", metavar="URL", help="A database URL or a SQLite file."),
]
OwnerOption = Annotated[
    str | None, typer.Option("--owner", metavar="OWNER", help="Scope the command to this owner.")
]
ThreadIdArgument = Annotated[str, typer.Argument(metavar="THREAD", help="The thread id.")]
LimitOption = Annotated[
    int, typer.Option("--limit", "-n", metavar="N", help="The maximum number of results.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
StrategyOption = Annotated[
    list[str] | None,
    typer.Option(
        "--strategy",
        metavar="NAME",
        help="evict (the default), summarize, clear, truncate or strip-media. "
        "To apply several in order, separate them with commas or repeat the option.",
    ),
]


def parse_time(text: str) -> datetime:
    """Parse the value of an option. The default zone is UTC, in which the commands print times."""
    try:
        value = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not an ISO 8601 date or time, such as 2027-01-31.") from None
    return value if value.tzinfo else value.replace(tzinfo=UTC)


def join_strategy_names(names: list[str] | None) -> str:
    """Return the values of `--strategy` as the comma-separated string that `named_strategy` takes."""
    return ",".join(names or ["evict"])


def load_format_modules() -> None:
    """Import the modules that THREADSTORE_FORMATS lists, which call `register_format`. Exit if one fails."""
    for entry in filter(str.strip, os.environ.get("THREADSTORE_FORMATS", "").split(",")):
        module_name = entry.strip()
        if module_name.endswith(".py") or module_name.startswith(".") or "/" in module_name:
            exit_with_error(
                f"THREADSTORE_FORMATS contains {module_name!r}, which is not a module name. "
                "The format is my_formats,my_package.formats."
            )
        # A console script does not search the working directory. As the last entry, it shadows no package.
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(module_name)
        except Exception as error:
            exit_with_error(
                f"Cannot import the module {module_name!r} of THREADSTORE_FORMATS: "
                f"{type(error).__name__}: {error}"
            )


def wrap_async_command[**P](function: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Return a synchronous command that runs `function`, and reports expected errors without a traceback."""

    @functools.wraps(function)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        load_format_modules()
        try:
            asyncio.run(function(*args, **kwargs))
        except BrokenPipeError:
            raise  # Typer exits silently on this error, as `| head` requires.
        except (ThreadstoreError, OSError) as error:
            exit_with_error(str(error))

    return run_command


def exit_with_error(*error_messages: str) -> NoReturn:
    """Print each of `error_messages` to standard error, and exit with status 1."""
    for error_message in error_messages:
        print_error(error_message)
    raise typer.Exit(1)


def require_confirmation(prompt: str, assume_yes: bool) -> None:
    """Exit with status 1 unless `assume_yes` is true or the user confirms `prompt`."""
    if assume_yes:
        return
    if threading.current_thread() is threading.main_thread():
        # On Ctrl-C, asyncio's handler would only cancel the task, and the prompt would keep blocking.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(typer.Abort):
        if typer.confirm(escape_line(prompt), err=True):
            return
    exit_with_error("Not confirmed, so nothing was changed. Pass --yes to skip the prompt.")


@asynccontextmanager
async def open_store(database_url: str, owner: str | None, *, create: bool = False) -> AsyncIterator[Store]:
    """Open the store, scoped to `owner` unless that is None."""
    store = Store(database_url, create=create)
    scoped_store = store if owner is None else store.scoped(owner)
    async with store:
        yield scoped_store


async def require_thread(store: Store, thread_id: str) -> tuple[Thread, ThreadInfo]:
    """Return the thread and its info. Raise `NotFound` if it does not exist."""
    thread = store.thread(thread_id)
    info = await thread.info()
    if info is None:
        raise NotFound(
            f"There is no thread {thread_id!r} {describe_owner(store)}. "
            "Run `threadstore threads` to list the threads."
        )
    return thread, info


async def list_owner_stores(store: Store) -> list[Store]:
    """Return `store`, followed by a scoped store for every owner if `store` is unscoped."""
    return [store] if store.owner else [store, *map(store.scoped, await store.owners())]


def describe_owner(store: Store) -> str:
    return f"of owner {store.owner!r}" if store.owner else "without an owner"
