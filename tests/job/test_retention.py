"""What is deleted, and what is not, while real jobs run."""

import shutil
from pathlib import Path

import pytest
from support.lab import SCRIPTS
from support.waiting import until

pytestmark = pytest.mark.slow


def on_disk(lab, pattern="[0-9]*"):
    return sorted(path.name for path in Path(lab.show()["output"]).glob(pattern))


def test_lightning_keeps_its_own_best_three_and_a_number_spares_the_best(lab, forked):
    shutil.copy(SCRIPTS / "lightning_best.py", lab.project)
    path = "ckpt/epoch=*-step={update}.ckpt"
    lab.campaign(command="python3 lightning_best.py {{output}}/ckpt", checkpoints={"path": path})
    lab.submit()
    lab.wait()
    assert (on_disk(lab, "ckpt/e*"), lab.checkpoints()) == (
        [f"epoch={n}-step={2 * n + 2}.ckpt" for n in (1, 3, 4)],
        [4, 8, 10],
    )

    assert "Deleted ckpt/epoch=3-step=8.ckpt" in lab.cli("amend", "a", "--set", "checkpoints.keep=1").out

    assert (on_disk(lab, "ckpt/e*"), lab.checkpoints()) == (["epoch=1-step=4.ckpt", "epoch=4-step=10.ckpt"], [4, 10])


def test_lowering_keep_on_a_finished_arm_frees_the_space_on_record(lab, monkeypatch):
    lab.plain(checkpoints={"pin": 5}, until=20)
    lab.submit()
    output = Path(lab.wait()["output"])
    assert (lab.checkpoints(), lab.events("pruned")) == ([5, 10, 15, 20], [])

    lab.plain(checkpoints={"pin": 5, "keep": 2}, until=20)
    assert "Deleted 10: checkpoints.keep is 2." in lab.submit("--amend").out

    assert (on_disk(lab), lab.events("pruned")) == (["15", "20", "5"], ["Deleted 10: checkpoints.keep is 2."])
    assert [path for path in output.with_name("staging").rglob("*") if path.is_file()] == []
    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "rebuilt"))
    lab.cli("reindex", lab.project / "runs")
    assert (lab.show()["state"], lab.checkpoints()) == ("completed", [5, 15, 20])


def test_no_checkpoint_is_deleted_for_a_newer_one_that_is_damaged(lab):
    lab.plain("--total 15")
    lab.submit()
    Path(lab.wait()["output"], "15/weights").write_text("0" * 64)
    lab.cli("amend", "a", "--set", "checkpoints.keep=1")
    assert on_disk(lab) == ["10", "15"]


def test_the_saves_that_we_ask_for_go_with_an_event_each_and_the_scripts_own_stay(lab):
    script = "import trainonce\nrun = trainonce.attach()\nfor update in run.updates(12):\n"
    script += (
        "    if update % 5 == 0 or run.should_save():\n        with run.saving() as at: (at / 'w').write_text('w')\n"
    )
    lab.write("train.py", script)
    lab.campaign(command="python3 train.py", checkpoints={"every": 3})
    lab.submit()
    lab.wait()
    assert lab.checkpoints() == [5, 10, 12]
    assert [message.split(":")[0] for message in lab.events("pruned")] == [f"Deleted checkpoint-{n}" for n in (3, 6, 9)]


def test_the_save_that_answers_a_stop_signal_is_ours_to_delete(lab):
    lab.plain("--total 20 --signal SIGUSR1", stop={"by": "signal:USR1"})
    lab.plant("pause-7")
    lab.submit()
    lab.reached("pause-7")
    until(lambda: 5 in lab.checkpoints(), "the first save")
    lab.cli("cancel", "a")
    lab.reached("signal-7")
    lab.lift("pause-7")
    assert (lab.wait("cancelled")["update"], len(lab.events("asked"))) == (7, 1)

    lab.cli("resume", "a")

    lab.wait()
    assert lab.checkpoints() == [5, 10, 15, 20]


def test_a_line_that_fails_the_arm_disowns_the_last_save_and_costs_no_good_checkpoint(lab):
    say = "print('going on cold') if update == 4 else None"
    script = "import trainonce\nrun = trainonce.attach()\nfor update in run.updates(4):\n"
    script += f"    if run.should_save():\n        with run.saving() as at: (at / 'w').write_text('w'); {say}\n"
    lab.write("train.py", script)
    lab.campaign(command="python3 train.py", checkpoints={"every": 2, "keep": 1}, watch={"fail": "going on cold"})
    lab.submit()

    assert "matched watch.fail" in lab.wait("failed")["reason"]
    assert (on_disk(lab, "checkpoint-*"), lab.checkpoints()) == (["checkpoint-2"], [2])
