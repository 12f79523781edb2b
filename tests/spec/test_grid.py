"""`grid`: which arms it makes, and what they are named."""

import pytest

from orchestrator.errors import SpecError

HEAD = "campaign: c\ncluster: local\ncommand: echo\n"


def test_each_combination_is_an_arm_named_by_its_values_as_typed(arms):
    made = arms(HEAD + "seeds: [1]\narms: {trunk: {grid: {lr: [1e-4, 0.00030], decay: [false, true]}}}")
    assert {name: spec.params for name, spec in made.items()} == {
        "trunk-lr=1e-4-decay=false-s1": {"lr": 1e-4, "decay": False},
        "trunk-lr=1e-4-decay=true-s1": {"lr": 1e-4, "decay": True},
        "trunk-lr=0.00030-decay=false-s1": {"lr": 3e-4, "decay": False},
        "trunk-lr=0.00030-decay=true-s1": {"lr": 3e-4, "decay": True},
    }


def test_an_arm_of_a_grid_has_the_science_of_the_one_written_out(arms):
    (swept,) = arms(HEAD + "grid: {lr: [1e-4]}").values()
    assert swept.digest == arms(HEAD + "arms: {a: {params: {lr: 1e-4}}}")["a"].digest


def test_a_dotted_name_is_any_key(arms, lab):
    lab.write("text.txt", "some text " * 500)
    trainer = "trainer: {data: text.txt, schedule: {updates: 2}, optimizer: {clip: 2}}"
    made = arms(f"campaign: c\ncluster: local\n{trainer}\ngrid: {{trainer.optimizer.lr: [1e-4, 3e-4]}}")
    optimizers = {name: (spec.trainer.optimizer.lr, spec.trainer.optimizer.clip) for name, spec in made.items()}
    assert optimizers == {"lr=1e-4": (1e-4, 2), "lr=3e-4": (3e-4, 2)}


def test_keys_that_end_alike_are_named_in_full(arms):
    assert [*arms(HEAD + "grid: {params.a.lr: [1], params.b.lr: [2]}")] == ["params.a.lr=1-params.b.lr=2"]


def test_a_grid_at_the_top_goes_for_every_arm_that_does_not_say_otherwise(arms):
    made = arms(
        HEAD + "grid: {lr: [1, 2]}\n"
        "arms: {all: {}, own: {params: {lr: 3}}, other: {grid: {lr: [4]}}, more: {grid: {wd: [5]}}, none: {grid: null}}"
    )
    assert [*made] == ["all-lr=1", "all-lr=2", "own", "other-lr=4", "more-lr=1-wd=5", "more-lr=2-wd=5", "none"]


@pytest.mark.parametrize(
    ("override", "names"),
    [("params.lr=2", ["lr=2"]), ("grid.lr=[3, 4]", ["lr=3", "lr=4"]), ("grid.wd=[5]", ["lr=1-wd=5", "lr=2-wd=5"])],
)
def test_set_narrows_replaces_or_widens_a_grid(arms, override, names):
    assert [*arms(HEAD + "grid: {lr: [1, 2]}", override)] == names


def test_a_name_is_fit_for_a_folder_and_a_shell_whatever_the_value(arms):
    long = "x" * 100
    made = arms(HEAD + f"grid: {{v: [org/model, 'a b;$c', [0.9, 0.95], null, a{long}, b{long}]}}")
    assert [*made][:4] == ["v=org_model", "v=a_b__c", "v=0.9,0.95", "v=null"]
    assert [len(name) for name in made][4:] == [62, 62]
    assert [spec.params.get("v") for spec in made.values()][:3] == ["org/model", "a b;$c", [0.9, 0.95]]


@pytest.mark.parametrize(
    ("grid", "said"),
    [
        ("[1, 2]", "grid must be a mapping"),
        ("{lr: []}", "lr has no values"),
        ("{lr: '1e-4, 3e-4'}", "needs brackets around its values, as in [1e-4, 3e-4]"),
        ("{lr: [1, 1]}", "Two arms would be named a-lr=1"),
        ("{v: [a/b, a_b]}", "Two arms would be named a-v=a_b"),
        ("{arms.a: [1]}", "arms.a cannot be varied"),
        ("{params..lr: [1]}", "cannot be varied"),
        ("{resources.gpu: [1]}", "gpus"),
        ("{resources.gpus: [1, many]}", "many"),
        ("{env.HF_TOKEN: [hf_abcdefghijklmnop]}", "looks like a secret"),
    ],
)
def test_a_bad_grid_is_refused_by_line(arms, grid, said):
    with pytest.raises(SpecError) as refused:
        arms(HEAD + f"arms:\n  a: {{grid: {grid}}}")
    (problem,) = refused.value.problems
    assert (problem.line, said in problem.message) == (5, True), problem.message


@pytest.mark.parametrize(("axes", "count"), [(5, "100,000"), (30, "1,000,000,000,000,000")])
def test_too_large_a_grid_is_refused_before_any_arm_is_made(arms, axes, count):
    grid = ", ".join(f"x{axis}: {[*range(10)]}" for axis in range(axes))
    with pytest.raises(SpecError, match=f"{count} arms, and one file may make 20,000"):
        arms(HEAD + f"grid: {{{grid}}}")
