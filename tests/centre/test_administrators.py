"""What a site does to jobs: health checks, maintenance, limits, a controller that starts cold, and an scancel."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from support.sandbox import FIRST_JOB, SECOND_JOB
from support.waiting import until

ONE_UPDATE_A_JOB = {"resources": {"time": "1m"}, "stop": {"margin": "1m"}}


@pytest.mark.parametrize(("version", "flags"), [("24.11", ["--accounting"]), ("22.05", [])])
def test_a_job_that_a_prolog_fails_is_replaced(own_centre, tmp_path, version, flags):
    (prolog := tmp_path / "prolog").write_text(f'#!/bin/sh\n[ "$SLURM_JOB_ID" != {SECOND_JOB} ]\n')
    prolog.chmod(0o755)
    centre = own_centre(*flags, "--set", f"Prolog={prolog}", version=version, cache=1)
    lab, slurm = centre.lab(), centre.slurm
    lab.tally(total=2, **ONE_UPDATE_A_JOB)
    lab.submit()
    until(lambda: not slurm.queue(), "the standby to be cancelled")

    lab.wait()

    assert lab.outcomes() == ["time_limit", "node_failure", "finished"]
    assert "could not launch on n1, as when a prolog fails" in lab.allocations()[1]["reason"]


@pytest.mark.parametrize("version", ["24.11", "22.05"])
def test_an_arm_trains_on_by_itself_in_a_partition_that_takes_no_new_job(lab, own_slurm, version):
    slurm = own_slurm("--requeue-delay", "5", version=version, nodes=1)
    lab.tally(total=4, **ONE_UPDATE_A_JOB)
    lab.plant("pause-1")
    lab.plant("pause-3")
    lab.submit()
    lab.reached("pause-1")
    slurm.run("scontrol", "update", "partition=main", "state=drain")
    lab.lift("pause-1")

    lab.reached("pause-3")
    assert (slurm.job(SECOND_JOB)["Restarts"], slurm.job(SECOND_JOB)["Requeue"]) == ("1", "0")
    slurm.run("scontrol", "update", "partition=main", "state=up")
    lab.lift("pause-3")
    until(lambda: not slurm.queue(), "the chain to end, with no command run")

    first_three = [(each["update"], each["job"]) for each in lab.record()][:3]
    assert first_three == [(1, FIRST_JOB), (2, SECOND_JOB), (3, SECOND_JOB)]
    assert (lab.wait()["update"], lab.outcomes()) == (4, ["time_limit"] * 3 + ["finished"])


def test_a_user_who_may_have_one_job_gets_every_chunk_and_can_scancel_it(own_centre):
    centre = own_centre("--accounting", "--requeue-delay", "5", "--set", "AccountingStorageEnforce=limits", nodes=1)
    lab, slurm = centre.lab(), centre.slurm
    slurm.run("sacctmgr", "-i", "add", "account", "lab")
    slurm.run("sacctmgr", "-i", "add", "user", slurm.run("id", "-un", str(lab.uid)), "account=lab", "MaxSubmitJobs=1")
    lab.tally(total=10**6, **ONE_UPDATE_A_JOB)
    lab.submit()
    lab.await_training(beyond=1)
    until(lambda: slurm.job(FIRST_JOB)["Restarts"] == "2", "it to be held over again")

    slurm.run("scancel", FIRST_JOB)

    shown = lab.wait("cancelled")
    assert ({each["job"] for each in lab.record()}, lab.trained(), shown["update"]) == ({FIRST_JOB}, [1, 2], 2)


def test_an_administrator_s_cancel_says_by_whom_and_is_an_alert(own_centre):
    centre = own_centre("--accounting", nodes=1, cache=1)
    lab = centre.lab()
    lab.tally(total=10**6, pace=0.05)
    lab.submit()
    lab.await_training()

    centre.slurm.run("scancel", FIRST_JOB)

    until(lambda: "by root" in lab.show()["reason"], "the accounts to name the canceller")
    shown = lab.wait("cancelled")
    assert (shown["reason"], "Ask root" in shown["next_step"]) == (
        f"Job {FIRST_JOB} was cancelled by root, through the scheduler.",
        True,
    )
    with closing(sqlite3.connect(lab.home / "trainonce.db")) as database:
        assert database.execute("SELECT alert FROM events WHERE alert IS NOT NULL").fetchall() == [("cancelled",)]


def test_a_job_that_a_cold_start_of_the_controller_loses_is_replaced(lab, own_slurm):
    slurm = own_slurm("--accounting", nodes=1)
    slurm.run("scontrol", "update", "partition=main", "state=down")
    lab.tally(total=2)
    lab.submit()
    until(lambda: slurm.run("sacct", "-nX", "-j", FIRST_JOB), "the accounts to know the job")

    slurm.stop("slurmctld")
    shutil.rmtree(slurm.folder / "state")
    (slurm.folder / "state").mkdir()
    slurm.start("slurmctld")

    lab.wait()
    assert lab.outcomes() == ["lost", "finished"]
    assert f"controller lost job {FIRST_JOB}" in lab.allocations()[0]["reason"]


def test_an_srun_in_the_command_of_a_rank_runs(lab, slurm):
    command = "srun --overlap --ntasks=1 --nodes=1 printenv SLURM_CPUS_PER_TASK"
    lab.campaign(command=command, launch="rank", resources={"ranks": 2, "cpus": 4})
    lab.submit()
    lab.wait()
    assert lab.cli("logs", "a", "--rank", "1").out == "2\n"


def test_the_tick_is_installed_in_scrontab_once_and_beside_what_is_there(lab, own_slurm, monkeypatch):
    slurm = own_slurm(nodes=1, ScronParameters="enable")
    monkeypatch.setenv("TRAINONCE_ALERTS", "http://127.0.0.1:9/a-secret")
    lab.cli("tick", "--install")
    slurm.run("scrontab", lab.write("table", f"0 3 * * * true\n{slurm.run('scrontab', '-l')}\n"))
    lab.cli("tick", "--install")
    table = slurm.run("scrontab", "-l")
    assert (table.count("tick.sh"), "0 3 * * * true" in table, "a-secret" in table) == (1, True, False)

    assert slurm.run("squeue", "-h", "--name=trainonce-tick", "-o", "%r") == "BeginTime"
    slurm.run("scrontab", "-r")

    subprocess.run(next(line for line in table.splitlines() if "tick.sh" in line).split()[5:], env={}, check=True)

    assert (lab.home / "trainonce.db").exists()
