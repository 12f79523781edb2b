"""The verbs that run trainonce itself."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.common import AsJson, connect, print_json
from orchestrator.cli.text import printable


def demo(
    folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An empty folder to work in. By default, a new temporary one.")
    ] = None,
) -> None:
    """Train two arms on this machine, interrupt one, and compare them. Needs the `train` extra.

    It leaves its folder for you to look at, and offers the dashboard.

    Example: trainonce demo
    """
    from orchestrator.cli.demo import run_demo

    run_demo(folder)


def tick(as_json: AsJson = False) -> None:
    """Bring all arms up to date once, mend any broken chain, and send alerts. For cron and scrontab.

    It prints only problems, unless on a terminal.

    Example: trainonce tick
    """
    done = connect().tick()
    if as_json:
        print_json(done)
    elif sys.stdout.isatty():  # cron mails whatever is printed
        print(f"Brought {len(done.arms)} active arm{'' if len(done.arms) == 1 else 's'} up to date.")
    _fail_on(done.problems)


def reindex(
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="The folder that holds CAMPAIGN/ARM.")],
    as_json: AsJson = False,
) -> None:
    """Rebuild a lost database from the arm directories under a root. Arms that it knows are left alone.

    Example: trainonce reindex /scratch/me/runs
    """
    from orchestrator.cli.render import print_status

    done = connect().reindex(str(root.absolute()))
    if as_json:
        print_json(done)
    elif done.arms:
        print_status(done.arms)
    _fail_on(done.problems)


def _fail_on(problems: list[str]) -> None:
    if problems:
        print(printable("\n".join(problems)), file=sys.stderr)
        raise typer.Exit(1)


def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on. By default, 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 8642; 0 picks a free one.")] = None,
) -> None:
    """Run the dashboard, the REST API, the reconciler and the alerts.

    Example: trainonce serve --port 8642
    """
    from orchestrator.api import server
    from orchestrator.service.settings import Settings

    given = {name: value for name, value in (("host", host), ("port", port)) if value is not None}
    server.serve(Settings.load().model_copy(update=given), lambda line: print(line, flush=True))
