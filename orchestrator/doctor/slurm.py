"""Checks of Slurm itself, and of whether it would ever start an arm's jobs."""

import getpass
import math
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress

from orchestrator.doctor.findings import CheckResult, ok, problem, warning
from orchestrator.model.fields import format_duration, format_memory, parse_slurm_time
from orchestrator.model.resources import Resources
from orchestrator.schedulers.base import SchedulerError
from orchestrator.service.submit.plan import describe_resources

Run = Callable[..., str]
OLDEST, NEWEST = (22, 5), (25, 11)


class SlurmChecks:
    def __init__(self, run: Run) -> None:
        """Raises SchedulerError if there is no controller to ask."""
        self._run = run
        self._config = dict(re.findall(r"^(\w+)\s*= (.*)$", run("scontrol", "show", "config"), re.MULTILINE))
        self._accounts = "slurmdbd" in self._config.get("AccountingStorageType", "")

    def of_the_cluster(self) -> Iterator[CheckResult]:
        version = self._config.get("SLURM_VERSION", "unknown")
        if OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
            yield ok("version", f"Slurm {version}.")
        else:
            yield warning(
                "version",
                f"Slurm {version} is outside 22.05 to 25.11, whose replies we know.",
                "Try --probe and `submit --rehearse` before a long run.",
            )
        fix = (
            f"Slurm forgets a job after {self._config.get('MinJobAge', '300 sec')}, "
            "so keep `trainonce serve` or `tick` running to learn why one died without a word."
        )
        if not self._accounts:
            yield warning("accounting", "There is no accounting.", fix)
            return
        try:
            self._run("sacct", "--noheader", "--allocations", "--starttime=now", "--format=JobID")
        except SchedulerError as error:
            self._accounts = False
            yield warning("accounting", f"sacct does not answer: {error}.", fix)
        else:
            yield ok("accounting", "sacct answers.")

    def of_a_request(self, resources: Resources) -> Iterator[CheckResult]:
        lines = self._run("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
        partitions = {
            each["PartitionName"]: each
            for line in lines
            if "PartitionName" in (each := dict(re.findall(r"(\w+)=(\S*)", line)))
        }
        named = _option(resources, "partition", "p")
        wanted = (
            named.split(",") if named else [name for name, each in partitions.items() if each.get("Default") == "YES"]
        )
        if not wanted or not partitions.keys() >= set(wanted):
            what = f"There is no partition {named}." if named else "No partition is named, and none is the default."
            yield problem("partition", what, f"Set resources.partition to one of {', '.join(partitions)}.")
            return
        # Of several, any one will do.
        options = [
            [*self._of_a_partition(partitions[name], resources), *self._of_the_account(partitions[name], resources)]
            for name in wanted
        ]
        yield from min(options, key=lambda findings: sum(finding.status == "problem" for finding in findings))

    def _of_a_partition(self, partition: dict[str, str], resources: Resources) -> Iterator[CheckResult]:
        name = partition["PartitionName"]
        if partition.get("State", "UP") != "UP":
            yield problem(
                "partition",
                f"The partition {name} is {partition['State']}.",
                "Wait for it, or set another resources.partition.",
            )
        least, most = (
            int(partition[key]) if partition.get(key, "").isdigit() else None for key in ("MinNodes", "MaxNodes")
        )
        if not (least or 0) <= resources.nodes <= (most or math.inf):
            yield problem(
                "nodes",
                f"The partition {name} has MinNodes={least} and MaxNodes={most or 'UNLIMITED'}, "
                f"so one of {resources.nodes} would wait for ever.",
                "Set another resources.nodes or resources.partition.",
            )
        yield self._of_the_nodes(name, resources)
        limit = parse_slurm_time(partition.get("MaxTime", ""))
        if too_long := _too_long(resources, limit, f"the partition {name}"):
            yield too_long
        elif (
            resources.time is None
            and (usual := parse_slurm_time(partition.get("DefaultTime", "")))
            and usual < (limit or math.inf)
        ):
            yield warning(
                "time",
                f"With no resources.time, jobs get {format_duration(usual)}.",
                f"Set it, up to {format_duration(limit or math.inf)}.",
            )
        else:
            yield ok(
                "time", f"The partition {name} allows {format_duration(limit) if limit else 'jobs of any length'}."
            )
        if (
            partition.get("PreemptMode", "OFF") != "OFF"
            and partition.get("GraceTime") == "0"
            and self._outranked(partition)
        ):
            yield warning(
                "preemption",
                f"Jobs in {name} can be preempted with no grace time.",
                "Set checkpoints.every to what you can afford to train again.",
            )

    def _outranked(self, partition: dict[str, str]) -> bool:
        tiers = re.findall(r"PriorityTier=(\d+)", self._run("scontrol", "--all", "--oneliner", "show", "partition"))
        return "qos" in self._config.get("PreemptType", "") or max(map(int, tiers), default=0) > int(
            partition.get("PriorityTier", 0)
        )

    def _of_the_nodes(self, partition: str, resources: Resources) -> CheckResult:
        listing = self._run("sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N|%c|%m|%G")
        nodes = {
            row[0]: (int(row[1]), int(row[2]), _gpus(row[3], resources.gpu_type))
            for line in listing.splitlines()
            if len(row := line.split("|")) == 4 and (row[1] + row[2]).isdigit()
        }
        needs = (resources.cpus_per_node, resources.memory or 0, resources.gpus)
        fitting = sum(all(need <= have for need, have in zip(needs, node, strict=True)) for node in nodes.values())
        if fitting >= resources.nodes:
            return ok("nodes", f"{fitting} nodes of {partition} are large enough.")
        cpus, memory, gpus = (max((node[index] for node in nodes.values()), default=0) for index in range(3))
        return problem(
            "nodes",
            f"{fitting} of the {len(nodes)} nodes in {partition} are large enough for {describe_resources(resources)}.",
            (
                f"Ask for no more than they have: {cpus} CPUs, "
                f"{format_memory(memory)} and {gpus} {resources.gpu_type or ''} GPUs."
            ).replace("  ", " "),
        )

    def _of_the_account(self, partition: dict[str, str], resources: Resources) -> Iterator[CheckResult]:
        account, qos = _option(resources, "account", "A"), _option(resources, "qos", "q")
        with suppress(SchedulerError):
            usual = (
                self._table("user", getpass.getuser(), "format=DefaultAccount")
                if self._accounts and not account
                else []
            )
            account = account or next((row[0] for row in usual), None)
        for key, word, value in (("Accounts", "account", account), ("Qos", "qos", qos)):
            allowed, denied = (partition.get(side + key, "").split(",") for side in ("Allow", "Deny"))
            if value and (value in denied or not {"", "ALL", value} & set(allowed)):
                yield problem(
                    word,
                    f"The partition {partition['PartitionName']} does not take the {word} {value}.",
                    f"Set another resources.{word} or resources.partition.",
                )
        if self._accounts:
            with suppress(SchedulerError):  # a site may hide these tables
                yield from self._of_the_limits(partition, resources, account, qos)

    def _of_the_limits(
        self, partition: dict[str, str], resources: Resources, account: str | None, qos: str | None
    ) -> Iterator[CheckResult]:
        user, cluster = getpass.getuser(), f"cluster={self._config.get('ClusterName')}"
        mine = self._table(
            "associations", f"user={user}", cluster, "format=Account,Partition,QOS,DefaultQOS,MaxWall,MaxSubmit"
        )
        rows = [row for row in mine if row[0] == (account or "").lower() and row[1] in ("", partition["PartitionName"])]
        if not rows:
            enforced = self._config.get("AccountingStorageEnforce", "none") != "none"
            if account or enforced:
                yield (problem if enforced else warning)(
                    "account",
                    f"{user} has no account {account or 'by default'} here.",
                    "Set resources.account to one of yours: "
                    f"{', '.join(dict.fromkeys(row[0] for row in mine)) or 'ask for one'}.",
                )
            return
        _, _, allowed, usual, wall, submit = max(rows, key=lambda row: row[1])
        if qos and allowed and qos not in allowed.split(","):
            yield problem(
                "qos", f"The account {account} does not have the QoS {qos}.", f"Set resources.qos to one of {allowed}."
            )
            return
        limits = {row[0]: row[1:] for row in self._table("qos", "format=Name,MaxWall,MaxSubmitPU")}
        # The first that sets a limit decides it.
        order = [
            (f"the QoS {name}", *limits[name])
            for name in (partition.get("QoS"), qos or usual or "normal")
            if name in limits
        ]
        order.append((f"the account {account}", wall, submit))
        findings = [
            _too_long(resources, parse_slurm_time(wall), who)
            for who, wall, _ in [each for each in order if each[1]][:1]
        ]
        for who, _, most in [each for each in order if each[2].isdigit()][:1]:
            if int(most) < 2:
                findings.append(
                    warning(
                        "limits",
                        f"There is no room for a standby: {who} allows {most} job in the queue.",
                        "Keep `trainonce serve` or `tick` running, to queue each next job.",
                    )
                )
        yield from [*filter(None, findings)] or [ok("account", f"The account {account} allows this.")]

    def _table(self, *what: str) -> list[list[str]]:
        return [
            line.split("|")
            for line in self._run("sacctmgr", "--noheader", "--parsable2", "show", *what).splitlines()
            if line
        ]


def _too_long(resources: Resources, limit: float | None, whose: str) -> CheckResult | None:
    if limit is None or (resources.time_min or resources.time or 0) <= limit:
        return None
    message = (
        f"A job of {format_duration(resources.time or 0)} would wait for ever or be refused: "
        f"{whose} allows {format_duration(limit)}."
    )
    return problem(
        "time", message, f"Set resources.time to {format_duration(limit)}. The arm takes as many jobs as it needs."
    )


def _option(resources: Resources, name: str, short: str) -> str | None:
    """One in `sbatch` beats the key."""
    words = " ".join(word for option in resources.sbatch for word in shlex.split(option))
    given: list[str] = re.findall(rf"(?:^| )(?:--{name}[= ]|-{short} ?)(\S+)", words)
    return given[-1] if given else None if f"--{name}" in resources.omit else getattr(resources, name)


def _gpus(gres: str, kind: str | None) -> int:
    found = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)
    return sum(int(count) for each, count in found if kind in (None, each))
