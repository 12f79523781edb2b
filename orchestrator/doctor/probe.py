"""`doctor --probe`: a short job that finds out what only the nodes can tell."""

import json
import re
import secrets
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.armdir.folders import hide_from_git
from orchestrator.doctor.findings import CheckResult, ok, problem, warning
from orchestrator.doctor.on_node import ROUNDS
from orchestrator.model.arm import Settings
from orchestrator.model.observation import STUCK, JobRef, JobStatus
from orchestrator.model.records import Site
from orchestrator.progress import Progress
from orchestrator.schedulers.base import JobRequest, RefusedError, Scheduler, SchedulerError
from orchestrator.service.cron import OFFER, note_probe
from trainonce.storage import Storage

_TIME = 300.0
# Plain sh, since our Python may be what the node lacks.
_ON_A_NODE = """
test -e "$0/site.json" || { echo "probe $SLURM_PROCID blind $SLURMD_NODENAME"; exit 0; }
"$1" -P -m orchestrator.doctor.on_node "$0" "$2" || echo "probe $SLURM_PROCID python $SLURMD_NODENAME"
"""


def probe(
    settings: Settings, scheduler: Scheduler, site: Site, home: Path, timeout: float, progress: Progress
) -> Iterator[CheckResult]:
    token, storage = secrets.token_hex(8), Storage()
    hide_from_git(Path(settings.root, ".trainonce"))
    folder, nodes = Path(settings.root, ".trainonce", f"probe-{token}"), settings.resources.nodes
    resources = settings.resources.shapes[0].model_copy(
        update={"nodes": min(nodes, 2), "time": _TIME, "time_min": None}
    )
    (command,) = scheduler.on_every_node(
        resources, ["sh", "-c", _ON_A_NODE, str(folder), site.python, str(resources.nodes)]
    )
    command.remove("--unbuffered")  # it lets the nodes' lines run into each other
    job = JobRequest(f"probe.{token}", token, resources, (), command, folder, folder / "log", site)
    ref = JobRef(token, job.name)
    folder.mkdir()
    try:
        storage.replace(folder / "site.json", site.model_dump(mode="json"))
        child = JobRequest(f"probe-child.{token}", token, resources, (), ["true"], folder, folder / "child", site)
        storage.write_text(folder / "job.sh", scheduler.script(child))
        submission = scheduler.submit(job)
        ref = JobRef(token, job.name, submission.job_id, submission.cluster)
        status = _wait(scheduler, ref, job, timeout, progress)
        if status and STUCK.search(status.reason or ""):
            yield problem("probe", f"Job {ref.job_id} would wait for ever: {status.reason}.", "Change `resources`.")
        elif status and status.alive:
            yield warning(
                "probe",
                f"Job {ref.job_id} did not run in time ({status.reason or status.state}).",
                "Give it longer with --timeout, or a quicker queue with --set resources.partition=NAME.",
            )
        else:
            yield from _judge(_read(job), status, resources.nodes, settings, site, home)
    except (RefusedError, SchedulerError) as error:
        yield problem("probe", f"Its job was not queued: {error}.", "Mend what is named above first.")
    finally:
        for name in (job.name, f"probe-child.{token}"):
            with suppress(SchedulerError):
                scheduler.cancel(JobRef(token, name, cluster=ref.cluster))
        storage.remove(folder)


def _wait(scheduler: Scheduler, ref: JobRef, job: JobRequest, timeout: float, progress: Progress) -> JobStatus | None:
    """None once every node has reported. Slurm is asked at doubling intervals."""
    began, ask_after, status = time.monotonic(), 1.0, None
    while len(_reports(_read(job))) < job.resources.nodes:
        if (waited := time.monotonic() - began) >= min(ask_after, timeout):
            ask_after += min(ask_after, 60.0)
            status = scheduler.observe([ref])[ref.token]
            progress(f"Waiting for the probe, job {ref.job_id} ({status.reason or status.state})", 0, 0)
            if status.over or waited >= timeout or STUCK.search(status.reason or ""):
                return status
        time.sleep(0.1)
    return None


def _judge(
    log: str, status: JobStatus | None, nodes: int, settings: Settings, site: Site, home: Path
) -> Iterator[CheckResult]:
    reports = _reports(log)
    last = next((line for line in reversed(log.splitlines()) if line.strip() and not line.startswith("probe ")), "")
    lacking = {what: [text.split()[-1] for text in reports if text.startswith(what)] for what in ("blind", "python")}
    if lacking["blind"] or not log:
        who = ", ".join(lacking["blind"]) or f"The job ended as {status and status.state} with no log: its node"
        yield problem(
            "nodes see root", f"{who} cannot see {settings.root}.", "Set `root` to storage that all nodes share."
        )
        return
    yield ok("nodes see root", f"{settings.root} is there.")
    if lacking["python"]:
        yield problem(
            "nodes see Python",
            f"{', '.join(lacking['python'])} cannot run {site.python}: {last}",
            "Install trainonce into an environment on shared storage, made with a Python that the nodes have.",
        )
        return
    if len(reports) < nodes:
        yield problem("probe", f"Its step did not run on every node: {last}", "Check resources.srun.")
        return
    yield ok("nodes see Python", f"{shlex.quote(site.python)} runs there.")
    results = [json.loads(text) for text in reports]
    yield _judge_storage(results, site.lease_ttl)
    refusal = next((each["refusal"] for each in results if each.get("refusal")), None)
    note_probe(home, settings.cluster, site, refusal, settings.resources.account)
    yield (
        warning("jobs submit jobs", f"A job may not submit a job: {refusal}", OFFER)
        if refusal
        else ok("jobs submit jobs", "A job may queue its successor.")
    )


def _judge_storage(results: list[dict[str, Any]], ttl: float) -> CheckResult:
    check, fix = (
        "create and rename",
        "Set `root` to a POSIX file system such as Lustre, GPFS or NFS. A mounted object store will not do.",
    )
    if error := next((each["error"] for each in results if "error" in each), None):
        return problem(check, f"Exclusive create, link or rename fails there: {error}.", fix)
    if sorted(number for each in results for number in each["won"]) != list(range(ROUNDS)):
        return problem(check, "Two nodes both created the same file, so two jobs could train one arm.", fix)
    if any(each["lag"] is None for each in results):
        return problem(
            check,
            f"What one node renamed, another did not see within {ttl:g} s.",
            "Raise TRAINONCE_LEASE_TTL, or set another `root`.",
        )
    if len(results) == 1:
        return ok(check, "They work on one node. To try them across two, add --set resources.nodes=2.")
    return ok(
        check, f"They work across two nodes, and a rename showed within {max(each['lag'] for each in results):.1f} s."
    )


def _read(job: JobRequest) -> str:
    return job.log.read_text(errors="replace") if job.log.exists() else ""


def _reports(log: str) -> list[str]:
    return re.findall(r"^probe \d+ (.*)\n", log, re.MULTILINE)
