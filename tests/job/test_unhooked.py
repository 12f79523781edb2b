"""Scripts with no hook, which are followed by their logs and folders."""

import re
import shutil
from pathlib import Path

import pytest
from support.lab import SCRIPTS
from support.waiting import until

pytestmark = pytest.mark.slow
ENDLESS = "--total 1000000"


def train_to_10(lab):
    """An arm that has saved updates 5 and 10. Return its output folder."""
    lab.plain("--total {{until}}", until=10)
    lab.submit()
    return Path(lab.wait()["output"])


@pytest.fixture
def at_10(arranged):
    return arranged(train_to_10)


def go_on(lab, state="completed"):
    lab.cli("amend", "a", "--set", "until=30")
    return lab.wait(state)


def test_a_chunk_ends_after_the_last_save_that_fits(lab):
    lab.plain("--total 24 --every 4 --pace 0.4", resources={"time": "5s"})
    lab.submit()

    shown = lab.wait()

    *cut, _ = (each for each in lab.allocations() if each["first_update"])
    assert {each["outcome"] for each in cut} == {"time_limit"}
    assert all(
        each["reason"].startswith("Saved update") and each["redone"] <= 4 for each in cut
    )  # one interval at most
    assert (lab.checkpoints(), shown["warnings"]) == ([4, 8, 12, 16, 20, 24], [])
    assert [each["update"] for each in lab.json("updates", "a")] == list(range(1, 25))
    assert lab.events("boundary")[0].startswith("Boundary check passed")
    lab.assert_weights(24)


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_script_that_saves_on_a_signal_loses_no_update_at_a_preemption(lab, own_slurm, name):
    slurm = own_slurm(nodes=1, KillWait=20)
    options = f"{ENDLESS} --every 1000000 --pace 0.05 --signal SIG{name}"
    lab.plain(options, stop={"by": f"signal:{name}"}, resources={"partition": "low"})
    lab.submit()
    first = lab.await_training(beyond=10)

    slurm.preempt(nodes=1)

    lab.await_training(other_than=[first["job"]])
    lab.cli("cancel", "a")
    last = lab.wait("cancelled")["update"]
    assert (lab.outcomes(), lab.trained()) == (["preempted", "cancelled"], list(range(1, last + 1)))


def test_a_torn_save_is_set_aside_and_the_scripts_pointer_follows_our_choice(lab):
    lab.plain()
    lab.plant("die-15")
    lab.submit()

    lab.wait()

    assert lab.events("resumed") == ["Resuming from 10. Pointed latest.txt at it."]
    assert lab.trained() == [*range(1, 16), *range(11, 21)]
    assert lab.checkpoints("invalid") == [15]
    lab.assert_weights(20)


def test_a_torn_first_save_is_no_reason_not_to_start_from_zero(lab):
    lab.plain()
    lab.plant("die-5")
    lab.submit()
    lab.wait()
    lab.assert_weights(20)


def test_a_save_is_not_sealed_while_it_lacks_what_is_required(lab):
    lab.plain("--total 10")
    lab.plant("stall-10")
    lab.submit()
    until(lambda: lab.checkpoints() == [5], "the first save")
    lab.reached("stall-10")

    lab.cli("cancel", "a", "--now")

    lab.wait("cancelled")
    assert lab.checkpoints() == [5]


def test_a_whole_checkpoint_that_nobody_sealed_is_resumed_from(lab, at_10):
    (at_10 / "10/trainonce-seal.json").unlink()
    go_on(lab)
    assert lab.trained() == list(range(1, 31))


def test_with_every_checkpoint_damaged_the_arm_fails_with_the_reasons(lab, at_10):
    (at_10 / "10/weights").write_text("0" * 64)
    (at_10 / "5/weights").write_text("")

    reason = go_on(lab, "failed")["reason"]

    assert "10: weights has changed since it was sealed; 5: weights has 0 bytes" in reason
    assert (lab.trained(), sorted(path.name for path in at_10.glob("[0-9]*"))) == (list(range(1, 11)), ["10", "5"])


def test_a_script_that_starts_over_is_stopped_and_what_it_saved_is_not_kept(lab):
    lab.plain("--total {{until}} --pace 0.05", checkpoints={"keep": 1}, until=20, watch={})
    lab.submit()
    output = Path(lab.wait()["output"])
    lab.plant("amnesia")
    lab.plant("pause-12")

    assert "DID NOT RESUME from update 20" in go_on(lab, "failed")["reason"]
    assert [path.name for path in output.glob("[0-9]*")] == ["20"]


