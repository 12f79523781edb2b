"""What holds for every adapter, on an older and the newest release of its framework, with nothing described."""

import json
from pathlib import Path

import pytest
from support import hf, loops
from support.loops import redone

from trainonce.saving.seal import read_seal

FRAMEWORKS = ["transformers", "lightning", "pytorch_lightning", "accelerate"]
FOLLOWERS = {
    "transformers": "the Trainer hook",
    "lightning": "the Lightning hook",
    "pytorch_lightning": "the Lightning hook",
    "accelerate": "the Accelerate hook",
    "torch": "the observer",
}


@pytest.mark.parametrize(
    ("framework", "release"), [*((name, "older") for name in FRAMEWORKS), *((name, "torch") for name in FOLLOWERS)]
)
def test_a_script_is_stopped_killed_and_resumed_and_ends_with_its_own_weights(lab, fork_from, framework, release):
    fork_from(release)
    line = loops.command(lab, framework)
    lab.campaign(command=line)
    lab.plant("pause-3")
    lab.plant("pause-10")

    assert f"followed by {FOLLOWERS[framework]}" in lab.submit().out
    loops.cancel_at(lab, 3)
    stop = 4 if framework == "torch" else lab.show()["update"]  # a plain loop cannot be made to save
    assert (lab.checkpoints()[-1], stop <= 4) == (stop, True)
    lab.cli("resume", "a")
    loops.crash_at(lab, 10, saved=5)
    shown = lab.wait()

    saved = lab.trained()[10] - 1
    assert lab.outcomes() == ["cancelled", "crashed", "finished"]
    assert lab.trained() == [*range(1, 11), *range(saved + 1, 13)]
    assert (saved >= 5, redone(lab) in (9 - saved, 10 - saved), shown["warnings"]) == (True, True, [])
    updates = lab.json("updates", "a")
    assert [each["update"] for each in updates] == list(range(1, 13))
    assert all({"loss", "lr"} <= each["metrics"].keys() for each in updates)
    assert [said.startswith("Boundary check passed") for said in lab.events("boundary")] == [True, True]
    assert loops.weights(lab) == loops.weights_without_us(lab, line)

    last = Path(shown["checkpoints"][-1]["path"])
    assert (read_seal(last).update, read_seal(last).pinned) == (12, True)
    assert str(last.name) in lab.cli("verify", shown["output"]).out
    lab.cli("export", "a", "--out", lab.folder / "exported")
    assert list((lab.folder / "exported").rglob("*.safetensors"))


def test_an_accelerate_loop_that_counts_anew_after_a_resume_has_its_saves_named_by_their_updates(lab, forked):
    line = loops.command(lab, "accelerate", flags="--counts_anew")
    lab.campaign(command=line)
    lab.plant("pause-6")
    lab.submit()
    loops.cancel_at(lab, 6)
    lab.cli("resume", "a")

    shown = lab.wait()

    assert ["numbers its saves too low" in each for each in shown["warnings"]] == [True]
    saves = {path.parent.name for path in Path(shown["output"]).glob("*/optimizer.bin")}
    assert saves - {"step_6", "step_7"} == {"step_4", "step_8", "step_12"}
    assert loops.weights(lab) == loops.weights_without_us(lab, line)


def test_an_accelerate_loop_goes_on_from_a_run_from_elsewhere_whose_name_says_its_update(lab, forked):
    line = loops.command(lab, "accelerate")
    earlier = hf.run_without_us(lab, f"{line} --updates 4")
    lab.campaign(command=line)
    (earlier / "step_4").rename(earlier / "epoch_0")
    assert "say which update it is of" in lab.submit("--from", earlier, expect=2).err
    (earlier / "epoch_0").rename(earlier / "step_4")

    lab.submit("--from", earlier)

    assert (lab.wait()["update"], lab.trained()) == (12, list(range(5, 13)))


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "torch"])
def test_a_rehearsal_finds_it_exact(lab, forked, framework):
    lab.campaign(command=loops.command(lab, framework))
    (report,) = lab.json("submit", lab.file, "--rehearse", "--rehearse-updates", 3)
    assert (report["verdict"], report["stopped_at"]) == ("exact", 4 if framework == "torch" else 3)
    assert "the losses and the weights" in report["summary"]
    assert "trainonce-" not in str(report["notes"])  # what we add to a checkpoint is not the script's doing


@pytest.mark.parametrize(
    ("framework", "package", "name"),
    [
        ("transformers", "transformers.trainer", "_maybe_log_save_evaluate"),
        ("lightning", "lightning", "_last_train_dl_reload_epoch"),
        ("accelerate", "accelerate", "DataLoaderDispatcher"),
    ],
)
def test_a_hook_steps_back_to_the_observer_when_a_private_name_has_moved(lab, forked, framework, package, name):
    lab.campaign(command=loops.command(lab, framework, f"python3 moved.py {package} {name}"))
    lab.plant("pause-7")
    lab.submit()
    loops.crash_at(lab, 7, saved=4)
    shown = lab.wait()

    (saved,) = {4, 5} & {lab.trained()[7] - 1}
    assert lab.trained() == [*range(1, 8), *range(saved + 1, 13)]
    assert (shown["update"], len(json.loads((lab.notes / "weights").read_text())) > 0) == (12, True)
    assert any(name in said and "the hook has stepped back" in said for said in shown["warnings"])


def test_an_export_says_that_the_script_never_saved_its_last_update(lab, forked):
    lab.campaign(command=loops.command(lab, "accelerate", flags="--updates 6"))
    lab.submit()
    lab.wait()
    said = lab.cli("export", "a", "--out", lab.folder / "exported").out
    assert "Fell back to update 4 (the script trained on to update 6" in said


@pytest.mark.parametrize("framework", ["lightning", "torch"])
def test_hook_false_leaves_the_script_alone(lab, forked, framework):
    lab.campaign(command=loops.command(lab, framework), hook=False)
    assert "followed by" not in lab.submit().out
    assert (lab.wait()["checkpoints"], lab.json("updates", "a"), lab.trained()) == ([], [], list(range(1, 13)))
