import os
import signal
import subprocess

import psutil
import pytest
from support.lab import TRAINONCE
from support.waiting import until

from orchestrator.model.observation import JobRef
from orchestrator.model.resources import Resources
from orchestrator.schedulers.base import JobRequest
from orchestrator.schedulers.local import LocalScheduler
from orchestrator.service.settings import InstallationSettings


class Queue:
    """Every call makes a new scheduler, so all that it knows it has found again."""

    def __init__(self, folder):
        self.folder = folder
        self.refs = {}

    def submit(self, token, script=None, after=(), **resources):
        script = script or f"echo $CUDA_VISIBLE_DEVICES >{token}.gpus; until [ -e {token}.end ]; do sleep 0.02; done"
        job = JobRequest(
            token,
            token,
            Resources(**resources),
            after,
            ["bash", "-c", script],
            self.folder,
            self.folder / "log",
            InstallationSettings.load().site(),
        )
        self.refs[token] = JobRef(token, token, self._scheduler().submit(job).job_id)
        return self.refs[token].job_id

    def states(self):
        return {token: job.state for token, job in self._scheduler().observe(list(self.refs.values())).items()}

    def cancel(self, token):
        self._scheduler().cancel(self.refs[token])

    def output(self, name):
        path = self.folder / name
        return until(lambda: path.exists() and path.read_text(), name).strip()

    def _scheduler(self):
        return LocalScheduler(InstallationSettings.load().site())


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINONCE_LOCAL_CPUS", "4")
    queue = Queue(tmp_path)
    yield queue
    for token in reversed(queue.refs):
        queue.cancel(token)


def test_jobs_start_in_order_as_room_comes_free_with_nobody_watching(queue):
    for token, cpus in (("a", 2), ("b", 1), ("c", 3), ("d", 1)):
        queue.submit(token, cpus=cpus)
    assert queue.states() == {"a": "RUNNING", "b": "RUNNING", "c": "PENDING", "d": "PENDING"}

    (queue.folder / "a.end").touch()
    queue.output("c.gpus")

    assert queue.states() == {"a": "COMPLETED", "b": "RUNNING", "c": "RUNNING", "d": "PENDING"}


def test_a_job_larger_than_the_machine_runs_alone(queue):
    queue.submit("huge", cpus=64)
    queue.submit("small")
    assert queue.states() == {"huge": "RUNNING", "small": "PENDING"}


def test_running_jobs_get_different_gpus(queue, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    for token, gpus in (("a", 2), ("b", 1), ("c", 1)):
        queue.submit(token, gpus=gpus, cpus=1)
    assert (queue.output("a.gpus"), queue.output("b.gpus"), queue.states()["c"]) == ("4,5", "6", "PENDING")


def test_cancel_ends_the_whole_tree_and_releases_what_waited_for_it(queue):
    first = queue.submit("a", "setsid -f sh -c 'echo $$ >orphan; exec sleep 600'; exec sleep 600")
    queue.submit("b", "exit 3", after=[first])
    orphan = psutil.Process(int(queue.output("orphan")))
    assert queue.states()["b"] == "PENDING"

    queue.cancel("a")

    until(lambda: queue.states() == {"a": "CANCELLED", "b": "FAILED"}, "both to end")
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_a_job_whose_runner_died_has_failed_like_a_node(queue):
    queue.submit("a", "echo $PPID $$ >pids; exec sleep 600")
    for pid in queue.output("pids").split():
        os.kill(int(pid), signal.SIGKILL)
    until(lambda: queue.states() == {"a": "NODE_FAIL"}, "the loss to be noticed")


@pytest.mark.slow
def test_a_job_is_ended_at_its_limit_in_whole_minutes(queue):
    queue.submit("a", "exec sleep 600", time="5s")
    until(lambda: queue.states() == {"a": "TIMEOUT"}, "the limit")


def test_an_arm_survives_the_end_of_the_terminal_that_submitted_it(lab):
    lab.tally(total=3)
    lab.plant("pause-2")
    script = '"$@" && kill -KILL 0'
    assert (
        subprocess.run(
            ["bash", "-c", script, "bash", *TRAINONCE, "submit", lab.file], start_new_session=True
        ).returncode
        == -9
    )
    lab.lift("pause-2")
    lab.wait()
    assert lab.trained() == [1, 2, 3]
