"""The maintenance commands: `fork`, `verify`, `delete` and `prune`."""

import re
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    OwnerOption,
    ThreadIdArgument,
    YesOption,
    describe_owner,
    list_owner_stores,
    open_store,
    require_confirmation,
    require_thread,
)
from threadstore.cli.output import (
    escape_line,
    format_count,
    format_message_counts,
    print_json,
    print_line,
    print_result,
)
lazy from threadstore import InvalidArgument, Store

# There is no `m`: a user who means months would delete everything older than that many minutes.
_AGE_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}


async def fork_thread(
    thread_id: ThreadIdArgument,
    new_id: Annotated[str, typer.Argument(help="The id of the new thread.")],
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    last_message_id: Annotated[
        str | None,
        typer.Option("--at", metavar="MESSAGE_ID", help="The last message to copy, on any branch."),
    ] = None,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a thread into a new thread."""
    async with open_store(database_url, owner) as store:
        await store.thread(thread_id).fork(new_id, last_message_id)
        _, info = await require_thread(store, new_id)
    summary = f"Forked {thread_id!r} to {new_id!r}, with {format_count(info.message_count, 'message')}."
    print_result(info, summary, as_json=as_json)


async def verify_store(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    owner: OwnerOption = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Rebuild derived data. Messages are not modified.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check stored data against its hashes. Covers every owner unless --owner is given."""
    # Verification must not migrate a backup, or a database that older servers still use.
    async with Store(database_url, create=False, upgrade=False) as store:
        report = await (store if owner is None else store.scoped(owner)).verify(repair=repair)
    if as_json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        for problem in report.problems:
            print_line(escape_line(str(problem)))
        message_counts = format_message_counts(report.messages, report.inactive_messages)
        problem_counts = f"{format_count(report.found, 'problem')}, {report.repaired:,} repaired"
        print_line(
            f"Checked {format_count(report.threads, 'thread')}, {message_counts} "
            f"and {format_count(report.checkpoints, 'checkpoint')}: "
            f"{problem_counts if report.found else 'no problems'}."
        )
    if not report.ok:
        raise typer.Exit(1)


async def delete_data(
    thread_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[THREAD]...", help="The ids of the threads to delete.")
    ] = None,
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    message_id: Annotated[
        str | None, typer.Option("--message", metavar="ID", help="Erase only this message, on any branch.")
    ] = None,
    delete_all: Annotated[
        bool, typer.Option("--all", help="Delete all threads and metadata of one owner.")
    ] = False,
    owner: OwnerOption = None,
    assume_yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Permanently delete threads, a message, or an owner's data."""
    thread_ids = list(dict.fromkeys(thread_ids or ()))
    given_ids = format_count(len(thread_ids), "thread id")
    if delete_all and thread_ids:
        raise InvalidArgument(f"--all cannot be used with thread ids, but got {given_ids}.")
    if not delete_all and not thread_ids:
        raise InvalidArgument("Pass the ids of the threads to delete, or --all.")
    if message_id is not None and len(thread_ids) != 1:
        raise InvalidArgument(
            f"--message {message_id!r} requires exactly one thread id, but got {given_ids}."
        )
    async with open_store(database_url, owner) as store:
        if message_id is not None:
            thread = store.thread(thread_ids[0])  # If it was deleted, the erase still reaches its forks.
            target = f"message {message_id!r} of thread {thread.id!r}"
            require_confirmation(f"Permanently erase {target}, including from history and forks?", assume_yes)
            print_result(await thread.erase(message_id), f"Erased {target}.", as_json=as_json)
            return
        if delete_all:
            deleted_count = await _delete_owner_data(store, assume_yes)
        else:
            deleted_count = await _delete_threads(store, thread_ids, assume_yes)
    summary = f"Deleted {format_count(deleted_count, 'thread')}."
    print_result({"threads": deleted_count}, summary, as_json=as_json)


async def _delete_owner_data(store: Store, assume_yes: bool) -> int:
    """Delete all data of the store's owner after confirmation. Return the number of threads deleted."""
    stats = await store.stats()
    message_counts = format_message_counts(stats.messages, stats.inactive_messages)
    counts = f"{format_count(stats.threads, 'thread')}, {message_counts}"
    require_confirmation(f"Permanently delete all data {describe_owner(store)} ({counts})?", assume_yes)
    return await store.delete_all()


async def _delete_threads(store: Store, thread_ids: list[str], assume_yes: bool) -> int:
    """Delete the threads after confirmation, provided that all exist. Return the number deleted."""
    threads = [await require_thread(store, thread_id) for thread_id in thread_ids]
    messages = format_count(sum(info.message_count for _, info in threads), "message")
    quoted_ids = ", ".join(map(repr, thread_ids))
    require_confirmation(
        f"Permanently delete {quoted_ids} ({messages}, and all branches and history)?", assume_yes
    )
    return sum([await thread.delete() for thread, _ in threads])


async def prune_data(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    threads_older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete threads idle for this long, such as 90d.")
    ] = None,
    versions_older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete versions superseded this long ago.")
    ] = None,
    branches_older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete branches inactive for this long.")
    ] = None,
    owner: OwnerOption = None,
    all_owners: Annotated[bool, typer.Option("--all-owners", help="Prune the data of every owner.")] = False,
    assume_yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Permanently delete idle threads, superseded versions and inactive branches."""
    thread_age = _parse_age(threads_older_than, "--threads-older-than")
    version_age = _parse_age(versions_older_than, "--versions-older-than")
    branch_age = _parse_age(branches_older_than, "--branches-older-than")
    targets = []
    if thread_age is not None:
        targets.append(f"threads idle for {threads_older_than}")
    if version_age is not None:
        targets.append(f"versions superseded {versions_older_than} ago")
    if branch_age is not None:
        targets.append(f"branches inactive for {branches_older_than}")
    if not targets:
        raise InvalidArgument(
            "Pass at least one of --threads-older-than, --versions-older-than and --branches-older-than."
        )
    if all_owners and owner is not None:
        raise InvalidArgument(f"--owner {owner!r} cannot be used with --all-owners.")
    async with open_store(database_url, owner) as store:
        scope = "of every owner" if all_owners else describe_owner(store)
        require_confirmation(
            f"From the data {scope}, permanently delete {' and '.join(targets)}?", assume_yes
        )
        owner_stores = await list_owner_stores(store) if all_owners else [store]
        results = [
            await owner_store.prune(thread_age, version_age, branch_age) for owner_store in owner_stores
        ]
    thread_count = sum(result.threads for result in results)
    version_count = sum(result.versions for result in results)
    inactive_count = sum(result.inactive_messages for result in results)
    print_result(
        {"threads": thread_count, "versions": version_count, "inactive_messages": inactive_count},
        f"Deleted {format_count(thread_count, 'thread')}, {format_count(version_count, 'old version')} and "
        f"{format_count(inactive_count, 'inactive message')} from the data {scope}.",
        as_json=as_json,
    )


def _parse_age(text: str | None, option_name: str) -> timedelta | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,7}) ?([shdw])", text.strip())
    if match is None:
        raise InvalidArgument(
            f"{option_name} {text!r} is not an age. Use an integer followed by s, h, d or w, such as 90d."
        )
    amount, unit = match.groups()
    return timedelta(**{_AGE_UNITS[unit]: int(amount)})
