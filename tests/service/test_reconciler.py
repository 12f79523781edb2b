import os
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from support.waiting import until

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.clock import Clock
from orchestrator.model.records import CancelRequest, Submission
from orchestrator.schedulers.local import LocalScheduler
from orchestrator.schemas.bodies import SubmitBody
from orchestrator.service.context import open_context
from orchestrator.service.reconciler import tick
from orchestrator.service.settings import InstallationSettings
from orchestrator.service.submit import submission


class NotingScheduler(LocalScheduler):
    """Takes every job, and runs none."""

    def __init__(self, site, jobs):
        super().__init__(site)
        self._jobs = jobs

    def submit(self, job):
        self._jobs.append(job)
        return Submission(job_id=f"local-{len(self._jobs)}")


def test_an_arm_whose_submitter_died_after_recording_it_is_queued_by_the_next_pass(tmp_path, database_url, monkeypatch):
    jobs, clock = [], mock.Mock(wraps=Clock(), now=lambda: 1e9)
    context = open_context(
        InstallationSettings.load(), "me", clock=clock, schedulers=lambda _, site: NotingScheduler(site, jobs)
    )
    spec = {"campaign": "c", "cluster": "local", "command": "true", "code": None, "arms": {"a": {}}}
    monkeypatch.setattr(submission, "reconcile", mock.Mock(side_effect=KeyboardInterrupt))
    with closing(context.database):
        with pytest.raises(KeyboardInterrupt):
            submission.submit(context, SubmitBody(spec=spec, base_dir=str(tmp_path)))
        assert (jobs, (tmp_path / "runs/c/a").exists()) == ([], False)

        assert [arm.state for arm in tick(context).arms] == ["queued"]

    (allocation,) = ArmDirectory(tmp_path / "runs/c/a").history().allocations
    assert ([allocation.token], allocation.job_id, allocation.intent.time) == (
        [job.token for job in jobs],
        "local-1",
        1e9,
    )


def test_looking_asks_slurm_once_in_an_interval_however_many_look(lab, slurm, monkeypatch):
    calls = lab.folder / "calls"
    lab.write("bin/squeue", f'#!/bin/sh\necho >>{calls}\nexec {shutil.which("squeue")} "$@"\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.project}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("TRAINONCE_POLL_INTERVAL", "1h")
    lab.tally(resources={"sbatch": ["--begin=now+1day"]}, arms={"a": {}, "b": {"seed": 1}})
    lab.submit()
    lab.cli("tick")
    calls.write_text("")

    with lab.service() as service:
        for url in ("", service.url):
            monkeypatch.setenv("TRAINONCE_URL", url)
            for verb in (["status"], ["show", "a"], ["show", "b"], ["events", "a"], ["logs", "a"]):
                lab.cli(*verb)
            lab.cli("wait", "a", "--timeout", "1s", expect=1)
    monkeypatch.delenv("TRAINONCE_URL")
    assert calls.read_text() == ""

    monkeypatch.setenv("TRAINONCE_POLL_INTERVAL", "0.5s")
    lab.cli("status")
    assert calls.read_text() == "\n"


def test_an_arm_at_rest_is_not_opened_until_a_record_or_slurm_has_news(lab, slurm, monkeypatch):
    lab.tally(resources={"sbatch": ["--begin=now+1day"]}, arms={name: {"seed": n} for n, name in enumerate("abd")})
    lab.submit()
    arms = {name: lab.show(name) for name in "abd"}
    opened, history = set(), ArmDirectory.history
    monkeypatch.setattr(
        ArmDirectory, "history", lambda self, **how: opened.add(history(self).spec.name) or history(self, **how)
    )

    def opened_by_a_pass():
        opened.clear()
        lab.cli("tick")
        return opened

    until(lambda: opened_by_a_pass() == {"a"}, "all to rest")  # one is opened to find the way to Slurm
    slurm.run("scancel", arms["b"]["attempts"][0]["allocations"][0]["job_id"])
    directory = ArmDirectory(Path(arms["d"]["directory"]))
    directory.append(directory.history(), CancelRequest(time=0, by="another host", reason="Cancelled."))

    assert {arm["name"]: arm["state"] for arm in lab.json("tick")["arms"]} == {
        "a": "queued",
        "b": "cancelled",
        "d": "cancelled",
    }