def test_a_wrong_rate_disowns_what_was_saved_with_it_unless_the_policy_only_warns(lab, at_10):
    lab.plant("rate", "3")

    assert "from 9.90e-01 at update 10 to 2.97e+00 at update 11" in go_on(lab, "failed")["reason"]
    assert sorted(int(path.name) for path in at_10.glob("[0-9]*")) == lab.checkpoints() == [5, 10]

    lab.cli("amend", "a", "--set", "policy.on_mismatch=warn")
    lab.cli("resume", "a")
    assert "2.97e+00" in lab.wait()["warnings"][0]


def test_a_line_that_matches_watch_fail_stops_the_arm_and_spares_earlier_saves(lab):
    lab.plain()
    lab.plant("pause-7")
    lab.plant("say-7", "optimizer lost, going on cold")
    lab.submit()
    until(lambda: lab.checkpoints() == [5], "the first save")

    lab.lift("pause-7")

    shown = lab.wait("failed")
    assert shown["reason"] == "The log matched watch.fail: optimizer lost, going on cold"
    assert [path.name for path in Path(shown["output"]).glob("[0-9]*")] == ["5"]


def test_what_is_saved_beyond_until_is_set_aside(lab):
    lab.plain("--total 15", until=5, watch={})
    lab.submit()
    output = Path(lab.wait()["output"])
    assert ([path.name for path in output.glob("[0-9]*")], int((output / "latest.txt").read_text())) == (["5"], 5)


def test_a_script_that_starts_over_is_noticed_by_the_checkpoints_that_it_writes_again(lab):
    lab.plain("--total {{until}}", until=10, watch={})
    lab.submit()
    lab.wait()
    lab.plant("amnesia")
    lab.plant("pause-7")
    assert "DID NOT RESUME from update 10: it wrote 5" in go_on(lab, "failed")["reason"]


def test_a_signal_that_no_process_handles_is_a_warning(lab):
    lab.plain(f"{ENDLESS} --pace 0.2", stop={"by": "signal:USR1"})
    lab.submit()
    until(lambda: lab.show()["update"], "training")
    lab.cli("cancel", "a")
    assert "No process had a handler" in lab.wait("cancelled")["warnings"][0]


def test_checkpoints_that_never_appear_where_they_were_said_to_fail_the_arm(lab):
    lab.plain(checkpoints={"path": "step-{update}"})
    lab.submit()
    assert "no checkpoint has appeared at step-{update}" in lab.wait("failed")["reason"]


def test_a_command_that_is_not_followed_at_all_gets_a_warning(lab):
    lab.campaign(command="true")
    assert "Not promised: nothing lost at a planned stop" in lab.submit().out
    assert "never attached" in lab.wait()["warnings"][0]
    assert "WARNING: The script never attached" in lab.cli("show", "a").out


def test_submit_from_copies_the_newest_valid_checkpoint_and_leaves_the_source_alone(lab, at_10):
    old = lab.folder / "old/seed-7"
    shutil.copytree(at_10, old, ignore=shutil.ignore_patterns("trainonce-seal.json"))
    (old / "10/done").unlink()
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    lab.plain(campaign="again", seed=7, arms={"b": {}})

    assert "does not exist" in lab.submit("--from", lab.folder / "old/{{arm}}", expect=2).err
    assert "has no valid checkpoint" in lab.submit("--from", old / "10", expect=2).err
    plan = lab.submit("--from", lab.folder / "old/seed-{{seed}}").out

    assert "It continues from update 5" in plan
    assert "falls back past 10: done is missing" in plan
    lab.wait(arm="b")
    assert lab.trained()[10:] == list(range(6, 21))
    assert {path: path.read_bytes() for path in old.rglob("*") if path.is_file()} == before
    lab.assert_weights(20, arm="b")


