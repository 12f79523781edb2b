"""`results`, `updates` of several arms, and the filters that they share with `status`, on written records."""

import csv
import io
import sys
from unittest import mock

import pytest
from support import showcase
from support.campaigns import states
from support.showcase import Job

from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.cli.output import arms as arms_output
from orchestrator.model.records import Due, Evaluated, Saved

LOSSES = {(1, 1): 3.0, (1, 2): 5.0, (2, 1): 1.0, (2, 2): 2.0, (3, 1): 0.5, (3, 2): "NaN"}  # by rate and seed


def write(lab, name, metrics, jobs=None, seed=0, params=None, **keys):
    jobs, params = jobs or [Job(4, "finished")], params or {}
    keys |= {"seed": seed, "params": params, "science": {"params": params, "seed": seed}}
    report = metrics if callable(metrics) else lambda _: metrics
    return showcase.write_arm(lab.folder / "runs", "c", name, jobs, jobs[-1].last, metrics=report, **keys)


@pytest.fixture
def sweep(lab):
    for (rate, seed), loss in LOSSES.items():
        metrics = {"loss": loss, "accuracy": rate / 10 + seed / 100}
        write(lab, f"lr={rate}-s{seed}", metrics, seed=seed, params={"rate": rate, "size": "small"})
    showcase.load(lab)


def names(lab, *options):
    return [row["name"] for row in lab.json("results", *options)]


def table(lab, *arguments):
    return list(csv.DictReader(io.StringIO(lab.cli(*arguments, "--csv").out)))


def test_each_metric_has_its_last_value_that_counts_however_long_ago(database_url, lab):
    def report(update):
        rare = {"first": 1.5} if update == 1 else {"gone": "NaN"} if update == 1500 else {}
        return {"loss": 1 / update, **rare, **({"sparse": update} if update % 700 == 0 else {})}

    write(lab, "a", report, [Job(2900, "node_failure", saved=2500), Job(2750, "finished")])
    showcase.load(lab)

    metrics = {"first": 1.5, "gone": "NaN", "loss": 1 / 2750, "sparse": 2100}
    row = {"campaign": "c", "name": "a", "state": "completed", "seed": 0, "params": {}, "update": 2750}
    assert lab.json("results") == [{**row, "metrics": metrics}]


def test_the_evaluation_of_the_latest_update_gives_a_metric_whichever_ended_last(lab):
    directory = write(lab, "a", {"loss": 1.0}, evaluate="true")
    for number, (update, metrics) in enumerate([(4, {"accuracy": 0.4}), (2, {"accuracy": 0.2, "early": 2})], 1):
        evaluation = EvaluationDirectory(directory, number)
        evaluation.begin(Due(checkpoint=Saved(update=update, path="p", seal="s"), time=number, requests=0))
        evaluation.conclude(Evaluated(metrics=metrics, time=number, job_id=str(number), gpu_seconds=0))
    showcase.load(lab)
    assert lab.json("results")[0]["metrics"] == {"accuracy": 0.4, "early": 2, "loss": 1.0}


def test_sort_puts_the_best_first_and_what_has_diverged_last(lab, sweep):
    by_loss = ["lr=3-s1", "lr=2-s1", "lr=2-s2", "lr=1-s1", "lr=1-s2"]
    assert names(lab, "--sort", "loss") == [*by_loss, "lr=3-s2"]
    assert names(lab, "--sort", "loss", "--reverse") == [*reversed(by_loss), "lr=3-s2"]
    assert names(lab, "--sort", "accuracy")[:2] == ["lr=3-s2", "lr=3-s1"]
    for option in ("--sort", "--metric"):
        assert "Did you mean accuracy" in lab.cli("results", option, "acuracy", expect=2).err


def test_the_mode_of_checkpoints_best_says_which_end_of_a_metric_wins(lab):
    best = {"best": {"metric": "elo", "mode": "max"}}
    for elo in (1, 2):
        write(lab, f"elo-{elo}", {"loss": elo, "elo": elo}, params={"x": elo}, checkpoints=best)
    showcase.load(lab)
    assert names(lab, "--sort", "elo") == names(lab, "--group") == ["elo-2", "elo-1"]


