import os
import signal
import subprocess

from support.lab import TRAINONCE
from support.sites import interactive_job, joining
from support.waiting import until

ENDLESS = {"total": 10**6, "pace": 0.05}


def test_a_join_replaces_the_queued_job_and_batch_jobs_take_over_at_a_hang_up(lab, slurm):
    shell = interactive_job(slurm, "--nodes=2", "--gres=gpu:4")
    lab.tally(**ENDLESS, launch="rank", resources={"nodes": 2, "gpus": 1}, gate="echo fits on $CUDA_VISIBLE_DEVICES")
    lab.submit()
    (queued,) = slurm.queue().keys() - {shell}
    assert "no Slurm job" in lab.cli("join", "a", expect=2).err
    assert "Name them, as in --gpus 0." in lab.cli("join", "a", "--job", shell, expect=2).err
    assert "exactly 1" in lab.cli("join", "a", "--job", shell, "--gpus", "0,1", expect=3).err
    assert "has the GPUs 0,1,2,3" in lab.cli("join", "a", "--job", shell, "--gpus", "7", expect=2).err
    assert queued in slurm.queue()

    with joining(lab, shell, "a", "--gpus", "3") as join:
        until(lambda: len(lab.trained()) > 3 or join.poll() is not None, "training")
        assert {each["job"] for each in lab.record()} == {shell}, lab.story()
        assert queued not in slurm.queue()
        assert any(word.endswith(".zip") for word in lab.processes(2)[0].cmdline())  # the arm's copy of our code
        assert "is running in job" in lab.cli("join", "a", "--job", shell, "--gpus", "0", expect=3).err
        join.send_signal(signal.SIGHUP)
        assert join.wait(60) == 0, join.said.read_text()

    assert "[rank0] update 3" in join.said.read_text()
    assert lab.cli("logs", "a", "--gate", "--rank", "1").out == "fits on 3\n"
    (successor,) = slurm.queue().keys() - {shell}
    assert (slurm.queue()[shell], slurm.job(successor)["Dependency"]) == ("RUNNING", "(null)")
    slurm.run("scancel", shell)
    lab.await_training(other_than=[shell])
    last = lab.finish(ranks=2)
    assert (lab.trained(), lab.outcomes()) == (list(range(1, last + 1)), ["cancelled", "finished"])


def test_a_join_takes_the_first_shape_that_its_job_can_hold(lab, slurm):
    shell = interactive_job(slurm)
    lab.tally(total=3, launch="rank", resources={"nodes": 2, "alternatives": [{"nodes": 1, "ranks": 2}]})
    lab.submit("--hold")

    with joining(lab, shell, "a") as join:
        assert join.wait(120) == 0, join.said.read_text()

    assert {(each["job"], each["rank"]) for each in lab.record(None)} == {(shell, 0), (shell, 1)}


def test_a_join_stops_before_the_limit_of_its_job(lab, slurm):
    lab.tally(**ENDLESS, stop={"margin": "110s"}, resources={"time": "1h"})
    lab.submit("--hold")

    # From a shell on the node itself, as after `srun --pty`.
    done = subprocess.run(
        ["srun", "--time=2", *TRAINONCE, "join", "a"], env=os.environ, capture_output=True, text=True, timeout=100
    )

    assert (done.returncode, "stopped for the time limit" in done.stderr) == (0, True), done.stderr
    lab.await_training(other_than=[lab.record()[0]["job"]])
    last = lab.finish()
    assert (lab.trained(), lab.outcomes()) == (list(range(1, last + 1)), ["time_limit", "finished"])


def test_when_the_interactive_job_is_cancelled_and_the_command_killed_the_arm_goes_on_unaided(lab, slurm):
    shell = interactive_job(slurm)
    lab.tally(**ENDLESS)
    lab.submit("--hold")
    with joining(lab, shell, "a") as join:
        lab.await_training(3)
        join.kill()
        slurm.run("scancel", shell)

    lab.await_training(other_than=[shell])

    last = lab.finish()
    assert (lab.trained(), lab.outcomes()) == (list(range(1, last + 1)), ["preempted", "finished"])


def test_a_second_ctrl_c_or_a_cancel_ends_the_join_and_never_the_users_job(lab, slurm):
    shell = interactive_job(slurm, "--nodes=2", "--exclusive")
    lab.tally(**ENDLESS)
    lab.plant("pause-3")
    lab.submit("--hold")
    with joining(lab, shell, "a") as join:
        lab.reached("pause-3")
        join.send_signal(signal.SIGINT)
        until(lambda: "Ctrl-C again" in join.said.read_text(), "the first Ctrl-C to be heeded")
        join.send_signal(signal.SIGINT)
        assert join.wait(60) == 0
    assert (lab.show()["state"], lab.checkpoints()) == ("queued", [])

    lab.lift("pause-3")
    with joining(lab, shell, "a") as join:
        lab.await_training(3)
        lab.cli("cancel", "a", "--now")
        assert join.wait(60) == 0
    until(lambda: slurm.queue() == {shell: "RUNNING"}, "only the user's job to be left")
    assert lab.wait("cancelled")["active"] is False