def test_an_arm_that_loads_another_arms_checkpoint_from_a_fixed_folder_fails(lab):
    shutil.copy(SCRIPTS / "plain.py", lab.project)
    command = f"python3 plain.py {lab.notes} {lab.folder}/fixed --total {{{{params.total}}}}"
    arms = {"a": {"params": {"total": 20}}, "b": {"params": {"total": 40}}}
    lab.campaign(command=command, watch={"update": r"step (?P<update>\d+)"}, arms=arms)

    plan = lab.submit("--hold").out
    assert "IT SHARES THE OUTPUT PATH" in plan
    assert "Promised: one trainer at a time; no daemon needed." in plan
    lab.cli("resume", "a")
    lab.wait()
    lab.cli("resume", "b")

    assert "the first update that the script reported is 21" in lab.wait("failed", "b")["reason"]


def test_a_checkpoint_under_a_fixed_name_is_not_promised_and_no_second_job_writes_over_it(lab):
    lab.write("train.sh", 'echo weights >"$1/ckpt.pt"; for n in $(seq 9999); do echo "iter $n"; sleep 0.1; done')
    described = {"resume_args": "resume", "watch": {"update": r"iter (?P<update>\d+)"}, "stop": {"by": "file:stop"}}
    lab.write("run.sh", 'bash train.sh "$1" & until [ -e stop ]; do sleep 0.1; done')
    lab.campaign(command="bash run.sh {{output}}", resources={"time": "2s"}, **described)

    assert "Promised: one trainer at a time; no daemon needed." in lab.submit().out
    assert "The script saved ckpt.pt, which checkpoints.path does not match" in lab.wait("failed")["reason"]
    assert lab.outcomes() == ["time_limit"]


def test_a_save_of_the_update_whose_loss_is_not_finite_is_set_aside_and_an_earlier_one_is_not(lab):
    saves = "mkdir $1/2 $1/4; exec 3>$1/2/done 4>$1/4/done"  # whole, but not sealed while they are open
    lab.write("run.sh", f"{saves}; echo step 4 loss nan lr 1; sleep 600")
    lab.plain(command="bash run.sh {{output}}")
    lab.submit()

    shown = lab.wait("failed")

    assert shown["reason"].startswith("The loss at update 4 is NaN")
    assert [path.name for path in Path(shown["output"]).glob("[0-9]*")] == ["2"]
    assert lab.checkpoints("invalid") == [4]


@pytest.mark.parametrize(
    ("logged", "problem"),
    [
        ("step 8 loss 0.125 lr 0.992", None),
        ("step 8 loss nan lr 0.992", "the loss at update 8 was NaN"),
        ("going on cold", "a check failed"),
    ],
)
def test_a_save_that_no_supervisor_sealed_is_judged_by_the_log_that_its_job_left(lab, at_10, logged, problem):
    (at_10 / "10/trainonce-seal.json").unlink()
    log = at_10.with_name("allocations") / "0001/output-0.log"
    log.write_bytes(re.sub(rb"[^\r]*step 8[^\r]*", logged.encode(), log.read_bytes()))

    go_on(lab)

    assert lab.trained()[10] == (6 if problem else 11)
    assert [problem in each for each in lab.events("rejected")] == [True] * bool(problem)


OVERWRITES = """
import os, sys, time, zipfile
notes, path = sys.argv[1], os.path.join(sys.argv[2], "ckpt.pt")
start = int(zipfile.ZipFile(path).read("step")) if os.path.exists(path) else 0
for update in range(start + 1, 13):
    print("step", update)
    if update % 4 == 0:
        while os.path.exists(f"{notes}/pause-{update}"):
            time.sleep(0.02)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("step", str(update))
            if update == 8 and not os.path.exists(f"{notes}/torn"):
                open(f"{notes}/torn", "w")
                os._exit(1)
"""


def test_one_overwritten_file_of_a_described_script_falls_back_to_the_save_before_a_torn_one(lab):
    lab.write("train.py", OVERWRITES)
    lab.plant("pause-8")
    described = {"checkpoints": {"path": "ckpt.pt"}, "watch": {"update": r"step (?P<update>\d+)"}}
    lab.campaign(command=f"python3 train.py {lab.notes} {{{{output}}}}", **described)
    lab.submit()
    until(lab.checkpoints, "our copy of the first save")
    lab.lift("pause-8")

    assert (lab.wait()["update"], lab.outcomes(), lab.checkpoints()[-1]) == (12, ["crashed", "finished"], 12)
    assert "put ckpt.pt back" in lab.events("put_back")[0]
    assert lab.cli("logs", "a", "--allocation", "3").out.split()[:2] == ["step", "5"]
