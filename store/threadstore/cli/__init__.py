"""The `threadstore` command.

The command modules import the library lazily, so that `--help` and usage errors do not load it.
"""

import gc

import typer

from threadstore.cli import db, maintenance, query, replay, serve, show, transfer, usage
from threadstore.cli.options import wrap_async_command

app = typer.Typer(
    name="threadstore",
    help="Store every message of a conversation, and give the model a view that fits its token budget.",
    no_args_is_help=True,
    add_completion=False,
    # The local variables in a traceback would expose passwords and message text.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command("replay")(wrap_async_command(replay.replay_conversations))
app.command("threads")(wrap_async_command(query.list_threads))
app.command("show")(wrap_async_command(show.show_thread))
app.command("search")(wrap_async_command(query.search_messages))
app.command("log")(wrap_async_command(query.list_revisions))
app.command("stats")(wrap_async_command(query.show_stats))
app.command("usage")(wrap_async_command(usage.show_usage))
app.command("fork")(wrap_async_command(maintenance.fork_thread))
app.command("import")(wrap_async_command(transfer.run_import))
app.command("export")(wrap_async_command(transfer.run_export))
app.command("verify")(wrap_async_command(maintenance.verify_store))
app.command("delete")(wrap_async_command(maintenance.delete_data))
app.command("prune")(wrap_async_command(maintenance.prune_data))
app.command("serve")(serve.run_server)  # Uvicorn runs its own event loop.
app.add_typer(db.app, name="db")


def main() -> None:
    try:
        app()
    finally:
        gc.freeze()  # The garbage collection at exit would take a sixth of a short command's time.
