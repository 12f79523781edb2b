"""The `trainonce` command: its verbs, and how errors become exit statuses."""

import atexit
import copy
import functools
import gc
import io
import itertools
import logging
import os
import sys
from typing import Annotated

import typer

import trainonce
from orchestrator.cli.commands import (
    arms,
    campaigns,
    checkpoints,
    clusters,
    control,
    data,
    housekeeping,
    installation,
    moves,
)
from orchestrator.cli.options import rejoin_split_words
from orchestrator.cli.output.text import printable
from orchestrator.errors import BadInputError, ConflictError
from trainonce.errors import TrainonceError
from trainonce.storage import PASSING

_CLUSTER = "TRAINONCE_CLUSTER"
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in (
    installation.demo,
    campaigns.init,
    campaigns.schema,
    campaigns.doctor,
    campaigns.submit,
    arms.status,
    arms.show,
    arms.events,
    arms.logs,
    arms.updates,
    arms.results,
    arms.wait,
    control.cancel,
    control.resume,
    control.amend,
    control.restart,
    control.rollback,
    checkpoints.verify,
    checkpoints.reseal,
    checkpoints.export,
    housekeeping.tag,
    housekeeping.note,
    housekeeping.archive,
    housekeeping.rename,
    housekeeping.delete,
    housekeeping.du,
    housekeeping.clean,
    moves.join,
    moves.move,
    moves.handoff,
    moves.adopt,
    moves.reclaim,
    moves.installation,
    installation.reindex,
    installation.tick,
    installation.serve,
):
    app.command()(verb)
app.command(hidden=True)(clusters.endpoint)
app.add_typer(clusters.app, name="cluster")
app.add_typer(data.app, name="data")
app.add_typer(installation.token_app, name="token")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trainonce {trainonce.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    cluster: Annotated[
        str | None, typer.Option(metavar="NAME", help="Look and act on this cluster alone. `local` is this machine.")
    ] = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train each experiment once, across as many Slurm jobs as it takes.

    Example: trainonce submit campaign.yaml

    Exit status: 0 done, 1 failed, 2 bad input, 3 conflict.
    """
    if cluster:
        before, os.environ[_CLUSTER] = os.environ.get(_CLUSTER), cluster
        context.call_on_close(lambda: os.environ.update({_CLUSTER: before}) if before else os.environ.pop(_CLUSTER))
    if os.environ.get(_CLUSTER):
        words = sys.argv[1:]
        while words and words[0].startswith("-"):
            words = words[2 if words[0] == "--cluster" else 1 :]
        clusters.run_there_if_due(context.invoked_subcommand, words)


def _with_the_cluster_first(words: list[str]) -> list[str]:
    """It is an option of every verb, so people also type it after one."""
    for index, word in enumerate(itertools.takewhile("--".__ne__, words)):
        end = index + (2 if word == "--cluster" else word.startswith("--cluster="))
        if index < end <= len(words):
            return [*words[index:end], *words[:index], *words[end:]]
    return words


@functools.cache
def _with_only(verb: str) -> typer.Typer:
    """Typer would build the options of all the others too."""
    only = copy.copy(app)
    if named := [each for each in app.registered_commands if each.callback and each.callback.__name__ == verb]:
        only.registered_commands, only.registered_groups = named, []
    return only


def main() -> None:
    verb = "".join(sys.argv[1:2])
    # Imports and long lists make many objects, and little garbage. These verbs end before much of it could add up.
    brief = verb in ("status", "show", "submit") and "--watch" not in sys.argv
    gc.set_threshold(1_000_000 if brief else 50_000)
    atexit.register(gc.freeze)  # spares the exit a walk through them all
    logging.basicConfig(format="trainonce: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names and logs in a locale that cannot show them
    rejoin_split_words()
    sys.argv[1:] = _with_the_cluster_first(sys.argv[1:])
    try:
        try:
            _with_only(verb)(prog_name="trainonce")
        finally:
            sys.stdout.flush()  # or a reader that has left would be met only as Python exits
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TrainonceError, OSError) as error:
        passing = isinstance(error, OSError) and error.errno in PASSING
        print(
            printable(f"Storage fails just now: {error}. Try again later." if passing else str(error)), file=sys.stderr
        )
        sys.exit(2 if isinstance(error, BadInputError) else 3 if isinstance(error, ConflictError) else 1)
