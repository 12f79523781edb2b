import threading
from unittest import mock

import pytest

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.job.monitors.scheduler import SchedulerMonitor
from orchestrator.model.arm import ArmSpec
from orchestrator.model.observation import JobStatus, Phase
from orchestrator.model.records import ArmRecord, Intent, Outcome, Site, Start
from orchestrator.model.resources import Resources
from orchestrator.schedulers.base import SchedulerError
from trainonce.errors import DamagedRecordError


@pytest.fixture
def directory(tmp_path):
    spec = ArmSpec(campaign="c", name="a", cluster="slurm", root=str(tmp_path), command="train", science={})
    site = Site(python="python", lease_ttl=6, host="login", uid=0, spool="")
    directory = ArmDirectory(tmp_path / "c/a")
    directory.bind(ArmRecord(id="arm", campaign_id="c", time=0, by="user", site=site, spec=spec))
    directory.intend(1, Intent(token="t", name="a", time=0, resources=Resources()))
    directory.start(1, Start(time=0, job_id="7"))
    return directory


@pytest.mark.parametrize(
    ("answer", "cause", "requests"),
    [
        ({"t": JobStatus(Phase.ENDING, "7")}, "cancelled", ["cancel"]),
        ({"t": JobStatus(Phase.ENDING, "7", cause=Outcome.TIME_LIMIT)}, "time_limit", []),
        ({"t": JobStatus(Phase.RUNNING, "7")}, "preempted", []),
        (SchedulerError("no answer"), "preempted", []),
        (OSError("cannot fork"), "preempted", []),
    ],
)
def test_a_sigterm_ends_the_arm_only_if_the_scheduler_shows_a_cancel(directory, answer, cause, requests):
    scheduler, terminated = mock.Mock(**{"observe.side_effect": [answer]}), threading.Event()
    monitor = SchedulerMonitor(directory, scheduler, None, 1, 0.0, terminated, mock.Mock())
    assert monitor.interruption() is None

    terminated.set()

    assert [monitor.interruption(), monitor.interruption()] == [cause, cause]
    assert [request.kind for request in directory.history().requests] == requests


def monitor_of(directory, scheduler=None, chain=None):
    return SchedulerMonitor(directory, scheduler, chain, 1, 0.0, threading.Event(), mock.Mock())


def test_a_freeze_counts_against_the_limit_if_the_scheduler_cannot_say_that_it_was_a_suspension(directory):
    monitor = monitor_of(directory, mock.Mock(**{"observe.side_effect": SchedulerError("no answer")}))
    monitor.deadline = 100.0
    monitor.follow_a_freeze(30.0)
    assert monitor.deadline == 70.0


def test_a_damaged_record_does_not_end_the_patrol(directory, caplog):
    monitor_of(directory, chain=mock.Mock(**{"observe.side_effect": DamagedRecordError("It is torn.")})).patrol()
    assert caplog.messages == ["The standby could not be checked: It is torn."]
