"""The verbs for clusters that are reached over SSH, and running a verb on one."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import AsJson
from orchestrator.cli.output.text import log_text, print_json
from orchestrator.sdk.connection import user_name

if TYPE_CHECKING:
    from orchestrator.sdk.fleet.enrolment import Enrolment
    from orchestrator.sdk.fleet.roster import Member

# These work on a host's own files or jobs, so with --cluster they run there as they were typed.
_THERE = ("verify", "data", "token", "join", "reindex", "handoff")
app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Set up the clusters that are reached over SSH.\n\nExample: trainonce cluster add newton --ssh newton-login",
)
ClusterName = Annotated[str, typer.Argument(metavar="NAME", help="What campaign files call the cluster.")]


@app.command()
def add(
    name: ClusterName,
    ssh: Annotated[str, typer.Option(metavar="HOST", help="Its login node, as you would name it after `ssh`.")],
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Python there to build on. By default one is searched for.")
    ] = None,
    setup: Annotated[
        list[str] | None,
        typer.Option(metavar="LINE", help="A line for bash there to run before trainonce, such as a `module load`."),
    ] = None,
    root: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder there for arms, by default ~/runs. Quote a ~ or a $.")
    ] = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="The Slurm template of its entry.")] = None,
    as_json: AsJson = False,
) -> None:
    """Install this very trainonce in your home on a cluster, write its entry, and run `doctor` for it.

    Exit 1 if `doctor` finds a problem. The cluster is then added all the same.

    Example: trainonce cluster add newton --ssh newton-login --root '$SCRATCH/runs'
    """
    from orchestrator.cli.output.clusters import print_added
    from orchestrator.cli.output.progress import steps

    with steps() as progress:
        added = _enrolment().add(
            name, ssh, python=python, setup=setup or [], root=root, template=template, progress=progress
        )
    (print_json if as_json else print_added)(added)
    raise typer.Exit(any(each.status == "problem" for each in added.findings))


@app.command()
def upgrade(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="The clusters. By default, all whose trainonce differs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Install this very trainonce on clusters, in place of the one that they have. Their arms go on.

    Example: trainonce cluster upgrade
    """
    from orchestrator.cli.output.clusters import print_upgrades
    from orchestrator.cli.output.progress import steps

    with steps() as progress:
        upgrades = _enrolment().upgrade(names or [], progress)
    (print_json if as_json else print_upgrades)(upgrades)
    raise typer.Exit(any(each.error for each in upgrades))


@app.command("list")
def list_all(as_json: AsJson = False) -> None:
    """Log in to every cluster, waiting for any password or code, and list them. Exit 1 if one cannot be asked.

    Example: trainonce cluster list
    """
    from orchestrator.cli.output.clusters import print_clusters

    clusters = _enrolment().all()
    (print_json if as_json else print_clusters)(clusters)
    raise typer.Exit(any(each.error for each in clusters))


@app.command()
def remove(
    name: ClusterName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Even if arms were last seen under way there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Forget a cluster on this machine. Nothing on the cluster changes.

    Example: trainonce cluster remove newton
    """
    removed = _enrolment().remove(name, anyway=yes)
    if as_json:
        print_json(removed)
    else:
        print(
            f"{name} is forgotten here. Its arms, jobs and installation are as they were, and "
            f"`trainonce cluster add {name} --ssh {removed.host}` shows them again."
        )


def _enrolment() -> "Enrolment":
    from orchestrator.sdk.fleet.enrolment import Enrolment
    from orchestrator.service.settings import InstallationSettings

    return Enrolment(InstallationSettings.load(), user_name())


def endpoint() -> None:
    """Take calls from another machine's trainonce, which starts this through ssh.

    Example: trainonce endpoint
    """
    from orchestrator.sdk.ssh.endpoint import Ask, serve_calls

    def open_station(ask: Ask) -> object:
        from orchestrator.schemas.transfers import Aspirant, Elsewhere
        from orchestrator.sdk.fleet.station import LocalStation
        from orchestrator.service.settings import InstallationSettings

        def ask_elsewhere(aspirants: list[Aspirant]) -> Elsewhere:
            question: list[Any] = [*map(dict, aspirants)]
            return Elsewhere.model_validate(ask(question) or {})

        return LocalStation(InstallationSettings.load(), user_name(), ask_elsewhere)

    serve_calls(open_station)


def run_there_if_due(verb: str | None, words: Sequence[str]) -> None:
    """`words` are the command line's, from the verb on. Ends the command if it has run on another cluster."""
    if "--help" in words or not (verb in _THERE or (verb == "tick" and "--install" in words)):
        return
    from orchestrator.sdk.connection import connect_to_fleet
    from orchestrator.service.settings import InstallationSettings

    settings = InstallationSettings.load()
    fleet = settings.cluster and connect_to_fleet(settings)
    if fleet and fleet.roster.only and fleet.roster.only.remote:
        raise typer.Exit(run_on(fleet.roster.only, words))


def run_on(member: "Member", words: Sequence[str]) -> int:
    def show(line: str, *_: int) -> None:
        stream = sys.stdout if line[0] == "1" else sys.stderr
        print(log_text(line[1:], colours=stream.isatty()), end="", file=stream, flush=True)

    return member.ask(lambda station: station.run(words, show))
