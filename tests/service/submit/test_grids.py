"""Submitting a grid, and the plan of a whole campaign."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
from support import showcase
from support.waiting import until

COMMAND = "echo {{params.lr}}"


def planned(lab, *arguments):
    return lab.json("submit", lab.file, "--dry-run", *arguments)


def test_adding_a_value_records_only_the_new_arms(lab):
    lab.campaign(command=COMMAND, seeds=[1, 2], arms={"a": {"grid": {"lr": [1, 3]}}})
    lab.submit("--hold")

    lab.campaign(command=COMMAND, seeds=[1, 2], arms={"a": {"grid": {"lr": [1, 2, 3]}}})

    plan = lab.json("submit", lab.file, "--hold")
    assert [arm["name"] for arm in plan["arms"] if arm["new"] or arm["action"]] == ["a-lr=2-s1", "a-lr=2-s2"]
    assert (plan["campaign_size"], "Nothing is new" in lab.submit().out) == (6, True)


def test_a_value_that_is_typed_otherwise_is_a_twin(lab):
    text = f"campaign: c\ncluster: local\ncommand: {COMMAND}\ngrid: {{lr: [1e-4]}}"
    lab.file.write_text(text)
    lab.submit("--hold")
    lab.file.write_text(text.replace("1e-4", "0.0001"))
    assert "c/lr=0.0001 has the same science and code as c/lr=1e-4" in lab.submit("--hold", expect=3).err


def test_a_name_may_leave_out_the_last_values_and_the_seed(lab):
    grid = {"lr": [1, 10], "wd": [0, 1]}
    lab.campaign(command=COMMAND, seeds=[1], arms={"a": {"grid": grid}, "a-long": {"params": {"lr": 5}}})
    meant = {
        "a": ["a-lr=1-wd=0-s1", "a-lr=1-wd=1-s1", "a-lr=10-wd=0-s1", "a-lr=10-wd=1-s1"],
        "a-lr=1": ["a-lr=1-wd=0-s1", "a-lr=1-wd=1-s1"],
        "c/a-lr=10-wd=1": ["a-lr=10-wd=1-s1"],
    }
    assert {name: [arm["name"] for arm in planned(lab, name)["arms"]] for name in meant} == meant
    lab.submit("--hold")
    assert {name: [arm["name"] for arm in lab.json("status", name)] for name in meant} == meant


def test_a_list_under_params_gets_a_hint_only_if_it_looks_like_a_sweep(lab):
    params = "params: {lr: [1e-4, 3e-4], betas: [0.9, 0.95], dropout: [0.1, 0.1], wd: [0]}"
    lab.file.write_text(f"campaign: c\ncluster: local\ncommand: echo\n{params}\narms: {{a: {{}}}}")
    (hint,) = (note for note in planned(lab)["arms"][0]["notes"] if "grid" in note)
    assert "write `grid: {lr: [1e-4, 3e-4]}`" in hint


@pytest.mark.parametrize(
    ("keys", "same"),
    [({"command": "echo"}, True), ({"command": "echo {{seed}}"}, False), ({"env": {"SEED": "{{seed}}"}}, False)],
)
def test_seeds_that_never_reach_the_script_are_said_to_train_one_run(lab, keys, same):
    lab.campaign(**{"command": "echo", **keys}, seeds=[1, 2])
    assert lab.submit("--dry-run").out.count("EVERY SEED TRAINS THE SAME RUN") == same


def test_a_key_of_a_grid_that_nothing_uses_is_named(lab):
    lab.campaign(command=COMMAND, arms={"a": {"grid": {"lr": [1, 2], "learning_rate": [1, 2]}}})
    (note,) = (note for note in planned(lab)["arms"][0]["notes"] if "SAME RUN" in note)
    assert "{{params.learning_rate}}" in note


def test_the_plan_of_200_arms_fits_a_screen(lab):
    grid = {"lr": [*range(20)], "optimizer": ["adamw", "muon"]}
    keys = {"resources": {"gpus": 2, "time": "90m"}, "policy": {"max_gpu_hours": 10}}
    lab.campaign(command=COMMAND, seeds=[1, 2, 3, 4, 5], arms={"a": {"grid": grid}}, **keys)

    said = lab.submit("--dry-run").out

    assert len(said.splitlines()) <= 50, said
    assert said.splitlines()[1].split()[:4] == ["c/a-lr=0-optimizer=adamw-s1", "and", "others", "200"]
    assert "optimizer (adamw, muon); seed (1, 2, 3, 4, 5)." in said
    assert "asks for 600 GPU-hours in all. Their budgets come to 2,000." in said
    assert said.count("--- job script of") == 1


@pytest.mark.parametrize(
    ("keys", "checkpoints"),
    [
        ({}, 4),
        ({"checkpoints": {"keep": 3, "pin": [7], "best": {"metric": "loss", "mode": "min"}}}, 10),
        ({"checkpoints": {"keep": "all", "every": 30}}, 8),
        ({"arms": {"a": {}, "b": {"from": "a@50"}}}, 10),
    ],
)
def test_the_plan_estimates_the_space_once_a_checkpoint_of_the_campaign_is_known(lab, keys, checkpoints):
    lab.campaign(command=COMMAND, grid={"lr": [1, 2]}, until=100, **keys)
    assert planned(lab)["space"] is None
    showcase.write_arm(lab.folder / "runs", "c", "first", [showcase.Job(5, "finished")], 5)
    showcase.load(lab)

    def plan_with(free):
        with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=free)):
            return planned(lab)

    space = checkpoints * 56_000_000_000
    enough, too_little = plan_with(space), plan_with(space - 1)
    assert (enough["space"], "will take about" in enough["notes"][0]) == (space, True)
    assert ["ARE FREE" in plan["notes"][0] for plan in (enough, too_little)] == [False, True]


@pytest.mark.processes
def test_a_script_gets_no_path_with_an_equals_sign_also_after_a_rename(lab):
    lab.write(
        "split.py",
        "import sys\nfor word in sys.argv[1:]:\n    _, out = word.split('=')\n    open(f'{out}/seen', 'a').write('x')",
    )
    lab.campaign(command="python3 split.py --out={{output}}", arms={"a": {"grid": {"lr": [1]}}})
    lab.submit()
    assert Path(lab.wait()["output"], "seen").read_text() == "x"
    until(lambda: not lab.show()["active"], "its jobs to leave")

    lab.cli("rename", "a", "b=2")
    lab.cli("restart", "b=2")

    assert Path(lab.wait(arm="b=2")["output"], "seen").read_text() == "x"
    until(lambda: not lab.show("b=2")["active"], "its jobs to leave")
    lab.cli("delete", "b=2", "--yes")
    assert [*(lab.project / "runs/.trainonce/arms").iterdir()] == []
