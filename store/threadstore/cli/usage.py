"""The `usage` command."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from threadstore.cli.options import (
    DEFAULT_DATABASE_URL,
    DatabaseOption,
    JsonOption,
    OwnerOption,
    open_store,
    parse_time,
)
from threadstore.cli.output import print_json, print_table

_COUNT_HEADINGS = {
    "call_count": "Calls",
    "input_tokens": "Input tokens",
    "cached_input_tokens": "Cached input",
    "output_tokens": "Output tokens",
    "estimated_input_tokens": "Estimated input",
    "estimated_output_tokens": "Estimated output",
}


async def show_usage(
    database_url: DatabaseOption = DEFAULT_DATABASE_URL,
    group_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="owner, thread, model, day or purpose. Separate several with commas or repeat the option.",
        ),
    ] = None,
    since: Annotated[
        datetime | None,
        typer.Option(parser=parse_time, metavar="TIME", help="Count calls from this date or time, in UTC."),
    ] = None,
    until: Annotated[
        datetime | None,
        typer.Option(parser=parse_time, metavar="TIME", help="Count calls before this date or time."),
    ] = None,
    thread_id: Annotated[
        str | None, typer.Option("--thread", metavar="ID", help="Count only this thread's calls.")
    ] = None,
    owner: OwnerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sum the token usage of model calls. Covers every owner unless --owner is given."""
    groups = list(dict.fromkeys(name.strip() for names in group_by or () for name in names.split(",")))
    async with open_store(database_url, owner) as store:
        totals = await store.get_usage(groups, since, until, thread=thread_id, all_owners=owner is None)
    records = [asdict(total) | {"day": total.day and total.day.isoformat()} for total in totals]
    rows = [{name: record[name] for name in (*_COUNT_HEADINGS, *groups)} for record in records]
    if as_json:
        print_json(rows)
    else:
        print_table(
            [*_COUNT_HEADINGS.values(), *map(str.capitalize, groups)], (list(row.values()) for row in rows)
        )
