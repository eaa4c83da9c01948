"""The read-only commands: `threads`, `search`, `log` and `stats`."""

from dataclasses import asdict, astuple
from datetime import datetime
from typing import Annotated, Any

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    LimitOption,
    OwnerOption,
    ThreadIdArgument,
    exit_with_error,
    list_owner_stores,
    open_store,
    parse_time,
    require_thread,
)
from threadstore.cli.output import (
    escape_line,
    format_cell,
    print_json,
    print_line,
    print_table,
)
from threadstore.cli.show import serialize_message
lazy from threadstore import role_of


async def list_threads(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    limit: LimitOption = 50,
    cursor: Annotated[str | None, typer.Option(help="The cursor printed with the previous page.")] = None,
    title: Annotated[str | None, typer.Option(help="List only threads whose title contains this.")] = None,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """List threads, most recently updated first."""
    async with open_store(database_url, owner) as store:
        page = await store.threads(limit=limit, cursor=cursor, title=title)
    if as_json:
        print_json({"items": page.items, "next": page.next})
    elif page.items:
        print_table(
            ("Updated (UTC)", "Messages", "Tokens", "Thread", "Title"),
            ((info.updated_at, info.message_count, info.tokens, info.id, info.title) for info in page),
        )
        if page.next:
            print_line(f"\nFor more, add --cursor {page.next}")
    elif owner or title:
        print_line("No threads.")
    else:
        print_line("No threads without an owner. `threadstore stats` lists owners.")


async def search_messages(
    query: Annotated[list[str], typer.Argument(help='Words or a question. Use "quotes" for a phrase.')],
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    thread_id: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="Search only this thread.")
    ] = None,
    role: Annotated[
        str | None,
        typer.Option("--role", metavar="ROLE", help="Only system, user, assistant or tool messages."),
    ] = None,
    tool: Annotated[
        str | None, typer.Option("--tool", metavar="NAME", help="Only calls and results of this tool.")
    ] = None,
    since: Annotated[
        datetime | None,
        typer.Option(parser=parse_time, metavar="TIME", help="Only from this ISO 8601 time on."),
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="Only before this time.")
    ] = None,
    include_branches: Annotated[
        bool, typer.Option("--include-branches", help="Search inactive branches too.")
    ] = False,
    all_owners: Annotated[bool, typer.Option("--all-owners", help="Search every owner's threads.")] = False,
    limit: LimitOption = 10,
    offset: Annotated[int, typer.Option(metavar="N", help="The number of hits to skip.")] = 0,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search messages and titles, best match first."""
    if all_owners and (owner is not None or thread_id is not None):
        exit_with_error("--all-owners cannot be combined with --owner or --thread.")
    options: dict[str, Any] = {"role": role, "tool": tool, "since": since, "until": until}
    options |= {"limit": limit, "offset": offset, "include_branches": include_branches}
    async with open_store(database_url, owner) as store:
        if thread_id is None:
            hits = await store.search(" ".join(query), all_owners=all_owners, **options)
        else:
            thread, _ = await require_thread(store, thread_id)
            hits = await thread.search(" ".join(query), **options)
    if as_json:
        print_json(
            [
                {
                    "owner": hit.owner,
                    "thread": hit.thread,
                    "score": hit.score,
                    "snippet": hit.snippet,
                    "is_active": hit.is_active,
                    "is_title": hit.is_title,
                    "message": serialize_message(hit.message),
                }
                for hit in hits
            ]
        )
        return
    for hit in hits:
        header = [hit.thread, role_of(hit.message.data), hit.message.created_at, hit.message.id]
        if all_owners:
            header.insert(0, hit.owner or "(none)")
        if hit.is_title:
            header.append("title")
        if not hit.is_active:
            header.append("inactive")
        print_line(f"{'  '.join(map(format_cell, header))}\n    {escape_line(hit.snippet)}")
    if not hits:
        print_line("No message matches.")


async def list_revisions(
    thread_id: ThreadIdArgument,
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    limit: LimitOption = 50,
    before: Annotated[
        int | None, typer.Option(metavar="REVISION", help="List only revisions before this one.")
    ] = None,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """List a thread's revisions, newest first."""
    async with open_store(database_url, owner) as store:
        thread, _ = await require_thread(store, thread_id)
        revisions = await thread.log(limit, before)
    if as_json:
        print_json(revisions)
        return
    header = ("Revision", "Time (UTC)", "Inserted", "Updated", "Moved", "Deleted", "Erased", "Deactivated")
    print_table(header, map(astuple, revisions))
    if len(revisions) == limit and revisions[-1].revision > 1:
        print_line(f"\nFor more, add --before {revisions[-1].revision}")


async def show_stats(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count threads, messages, tokens and branches. Covers every owner unless --owner is given."""
    async with open_store(database_url, owner) as store:
        counts_by_owner = {
            owner_store.owner: asdict(await owner_store.stats())
            for owner_store in await list_owner_stores(store)
        }
    totals = {
        name: sum(counts[name] for counts in counts_by_owner.values())
        for name in counts_by_owner[store.owner]
    }
    if as_json:
        print_json({**totals, "owners": counts_by_owner})
        return
    rows = [(*counts.values(), owner_name or "(none)") for owner_name, counts in counts_by_owner.items()]
    if len(rows) > 1:
        rows.append((*totals.values(), "(total)"))
    print_table([*(name.replace("_", " ").capitalize() for name in totals), "Owner"], rows)
