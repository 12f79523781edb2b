"""The Slurm scheduler."""

import ipaddress
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.model.observation import JobRef, JobStatus, Phase
from orchestrator.model.records import Joined, Site, Submission
from orchestrator.model.resources import Resources, for_one_task
from orchestrator.processes import describe_status
from orchestrator.schedulers import slurm_join, slurm_replies
from orchestrator.schedulers.base import JobRequest, Placement, RefusedError, SchedulerError, clean_environment

QUERY_TIMEOUT = 30.0
_WITNESSES = 20  # earlier jobs, whose rows show that the accounts are kept
_IN_SECONDS = {"SLURM_TIME_FORMAT": "%s"}  # since the epoch
LOOPBACK = "127.0.0.1"
_TRIES, _TERMINATED = 3, (-signal.SIGTERM, 128 + signal.SIGTERM)  # the second, behind a site's wrapper
_CPUS_PER_TASK = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")
_FOR_NODES = re.compile("Resources|Priority|None|ReqNodeNotAvail|Nodes required")
_PART_OF_THE_JOB = re.compile(r"--exact|--exclusive|--cpus-per-task|-c")


class SlurmScheduler:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._own_cluster: str | None = None

    def within_reach(self) -> bool:
        return self._site.uid == os.getuid()

    def script(self, job: JobRequest) -> str:
        from orchestrator.schedulers import slurm_submit  # submitit is slow to import

        return slurm_submit.write_script(job, job.site.environment, job.site.lease_ttl)

    def submit(self, job: JobRequest) -> Submission:
        from orchestrator.schedulers import slurm_submit

        umask = job.environment.umask if job.environment else None
        environment = clean_environment(job.site, job.environment)
        return slurm_submit.submit(job, job.site.environment, environment, umask, job.site.lease_ttl)

    def observe(self, jobs: Sequence[JobRef]) -> dict[str, JobStatus]:
        found = {}
        for cluster in {job.cluster for job in jobs}:
            found.update(self._observe(cluster, [job for job in jobs if job.cluster == cluster]))
        return found

    def cancel(self, job: JobRef) -> None:
        if job.joined:
            if step := slurm_join.step_ids(self.run).get(job.name):
                self.run("scancel", "--signal=TERM", step)
            return
        # By name, never by id: after a controller's crash the id can belong to another job.
        self.run("scancel", f"--user={os.getuid()}", f"--name={job.name}", *self._on(job.cluster))

    def requeue(self, job_id: str) -> None:
        try:
            self.run("scontrol", "update", f"job={job_id}", "requeue=1")
        except SchedulerError as error:
            raise RefusedError(str(error), temporary="for job" not in str(error)) from None
        try:
            self.run("scontrol", "requeue", job_id)
        except SchedulerError as error:
            if "for job" in str(error):  # how it ends each refusal
                raise RefusedError(str(error)) from None
            raise

    def would_start_in(self, job: JobRequest) -> float | None:
        with suppress(SchedulerError):
            done = self._run_once(("env", "SLURM_TIME_FORMAT=%s", "sbatch", "--test-only"), self.script(job))
            if start := slurm_replies.parse_trial(done.stderr):
                return max(0.0, start - time.time())
        return None

    def put_behind(self, job: JobRef, after: Sequence[str]) -> None:
        dependency = ":".join(("afterany", *after)) if after else ""
        try:
            self.run("scontrol", *self._on(job.cluster), "update", f"job={job.job_id}", f"dependency={dependency}")
        except SchedulerError as error:
            if "denied" in str(error):  # by a site that lets no user change a job
                raise RefusedError(str(error)) from None
            raise

    def is_quiet(self) -> bool:
        reasons = self.run("squeue", "--noheader", "--all", "--states=PENDING", "--format=%r").splitlines()
        if any(map(_FOR_NODES.match, reasons)):
            return False
        return not re.search(r"^PrivateData\s*=.*\bjobs\b", self.run("scontrol", "show", "config"), re.MULTILINE)

    def kept_waiting_by_a_limit(self) -> set[str]:
        return {name for name, job in slurm_replies.read_squeue(self._listing(None), None) if job.at_a_limit}

    def warnings(self, resources: Resources) -> list[str]:
        ignored = sorted(name for name in os.environ if name.startswith("SBATCH_"))
        if not ignored:
            return []
        return [f"{', '.join(ignored)} in your environment will be ignored. Set what you need under `resources`."]

    def placement(self, resources: Resources) -> Placement:
        address = bind = LOOPBACK
        if resources.nodes > 1:
            address = self._own_address()
            bind = socket.gethostbyname(address)
            if bind != address and ipaddress.ip_address(bind).is_loopback:
                bind = ""  # Debian maps a host's own name to loopback, where other nodes cannot get through
        nodes = os.environ.get("SLURM_JOB_NODELIST", "")
        return Placement(
            os.environ["SLURM_JOB_ID"], nodes, os.environ.get("SLURMD_NODENAME", ""), address, bind, shield=True
        )

    def examine_for_join(self, job_id: str, resources: Resources, named: str | None) -> Joined:
        return slurm_join.examine(self.run, job_id, resources, named)

    def on_every_node(self, resources: Resources, command: Sequence[str]) -> list[list[str]]:
        options = [
            f"--nodes={resources.nodes}",
            f"--ntasks={resources.nodes}",
            "--ntasks-per-node=1",
            "--export=ALL",
            "--unbuffered",
            "--overlap",  # lets the user's command start steps of its own
            "--kill-on-bad-exit=1",
            "--wait=0",  # a site's WaitTime would kill the other nodes soon after the first one ends
        ]
        own = [word for each in for_one_task(resources.srun, resources, of_the_job=False) for word in shlex.split(each)]
        if any(_PART_OF_THE_JOB.match(word) for word in own):
            return [["srun", *options, *own, *command]]
        # All that a batch script would have. From 23.11 on, srun takes these variables for a wish to have less.
        counts = {name: os.environ[name] for name in _CPUS_PER_TASK if name in os.environ}
        without, again = [f"--unset={name}" for name in counts], [f"{name}={value}" for name, value in counts.items()]
        return [["env", *without, "srun", *options, "--whole", "--cpu-bind=none", *own, "env", *again, *command]]

    def _listing(self, cluster: str | None) -> str:
        """Of all the user's jobs: asking for an id that Slurm has forgotten is an error."""
        everything = ("--noheader", "--all", "--states=all", f"--user={os.getuid()}")
        return self.run("squeue", *everything, f"--Format={slurm_replies.SQUEUE_FORMAT}", *self._on(cluster))

    def _observe(self, cluster: str | None, jobs: list[JobRef]) -> dict[str, JobStatus]:
        listing = self._listing(cluster)
        known = slurm_replies.parse_squeue(listing, cluster)
        if joined := [job for job in jobs if job.joined]:
            by_id = {status.job_id: status for _, status in slurm_replies.read_squeue(listing, cluster)}
            steps = slurm_join.step_ids(self.run) if any(job.job_id in by_id for job in joined) else {}
            known.update({job.name: slurm_join.status(job, by_id.get(job.job_id), job.name in steps) for job in joined})
        open_jobs = (job for job in jobs if job.job_id and not (job.settled or job.joined))
        if unclear := [job for job in open_jobs if job.name not in known or known[job.name].state == "CANCELLED"]:
            accounts = None
            with suppress(SchedulerError):  # there may be no accounting
                layout = ("--noheader", "--parsable2", "--allocations", f"--format={slurm_replies.SACCT_FORMAT}")
                witnesses = [job for job in jobs if job.job_id and job.settled and not job.joined][:_WITNESSES]
                ids = ",".join(str(job.job_id) for job in (*unclear, *witnesses))
                rows = self.run("sacct", *layout, "--duplicates", f"--jobs={ids}", *self._on(cluster))
                accounts = slurm_replies.parse_sacct(rows, cluster)
            fates = {job.name: slurm_replies.fate(job, known.get(job.name), accounts, os.getuid()) for job in unclear}
            known.update({name: status for name, status in fates.items() if status})
        return {job.token: known.get(job.name, JobStatus(Phase.ABSENT if job.job_id else Phase.UNSEEN)) for job in jobs}

    def _on(self, cluster: str | None) -> list[str]:
        """--clusters works only with accounting, so it is not used for the cluster that we are on."""
        if cluster and self._own_cluster is None:
            named = re.search(r"^ClusterName\s*=\s*(\S+)", self.run("scontrol", "show", "config"), re.MULTILINE)
            self._own_cluster = named[1] if named else ""
        return [f"--clusters={cluster}"] if cluster and cluster != self._own_cluster else []

    def _own_address(self) -> str:
        with suppress(SchedulerError, KeyError):
            node = self.run("scontrol", "show", "node", os.environ["SLURMD_NODENAME"])
            if match := re.search(r"\bNodeAddr=(\S+)", node):
                return match[1]
        return socket.gethostname()

    def run(self, *command: str) -> str:
        # Slurm sends SIGTERM to all the processes of a job that ends, often twice, and that is just when we ask why.
        for _ in range(_TRIES):
            if (done := self._run_once(command)).returncode not in _TERMINATED:
                break
        if done.returncode:
            raise SchedulerError(" ".join(done.stderr.split()) or f"{command[0]} {describe_status(done.returncode)}")
        return done.stdout

    def _run_once(self, command: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                env={**clean_environment(self._site), **(_IN_SECONDS if command[0] == "squeue" else {})},
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=QUERY_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise SchedulerError(f"{command[0]} gave no answer within {QUERY_TIMEOUT:.0f} s") from None
        except OSError as error:
            raise SchedulerError(f"{command[0]} cannot be run: {error.strerror}") from None
