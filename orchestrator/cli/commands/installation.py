"""The verbs that run trainonce itself, and those for the service's tokens."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import AsJson
from orchestrator.cli.output.text import print_json, printable
from orchestrator.errors import BadInputError
from orchestrator.sdk.connection import connect, connect_to_fleet, user_name

if TYPE_CHECKING:
    from orchestrator.schemas.views import Pass
    from orchestrator.service.tokens import Tokens


token_app = typer.Typer(
    no_args_is_help=True,
    help="Create, list and revoke the service's named tokens.\n\nExample: trainonce token list",
    rich_markup_mode=None,
)
Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what uses it. Its actions go on record under this.")]


def demo(
    folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An empty folder to work in. By default, a new temporary one.")
    ] = None,
) -> None:
    """Train two arms on this machine, interrupt one, and compare them. Needs the `train` extra.

    It leaves its folder for you to look at, and offers the dashboard.

    Example: trainonce demo
    """
    from orchestrator.cli.commands.demo import run_demo

    run_demo(folder)


def tick(
    install: Annotated[bool, typer.Option("--install", help="Have Slurm run it every 5 minutes, by scrontab.")] = False,
    as_json: AsJson = False,
) -> None:
    """Bring all arms up to date once, mend any broken chain, and send alerts. For cron and scrontab.

    It also moves arms that wait, if another of their clusters would start them much sooner. It prints only that and
    problems, unless on a terminal.

    Example: trainonce tick
    """
    if install:
        from orchestrator.service.cron import install_tick
        from orchestrator.service.settings import InstallationSettings

        settings = InstallationSettings.load()
        print(install_tick(settings.make_home(), settings.site()), file=sys.stderr if as_json else sys.stdout)
        return
    done = connect().tick()
    if as_json:
        print_json(done)
    elif sys.stdout.isatty():  # cron mails whatever is printed
        print(f"Brought {len(done.arms)} active arm{'' if len(done.arms) == 1 else 's'} up to date.")
    for line in () if as_json else done.moves:
        print(printable(line))
    _fail_on(done.problems)


def reindex(
    root: Annotated[
        Path | None,
        typer.Argument(metavar="ROOT", help="The folder that holds CAMPAIGN/ARM. By default, all that you have used."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Rebuild a lost database from the arm directories under a root. Arms that it knows are left alone.

    With no root, a damaged SQLite database is set aside first.

    Example: trainonce reindex /scratch/me/runs
    """
    from orchestrator.cli.output.arms import print_status

    done = connect().reindex(str(root.absolute())) if root else _rebuild()
    if as_json:
        print_json(done)
    elif done.arms:
        print_status(done.arms)
    _fail_on(done.problems)


def _rebuild() -> "Pass":
    from orchestrator.service.reindex import rebuild
    from orchestrator.service.settings import InstallationSettings

    done, damaged = rebuild(InstallationSettings.load(), user_name())
    if damaged:
        print(f"The damaged database is now {damaged}. Start `serve` again, if it runs.", file=sys.stderr)
    return done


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
    from orchestrator.api import app
    from orchestrator.service.settings import InstallationSettings

    given = {name: value for name, value in (("host", host), ("port", port)) if value is not None}
    settings, announce = InstallationSettings.load().model_copy(update=given), partial(print, flush=True)
    if fleet := connect_to_fleet(settings.model_copy(update={"url": None})):  # that may well be its own address
        from orchestrator.sdk.fleet.served import serving

        app.serve(settings, announce, partial(serving, fleet))
    else:
        app.serve(settings, announce)


@token_app.command()
def create(
    name: Name,
    write: Annotated[
        bool, typer.Option("--write", help="Let it change things, and so run any command as the service's user.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it, this once. It may only read, unless --write.

    Example: trainonce token create grafana
    """
    new = _tokens().create(name, user_name(), write=write)
    if as_json:
        print_json(new)
        return
    print(new.token)
    power = "can run any command as the service's user" if write else "can read every arm's settings and logs"
    print(f"Whoever has this token {power}. It is not shown again.", file=sys.stderr)


@token_app.command("list")
def list_all(as_json: AsJson = False) -> None:
    """List the named tokens.

    Example: trainonce token list
    """
    from orchestrator.cli.output.arms import print_tokens

    (print_json if as_json else print_tokens)(_tokens().all())


@token_app.command()
def revoke(name: Name, as_json: AsJson = False) -> None:
    """End a token at once, and sign out the browsers that used it.

    Example: trainonce token revoke grafana
    """
    revoked = _tokens().revoke(name, user_name())
    if as_json:
        print_json(revoked)
    else:
        print(f"{revoked.name} is revoked.")


def _tokens() -> "Tokens":
    """Always those on the database, so that no token can make another."""
    from orchestrator.service.context import open_context
    from orchestrator.service.service import Service
    from orchestrator.service.settings import InstallationSettings

    settings = InstallationSettings.load()
    if settings.url:
        raise BadInputError("Tokens are kept in the service's database. Run this where that is, without TRAINONCE_URL.")
    return Service(open_context(settings, user_name())).tokens
