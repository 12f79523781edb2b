"""The clusters that are reached over SSH."""

import sys
from collections.abc import Sequence

from orchestrator.cli.output.plan import print_findings
from orchestrator.cli.output.text import print_table, printable
from orchestrator.clock import format_age
from orchestrator.sdk.fleet.enrolment import SETUP_FILE, AddedCluster, ClusterUpgrade, ListedCluster
from orchestrator.sdk.ssh.release import release

_NONE = "No cluster has `ssh`. Add one with `trainonce cluster add NAME --ssh HOST`."


def print_added(added: AddedCluster) -> None:
    name = added.cluster.name
    print_findings(added.findings)
    lines = (
        f"\n{name} has trainonce {release()}, and an entry in {added.file}.",
        f"Modules and variables for trainonce itself go in {SETUP_FILE} there.",
        "A script's own environment is activated by `setup`, in that entry or in the campaign file. The built-in "
        "trainer needs one with torch and DeepSpeed.",
        "Next:",
        f"  trainonce doctor --set cluster={name} --probe",
        f"  trainonce submit campaign.yaml --set cluster={name}",
    )
    print(printable("\n".join(lines)))


def print_clusters(clusters: Sequence[ListedCluster]) -> None:
    if not clusters:
        print(_NONE)
        return
    rows = ((each.name, each.host, each.release, each.arms, _state_of(each)) for each in clusters)
    print_table(("CLUSTER", "HOST", "RELEASE", "ARMS", "STATE"), rows)


def print_upgrades(upgrades: Sequence[ClusterUpgrade]) -> None:
    if not upgrades:
        print(_NONE)
    for each in upgrades:
        if each.error:
            print(printable(each.error), file=sys.stderr)
        elif each.outcome == "current":
            print(f"{each.name} already has {each.release}.")
        else:
            before = f", in place of {each.before}" if each.before not in (None, each.release) else ""
            print(printable(f"{each.name} now has {each.release}{before}."))


def _state_of(cluster: ListedCluster) -> str:
    if cluster.differs:
        return f"This is {release()}. Run `trainonce cluster upgrade {cluster.name}`."
    if cluster.error:
        seen = f"It was last seen {format_age(cluster.seen_at)} ago." if cluster.seen_at else "It was never seen."
        return f"{cluster.error} {seen}"
    return "ok"
