"""Evaluations as jobs of their own, and the checkpoints that are kept for them."""

import json
import re
import signal
from datetime import datetime
from pathlib import Path

import psutil
from support import campaigns
from support.campaigns import evaluations, graded, grading, on_disk, trained
from support.waiting import until


def test_they_run_beside_the_training_once_each_and_their_checkpoints_wait_for_them(lab):
    checkpoints = {"every": 1, "keep": 1, "best": {"metric": "score", "mode": "max"}}
    campaigns.write(lab, "--total 7", evaluate=grading(lab, every=2), checkpoints=checkpoints)
    lab.plant("hold-2")
    lab.plant("pause-a-7")
    lab.submit()
    until(lambda: trained(lab)[5:] and 2 in graded(lab), "the training to pass an evaluation that is under way")
    assert 2 in on_disk(lab)
    assert "running" in lab.cli("status").out.partition("Evaluations:")[2]
    lab.lift("pause-a-7")
    until(lambda: lab.show()["state"] == "completed", "its end")
    lab.lift("hold-2")

    shown = lab.wait()

    assert (graded(lab), shown["evaluations"], shown["active"]) == ([2, 4, 6, 7], {"completed": 4}, False)
    assert (on_disk(lab), lab.checkpoints()) == ([4, 7], [4, 7])
    curve = {each["update"]: each["metrics"].get("score") for each in lab.json("updates", "a")}
    assert curve == {1: None, 2: -2, 3: None, 4: 0, 5: None, 6: -2, 7: -3}
    assert (shown["metrics"]["weight"], lab.json("results", "c")[0]["metrics"]["score"]) == (7, -3)
    assert lab.cli("logs", "a", "--evaluation", 4).out == "graded checkpoint-4\n"
    assert lab.json("export", "a", "--best", "--out", lab.folder / "best")[0]["update"] == 4
    assert not list(Path(shown["directory"]).glob("attempt-1/evaluations/*/*/work/*"))


def test_one_that_fails_leaves_the_arm_whole_keeps_its_checkpoint_and_runs_again_at_a_resume(lab):
    campaigns.write(lab, "--total 3", evaluate=grading(lab, every=1), checkpoints={"keep": 1})
    lab.plant("say-1", "accuracy: 0.9")
    lab.submit()

    shown = lab.wait()

    assert (evaluations(lab), on_disk(lab)) == ({1: "failed", 2: "completed", 3: "completed"}, [1, 3])
    assert "is not JSON" in shown["attempts"][0]["evaluations"][0]["reason"]
    assert "An evaluation failed" in shown["next_step"]
    lab.lift("say-1")
    lab.cli("resume", "a")
    assert (lab.wait()["next_step"], graded(lab), trained(lab), on_disk(lab)) == (None, [1, 1, 2, 3], [1, 2, 3], [3])


def test_adding_evaluate_later_covers_what_is_still_there_even_of_a_cancelled_arm(lab):
    keys = {"checkpoints": {"every": 3, "keep": "all"}}
    campaigns.write(lab, **keys)
    lab.plant("pause-a-8")
    lab.submit()
    lab.reached("pause-a-8")
    lab.cli("cancel", "a", "--now")
    lab.wait("cancelled")

    campaigns.write(lab, evaluate=grading(lab, every=2), **keys)
    lab.submit("--amend")

    assert (lab.wait("cancelled")["evaluations"], graded(lab)) == ({"completed": 2}, [3, 6])


def test_a_cancel_stops_them_and_one_whose_job_is_killed_is_taken_over_by_its_standby(lab):
    campaigns.write(lab, "--total 2", evaluate=grading(lab))
    lab.plant("hold-2")
    lab.submit()
    until(lambda: graded(lab), "the evaluation to begin")
    lab.cli("cancel", "a")
    folder = Path(lab.wait()["directory"], "attempt-1/evaluations/0001")
    assert evaluations(lab) == {2: "cancelled"}
    lab.cli("resume", "a")
    until(lambda: graded(lab)[1:], "it to begin again")

    (running,) = (each.parent for each in folder.glob("*/output-0.log") if not each.with_name("outcome.json").exists())
    (supervisor,) = (
        each
        for each in psutil.process_iter(["cwd", "cmdline"])
        if each.info["cwd"] == str(running) and "orchestrator.job" in each.info["cmdline"]
    )
    for process in (supervisor, *supervisor.children(recursive=True)):
        process.send_signal(signal.SIGKILL)
    lab.lift("hold-2")

    until((folder / "result.json").exists, "its result, with no command run")
    assert (graded(lab), json.loads((folder / "result.json").read_text())["metrics"]["weight"]) == ([2, 2, 2], 2)


