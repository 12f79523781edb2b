"""Submitting through wrappers, bad environments and death, to real Slurm."""

import inspect
import os
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from submitit import SlurmExecutor
from support.lab import TRAINONCE
from support.waiting import until

from orchestrator.model.observation import JobRef, Phase
from orchestrator.schedulers import slurm_submit
from orchestrator.schedulers.slurm import SlurmScheduler
from orchestrator.service.settings import InstallationSettings

SBATCH_BANNER = 'echo "Welcome. Your job 99 of 200"; echo "sbatch: quota at 95%" >&2; real "$@"'
SQUEUE_BANNER = 'echo "*** Maintenance on Monday | 8 to 10 ***"; real "$@"'


@pytest.fixture
def wrap(lab, slurm, monkeypatch):
    """Put a site's wrapper before a Slurm command. In it, `real` runs the command, and `once` is true once."""
    folder = lab.folder / "wrappers"
    folder.mkdir()

    def write(command, body):
        prelude = f'real() {{ {shutil.which(command)} "$@"; }}; once() {{ mkdir {folder}/used 2>/dev/null; }}'
        trial = '[ "$1" != --test-only ] || { real "$@"; exit; }'  # the faults are meant for jobs
        (folder / command).write_text(f"#!/bin/bash\n{prelude}\n{trial}\n{body}\n")
        (folder / command).chmod(0o755)

    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return write


def trains_once_in_two_chunks(lab, slurm):
    lab.wait()
    assert (lab.trained(), lab.outcomes(), slurm.queue()) == ([1, 2], ["time_limit", "finished"], {})


def trains_once(lab, slurm):
    lab.wait()
    assert (lab.trained(), lab.outcomes(), slurm.queue()) == ([1, 2], ["finished"], {})


@pytest.fixture
def two_chunks(lab):
    lab.tally(total=2, resources={"time": "1s"}, stop={"margin": "1s"})


@pytest.mark.parametrize(
    "wrapper",
    [
        SBATCH_BANNER,
        'echo "$(real --parsable "$@");sandbox"',
        'echo "$(real "$@") on cluster sandbox"',
        'real "$@" >/dev/null',
    ],
    ids=["banners", "id;cluster", "on cluster", "quiet"],
)
def test_however_sbatch_names_the_job_the_arm_has_that_one_and_no_other(lab, slurm, wrap, wrapper):
    wrap("sbatch", wrapper)
    wrap("squeue", SQUEUE_BANNER)
    lab.tally(resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()

    until(lambda: lab.cli("tick") and lab.allocations()[0]["job_id"], "the job to be known")

    assert [{each["job_id"]: "PENDING"} for each in lab.allocations()] == [slurm.queue()]
    lab.cli("cancel", "a")
    assert (lab.wait("cancelled")["active"], slurm.queue()) == (False, {})


@pytest.mark.parametrize(
    "wrapper",
    [
        'real "$@"; once || exit 0; echo "sbatch: error: a plugin failed" >&2; exit 1',
        'real "$@"; once || exit 0; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
        'once && { echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1; }; real "$@"',
    ],
    ids=["fails yet submits", "times out yet submits", "times out"],
)
def test_however_sbatch_fails_the_arm_trains_once(lab, slurm, wrap, wrapper):
    wrap("sbatch", wrapper)
    wrap("squeue", SQUEUE_BANNER)
    lab.tally(total=2)
    lab.submit()
    trains_once(lab, slurm)


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("_make_submission_file_text", ["command", "uid"]),
        ("_make_submission_command", ["submission_file_path"]),
        ("_get_job_id_from_submission_command", ["string"]),
    ],
)
def test_submitit_still_calls_the_private_methods_that_we_override(method, parameters):
    assert method in vars(slurm_submit._Executor)
    signature = inspect.signature(getattr(SlurmExecutor, method))
    assert [name for name in signature.parameters if name != "self"] == parameters
    assert f"self.{method}(" in inspect.getsource(SlurmExecutor._submit_command)


def test_a_question_that_the_jobs_own_sigterm_cuts_short_is_asked_again(lab, slurm, wrap):
    wrap("squeue", 'once && kill -TERM $$; real "$@"')
    scheduler = SlurmScheduler(InstallationSettings.load().site())
    assert scheduler.observe([JobRef("token", "name")])["token"].phase is Phase.UNSEEN
    assert (lab.folder / "wrappers/used").exists()


def test_a_standby_that_sbatch_acknowledges_and_loses_is_replaced(lab, slurm, wrap, two_chunks):
    wrap("sbatch", 'grep -q afterany "$1" && once && echo "Submitted batch job 4242" || real "$@"')
    lab.submit()
    until(lambda: lab.trained() == [1, 2], "both chunks, with no command run")
    trains_once_in_two_chunks(lab, slurm)