def test_group_gives_the_spread_over_seeds_and_a_diverged_seed_cannot_win(lab, sweep):
    groups = lab.json("results", "--group")
    assert [(each["name"], each["seeds"], each["wins_by"]) for each in groups] == [
        ("lr=2", [1, 2], "loss"),
        ("lr=1", [1, 2], None),
        ("lr=3", [1, 2], None),
    ]
    assert groups[1]["metrics"]["loss"] == {"count": 2, "mean": 4, "std": 2**0.5, "min": 3, "max": 5}
    said = lab.cli("results", "--group").out
    assert "lr=2 wins, with the lowest loss: 1.5 ± 0.71 over 2 seeds. Next is lr=1, with 4 ± 1.4." in said
    assert "not finite" in said
    assert "lr=3 wins, with the highest accuracy" in lab.cli("results", "--group", "--sort", "accuracy").out
    assert [row["loss.mean"] for row in table(lab, "results", "--group")] == ["1.5", "4.0", ""]


def test_a_group_is_the_arms_of_a_submit_that_differ_only_in_their_seeds(lab):
    arms = {"a": {}, "b": {"from": "a@2"}, "later": {"from": "a@4"}}
    lab.campaign(command="echo {{seed}} {{arm}} {{params.lr}}", grid={"lr": [1, 2]}, seeds=[1, 2], arms=arms)
    lab.submit("--hold")
    groups = {each["name"]: each["seeds"] for each in lab.json("results", "--group")}
    assert groups == {f"{arm}-lr={lr}": [1, 2] for arm in arms for lr in (1, 2)}


def test_arms_that_differ_only_in_their_code_are_not_averaged(lab):
    for name in ("before", "after"):
        lab.write("train.py", f"# {name}")
        lab.campaign(command="true", seeds=[1, 2], arms={name: {}})
        lab.submit("--hold")
    assert {each["name"]: each["seeds"] for each in lab.json("results", "--group")} == {
        "before": [1, 2],
        "after": [1, 2],
    }


def test_a_param_that_is_named_seed_is_shown_beside_the_arms_seed(lab):
    lab.campaign(command="echo {{params.seed}}", grid={"seed": [5, 6]})
    assert "write `seeds`" in lab.submit("--hold").out
    assert [(row["seed"], row["params.seed"]) for row in table(lab, "results")] == [("0", "5"), ("0", "6")]


def test_the_table_has_the_params_that_differ_and_the_metrics_that_are_asked_for(lab, sweep):
    assert lab.cli("results").out.split("\n")[0].split() == ["ARM", "STATE", "UPDATE", "rate", "accuracy", "loss"]
    rows = [line.split() for line in lab.cli("results", "lr=1", "--metric", "loss").out.splitlines()]
    assert rows[1:] == [["c/lr=1-s1", "completed", "4", "3"], ["c/lr=1-s2", "completed", "4", "5"]]


def test_in_csv_numbers_stay_numbers_and_users_text_stays_text(lab):
    params = {"=key": "=1+1", "shift": -1, "text": 'a,"b"\nc', "name": "@x", "loss": "l2", "nested": {"betas": [1, 2]}}
    write(lab, "=a", {"loss": -0.5, "+gain": 1, "update": 9}, params=params)
    showcase.load(lab)
    assert table(lab, "results") == [
        {
            "campaign": "c",
            "name": "'=a",
            "state": "completed",
            "seed": "0",
            "update": "4",
            "'=key": "'=1+1",
            "shift": "-1",
            "text": 'a,"b" c',
            "params.name": "'@x",
            "params.loss": "l2",
            "nested.betas": "[1, 2]",
            "'+gain": "1",
            "loss": "-0.5",
            "metrics.update": "9",
        }
    ]