def test_one_that_slurm_preempts_runs_again_with_no_command_run(lab, slurm):
    campaigns.write(lab, "--total 2", evaluate=grading(lab, resources={"time": "3m"}), resources={"partition": "low"})
    lab.plant("hold-2")
    lab.submit()
    until(lambda: graded(lab), "the evaluation to begin")
    slurm.preempt(2)
    until(lambda: graded(lab)[1:], "it to begin again", timeout=120)
    lab.lift("hold-2")
    until(lambda: not slurm.queue(), "an empty queue")
    assert (lab.show()["evaluations"], lab.outcomes()) == ({"completed": 1}, ["finished"])


def test_the_best_by_a_metric_of_the_scripts_own_is_kept_across_jobs(lab):
    campaigns.write(lab, checkpoints={"every": 1, "best": {"metric": "rare", "mode": "min"}}, until=4)
    lab.submit()
    lab.wait()
    lab.cli("amend", "a", "--set", "until=10")
    assert (lab.wait()["update"], on_disk(lab)) == (10, [1, 4, 9, 10])
    assert lab.json("export", "a", "--best", "--out", lab.folder / "best")[0]["update"] == 1


def test_results_and_the_best_checkpoint_move_with_an_arm(lab, monkeypatch):
    checkpoints = {"every": 1, "best": {"metric": "score", "mode": "max"}}
    campaigns.write(lab, evaluate=grading(lab, every=4), checkpoints=checkpoints, until=8)
    lab.submit()
    lab.wait()
    lab.cli("handoff", "a", "--out", lab.folder / "bundle", "--to", "anyone")
    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))

    lab.cli("adopt", lab.folder / "bundle", "--set", f"root={lab.folder}/there", "--set", "until=10")

    assert (lab.wait()["evaluations"], graded(lab)) == ({"completed": 3}, [4, 8, 10])
    assert lab.json("export", "a", "--best", "--out", lab.folder / "best")[0]["update"] == 4


def test_an_evaluate_whose_script_is_newer_than_the_arms_code_needs_accept(lab):
    campaigns.write(lab, "--total 2")
    lab.submit("--hold")
    lab.write("new.py", "")
    campaigns.write(lab, "--total 2", evaluate={"command": "python3 new.py"})

    assert "runs new.py, which is newer" in lab.submit("--amend", expect=3).err
    assert "evaluate.command" in lab.submit("--accept", "to evaluate").out


def test_a_budget_counts_chunks_and_evaluations_and_holds_the_arm_until_it_is_raised(lab):
    resources = {"gpus": 100, "ranks": 1}  # so 4 s are a ninth of an hour
    campaigns.write(lab, "--total 100000 --pace 0.02", resources=resources, policy={"max_gpu_hours": 0.1})
    assert "Their budgets" not in lab.submit().out  # there is no time limit to sum up

    shown = lab.wait("held")

    assert (0.1 <= shown["gpu_hours"] < 1, lab.checkpoints()) == (True, trained(lab)[-1:])
    assert "Amend policy.max_gpu_hours" in shown["next_step"]
    assert re.search("It is held.*only with a higher policy.max_gpu_hours", lab.cli("resume", "a").out)
    until_then, evaluate = shown["update"] + 2, json.dumps(grading(lab))
    lab.cli(
        "amend",
        "a",
        "--set",
        "policy.max_gpu_hours=50",
        "--set",
        f"until={until_then}",
        "--set",
        f"evaluate={evaluate}",
    )
    lab.cli("resume", "a")
    done = lab.wait()
    hours = [each for each in lab.json("show", "a")["attempts"][0]["allocations"] if each["started_at"]]
    assert (trained(lab), graded(lab)) == (list(range(1, until_then + 1)), [until_then])
    assert done["gpu_hours"] > sum(map(_hours, hours)) + 0.001


def _hours(allocation):
    ran = datetime.fromisoformat(allocation["ended_at"]) - datetime.fromisoformat(allocation["started_at"])
    return 100 * ran.total_seconds() / 3600
