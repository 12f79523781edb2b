"""The verbs for clusters that are reached over SSH, and running a verb on one."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

from orchestrator.cli.output.text import log_text
from orchestrator.sdk.connection import user_name

if TYPE_CHECKING:
    from orchestrator.sdk.fleet.roster import Member

# These work on a host's own files or jobs, so with --cluster they run there as they were typed.
_THERE = ("verify", "data", "token", "join", "reindex", "handoff")


def endpoint() -> None:
    """Take calls from another machine's trainonce, which starts this through ssh."""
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
