"""`doctor` for the clusters that a campaign file names, or with none for all."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.doctor.findings import CheckResult, problem
from orchestrator.progress import Progress
from orchestrator.schemas.bodies import CampaignBody
from orchestrator.sdk.fleet.project import Project
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.fleet.submitting import Share, on_each_cluster
from orchestrator.spec.parsing.documents import parse_overrides, read_text
from trainonce.errors import TrainonceError


def examine_fleet(
    roster: Roster, file: Path | None, overrides: Sequence[str], probe_within: float | None, progress: Progress
) -> list[CheckResult]:
    here = str(Path.cwd())

    def examine(member: Member, body: CampaignBody) -> list[CheckResult]:
        found = [*map(CheckResult.model_validate, member.station.examine(body, probe_within, progress))]
        return [
            each.model_copy(update={"check": f"{member.name}: {each.check}"}) if member.remote else each
            for each in found
        ]

    if file:
        body = CampaignBody(
            spec=read_text(file), base_dir=str(file.parent), file=str(file), set=[*overrides], set_dir=here
        )

        def of_a_share(share: Share, there: CampaignBody) -> list[CheckResult]:
            return examine(share.member, there)

        return on_each_cluster(roster, body, progress, of_a_share, first=False)
    named = parse_overrides([*overrides], Path()).get("cluster")
    findings, home = list[CheckResult](), roster.settings.home
    for member in [roster.named(named.string("cluster"))] if named else roster.chosen:
        try:
            with member.sending():
                folder = f"{Project(home, folders={home}).send(member, progress)}{home}" if member.remote else here
            body = CampaignBody(spec="", base_dir=folder, set=[*overrides])
            findings += member.ask(lambda _, member=member, body=body: examine(member, body))  # type: ignore[misc]
        except TrainonceError as error:
            findings.append(problem(member.name, str(error), "Mend that, and run this again."))
    return findings