def test_banners_and_the_users_slurm_variables_change_nothing(lab, slurm, wrap, two_chunks, monkeypatch):
    wrap("sbatch", SBATCH_BANNER)
    wrap("squeue", SQUEUE_BANNER)
    hostile = {
        "SBATCH_WAIT": "1",
        "SBATCH_JOB_NAME": "mine",
        "SBATCH_ARRAY_INX": "0-3",
        "SBATCH_EXPORT": "NONE",
        "SQUEUE_STATES": "F",
        "SQUEUE_PARTITION": "high",
        "SQUEUE_FORMAT2": "Name",
        "SQUEUE_NAMES": "x",
        "SCANCEL_INTERACTIVE": "1",
        "SCANCEL_STATE": "RUNNING",
        "SLURM_TIME_FORMAT": "relative",
    }
    for name, value in hostile.items():
        monkeypatch.setenv(name, value)
    lab.submit()
    trains_once_in_two_chunks(lab, slurm)


def test_submitting_from_inside_another_job(lab, slurm, two_chunks):
    submit = shlex.join([*TRAINONCE, "submit", str(lab.file)])
    command = f"TRAINONCE_HOME={lab.home} srun --mem-per-cpu=500 {submit}"
    slurm.run("sbatch", "--wait", "--cpus-per-task=5", "--mem-per-cpu=500", "--gres=gpu:1", "--wrap", command)
    trains_once_in_two_chunks(lab, slurm)


def test_maintenance_is_waited_out_with_slurms_reason_on_show(lab, slurm):
    lab.tally(total=2)
    slurm.run("scontrol", "update", "PartitionName=main", "State=DRAIN")
    try:
        lab.submit()
        until(lambda: len(lab.allocations()) == 2, "a second try")
        first, second = lab.allocations()
        assert second["queued_at"] > first["ended_at"]
        assert (lab.show()["state"], "inactive or drain" in lab.show()["reason"]) == ("queued", True)
    finally:
        slurm.run("scontrol", "update", "PartitionName=main", "State=UP")
    trains_once(lab, slurm)


def test_where_a_submit_limit_leaves_no_room_for_a_standby_ticks_carry_the_arm(lab, slurm, wrap, two_chunks):
    refusal = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
    wrap("sbatch", f'[ -z "$(squeue -h)" ] || {{ echo "{refusal}" >&2; exit 1; }}; real "$@"')
    lab.submit()
    trains_once_in_two_chunks(lab, slurm)
    assert any("QOSMaxSubmitJobPerUserLimit" in message for message in lab.events("ended"))


@pytest.mark.parametrize("submitted", [False, True], ids=["before sbatch", "after sbatch"])
def test_a_service_killed_in_mid_submit_leaves_one_job(lab, slurm, wrap, submitted, monkeypatch):
    lab.tally(total=2)
    work = 'real "$@"; ' if submitted else ""
    wrap("sbatch", f'if once; then {work}kill -9 "$(cat {lab.notes}/service)"; exit 1; fi; real "$@"')
    with lab.service() as service, monkeypatch.context() as patch:
        (lab.notes / "service").write_text(str(service.pid))
        patch.setenv("TRAINONCE_URL", service.url)
        lab.submit(expect=1)
        assert service.wait() == -signal.SIGKILL

    assert "Nothing is new" in lab.submit().out
    trains_once(lab, slurm)
    assert lab.allocations()[0]["outcome"] == ("finished" if submitted else "unused")


def test_32_submits_at_once_over_two_services_on_postgresql_train_one_arm_once(
    lab, slurm, postgres, two_chunks, monkeypatch
):
    monkeypatch.setenv("TRAINONCE_DATABASE_URL", postgres.new_database())
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")
    monkeypatch.setenv("TRAINONCE_LEASE_TTL", "60s")
    request = {
        "json": {"spec": lab.file.read_text(), "base_dir": str(lab.project)},
        "headers": {"Authorization": "Bearer sesame"},
        "timeout": 300,
    }
    with lab.service() as one, lab.service() as other, ThreadPoolExecutor(32) as pool:
        urls = [f"{service.url}/api/v1/campaigns" for service in (one, other)] * 16
        statuses = list(pool.map(lambda url: httpx2.post(url, **request).status_code, urls))
        trains_once_in_two_chunks(lab, slurm)

    assert sorted(statuses) == [200] * 31 + [201]
    assert (len(lab.allocations()), len(lab.events("saved")), len(lab.events("submitted"))) == (3, 2, 1)


def test_a_job_whose_python_has_moved_fails_with_the_shells_own_words(lab, slurm, monkeypatch):
    python = lab.folder / "python"
    python.symlink_to(sys.executable)
    site = InstallationSettings.load().site().model_copy(update={"python": str(python)})
    monkeypatch.setattr(InstallationSettings, "site", lambda _: site)
    lab.tally(resources={"sbatch": ["--hold"]}, policy={"max_failures": 1})
    lab.submit()

    python.unlink()
    slurm.run("scontrol", "release", *slurm.queue())

    assert f"{python}: No such file or directory" in lab.wait("failed")["reason"]
