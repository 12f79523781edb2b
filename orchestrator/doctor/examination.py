"""Runs the checks for each distinct place and request among a campaign's arms, and checks their storage."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.armdir.folders import nearest_existing
from orchestrator.doctor.findings import CheckResult, ok, problem, warning
from orchestrator.doctor.probe import probe
from orchestrator.doctor.slurm import SlurmChecks
from orchestrator.errors import SpecError
from orchestrator.model.arm import Settings
from orchestrator.model.fields import format_size
from orchestrator.model.records import Site
from orchestrator.model.resources import Resources
from orchestrator.mounts import file_system, is_local
from orchestrator.progress import Progress
from orchestrator.schedulers.base import JobRequest, SchedulerError
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.schedulers.slurm import SlurmScheduler
from orchestrator.service.settings import InstallationSettings
from orchestrator.service.submit.command import launch_pitfalls
from orchestrator.spec.arms import expand
from orchestrator.spec.parsing.documents import parse_overrides, read_document
from orchestrator.spec.parsing.layers import Clusters, with_includes
from orchestrator.spec.parsing.nodes import Node, Origin

_SHARED = (
    "nfs",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb",
    "panfs",
    "weka",
    "gluster",
    "afs",
    "dvs",
    "pvfs",
    "sshfs",
    "daos",
)
_TOO_LITTLE, _LITTLE = 10**8, 50 * 10**9


def examine(
    installation: InstallationSettings,
    file: Path | None,
    overrides: Sequence[str],
    probe_within: float | None,
    progress: Progress,
    here: Path | None = None,
    only: Sequence[str] = (),
    cluster: str | None = None,
) -> list[CheckResult]:
    """With no file, for an arm that has only its cluster's defaults. `here` is the folder that it is run in."""
    here = here or Path.cwd()
    bare = Node.wrap({"campaign": "doctor", "command": "true", "arms": {"any": {}}}, Origin("--set", None, here))
    document = read_document(file) if file else bare
    drafts, problems = expand(
        with_includes(document, []),
        parse_overrides(list(overrides), here),
        Clusters.load(installation.home, document.origin.folder, here=cluster),
        only,
    )
    if problems:
        raise SpecError(problems)
    findings = [check_database(installation.database())]
    places: dict[tuple[str, str], dict[str, Settings]] = {}
    for draft in drafts:
        places.setdefault((draft.settings.cluster, draft.settings.root), {})[draft.name] = draft.settings
    merged: dict[tuple[str, str], CheckResult] = {}
    for arms in places.values():
        for finding in _of_a_place(arms, installation, probe_within, progress):
            names = finding.arms or list(arms)
            known = merged.setdefault((finding.check, finding.message), finding.model_copy(update={"arms": []}))
            known.arms += [name for name in names if name not in known.arms]
    for each in merged.values():
        each.arms = [] if len(each.arms) == len(drafts) else each.arms
    return [*findings, *merged.values()]


def _of_a_place(
    arms: dict[str, Settings],
    installation: InstallationSettings,
    probe_within: float | None,
    progress: Progress,
) -> Iterator[CheckResult]:
    first, site = next(iter(arms.values())), installation.site()
    requests: dict[str, tuple[Resources, list[str]]] = {}
    for name, arm in arms.items():
        for resources in (
            *arm.resources.shapes,
            *(arm.resources_of(each) for each in (arm.after, arm.evaluate) if each),
        ):
            requests.setdefault(resources.model_dump_json(), (resources, []))[1].append(name)
        yield from _about(
            [name], (warning("command", note, "Change it in the campaign file.") for note in launch_pitfalls(arm))
        )
    of_root = list(check_root(Path(first.root), for_nodes=first.scheduler == "slurm" and not probe_within))
    yield from of_root
    scheduler = scheduler_for(first.scheduler, site)
    for resources, names in requests.values():
        notes = scheduler.warnings(resources)
        yield from _about(
            names, (warning("scheduler", note, "Change `resources`, unless that is meant.") for note in notes)
        )
    if not isinstance(scheduler, SlurmScheduler):
        yield ok("scheduler", f"The cluster {first.cluster} runs jobs on this machine.")
        return
    try:
        checks = SlurmChecks(scheduler.run)
        yield from checks.of_the_cluster()
        for resources, names in requests.values():
            yield from _about(names, [*checks.of_a_request(resources), _ask_sbatch(scheduler, site, resources)])
    except SchedulerError as error:
        yield problem(
            "scheduler",
            f"Slurm does not answer: {error}.",
            "Run this on a login node, load the site's Slurm module, or use `cluster: local`.",
        )
        return
    if probe_within and not any(each.status == "problem" for each in of_root):
        widest = max(arms.values(), key=lambda each: each.resources.nodes)
        yield from probe(widest, scheduler, site, installation.home, probe_within, progress)


def _about(arms: list[str], findings: Iterable[CheckResult]) -> Iterator[CheckResult]:
    return (finding.model_copy(update={"arms": arms}) for finding in findings)


def _ask_sbatch(slurm: SlurmScheduler, site: Site, resources: Resources) -> CheckResult:
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(scratch, "job.sh")
        script.write_text(
            slurm.script(
                JobRequest("doctor", "doctor", resources, (), ["true"], script.parent, Path("/dev/null"), site)
            )
        )
        try:
            slurm.run("sbatch", "--test-only", str(script))
        except SchedulerError as error:
            fix = (
                "Change `resources`, or leave a directive out with resources.omit. `submit --dry-run` shows the script."
            )
            return problem("sbatch", f"It would refuse the job: {error}.", fix)
    return ok("sbatch", "It would take the job script.")


def is_shared(kind: str) -> bool:
    return kind.removeprefix("fuse.").startswith(_SHARED)


def check_root(root: Path, *, for_nodes: bool) -> Iterator[CheckResult]:
    existing = nearest_existing(root)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        yield problem("root", f"{existing} cannot be written to: {error.strerror}.", "Set `root` to a folder of yours.")
        return
    kind, free = file_system(existing), shutil.disk_usage(existing).free
    if for_nodes and not is_shared(kind):
        yield warning(
            "root",
            f"{root} is on {kind}, which is usually a disk of this host alone.",
            "Set `root` to shared storage, or see whether the nodes have it with --probe.",
        )
    else:
        yield ok("root", f"{root} is on {kind}.")
    said = f"{format_size(free)} are free below {root}, not counting any quota."
    fix = (
        "Free some, or set another `root`. An arm holds three checkpoints at a time, "
        "of about 16 bytes for each parameter."
    )
    yield ok("space", said) if free >= _LITTLE else (warning if free >= _TOO_LITTLE else problem)("space", said, fix)


def check_database(url: str) -> CheckResult:
    if not url.startswith("sqlite:///"):
        return ok("database", "It is PostgreSQL.")
    path = Path(url.removeprefix("sqlite:///"))
    turns = "" if is_local(path) else ", where hosts take turns with it"
    return ok("database", f"SQLite, at {path}, is on {file_system(path)}{turns}.")