def test_updates_of_several_arms_name_their_arms(lab, sweep):
    rows = [(row["arm"], row["update"], row["loss"]) for row in table(lab, "updates", "lr=1-s2", "lr=2-s1")]
    assert rows == [
        (arm, str(n), loss) for arm, loss in (("c/lr=1-s2", "5.0"), ("c/lr=2-s1", "1.0")) for n in (1, 2, 3, 4)
    ]
    assert {row["arm"] for row in lab.json("updates", "lr=1")} == {"c/lr=1-s1", "c/lr=1-s2"}
    assert "c/lr=1-s2" in lab.cli("updates", "lr=1").out
    assert "arm" not in {*lab.json("updates", "lr=1-s1")[0], *table(lab, "updates", "lr=1-s1")[0]}


@pytest.fixture
def varied(lab):
    arms = {
        "a": {"params": {"lr": 1e-4, "decay": True, "model": {"size": "4B"}}, "tags": ["paper", "old"]},
        "b": {
            "params": {"lr": 3e-4, "decay": False, "betas": [0.9, 0.95], "id": 2**53 + 1},
            "tags": "paper",
            "seed": 2,
        },
        "c": {"params": {"lr": "auto"}, "seed": 1},
    }
    lab.campaign(command="true", campaign="varied", arms=arms)
    lab.submit("--hold")
    lab.cli("cancel", "c")


def test_status_and_results_select_by_state_tag_and_params(database_url, lab, varied):
    selected = {
        "--state cancelled": "c",
        "--state HELD,cancelled": "abc",
        "--state running": "",
        "--tag paper": "ab",
        "--tag paper --tag old": "a",
        "--where lr=3e-4": "b",
        "--where params.lr=0.0003": "b",
        "--where lr!=3e-4": "ac",
        "--where lr>1e-4": "b",
        "--where lr<=3e-4 --where decay=True": "a",
        "--where lr=auto": "c",
        "--where size=4B": "a",
        "--where betas=0.9,0.95": "b",
        "--where betas=[0.9,0.95]": "b",
        "--where seed>=1": "bc",
        f"--where id={2**53}": "",
        "a c --tag paper": "a",
    }
    assert {options: "".join(states(lab, *options.split())) for options in selected} == selected
    assert names(lab, "--tag", "paper", "--where", "decay=false", "--state", "held") == ["b"]
    assert lab.cli("status", "--tag", "none").out == "No arm matches.\n"


def test_a_bad_selection_says_what_to_write(lab, varied):
    errors = {
        "--state faild": "Did you mean failed",
        "--where lr": "KEY=VALUE",
        "--where decy=1": "Did you mean decay",
        "--watch --json": "Choose one",
    }
    for options, said in errors.items():
        assert said in lab.cli("status", *options.split(), expect=2).err


def watch(lab, *between_looks):
    steps = iter(between_looks)

    def pause(_):
        if (step := next(steps, None)) is None:
            raise KeyboardInterrupt
        step()

    with mock.patch.object(arms_output, "time", mock.Mock(sleep=pause, strftime=lambda _: "noon")):
        return lab.cli("status", "--watch", "--state", "held").out


def test_watch_prints_the_table_again_only_when_it_has_changed(lab, varied):
    tables = watch(lab, lambda: None, lambda: lab.cli("cancel", "a"), lambda: None).strip().split("\n\n")
    arms = [[line.split()[0] for line in each.splitlines()[1:]] for each in tables]
    assert arms == [["varied/a", "varied/b"], ["varied/b"]]


def test_on_a_terminal_watch_draws_what_fits(lab, varied, monkeypatch):
    monkeypatch.setenv("LINES", "4")
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setattr(arms_output, "sys", mock.Mock(wraps=sys, stdout=mock.Mock(isatty=lambda: True)))
    _, *screens = watch(lab, lambda: None).split("\x1b[H\x1b[J")
    lines = screens[0].splitlines()
    assert (len(screens), lines[0], len(lines), max(map(len, lines))) == (2, "noon  2 held", 3, 20)
