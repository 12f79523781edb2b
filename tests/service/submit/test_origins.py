"""`from` and `--from` at a submit: which parent a branch gets, and what that means for its science."""

import json

import pytest

HEAD = "campaign: c\ncluster: local\ncommand: echo\n"


def origins(lab):
    lab.submit("--hold")
    shown = (lab.show(f"{arm['campaign']}/{arm['name']}") for arm in lab.json("status"))
    return {arm["name"]: (arm["origin"]["arm"], arm["origin"]["update"]) for arm in shown if arm["origin"]}


def digests(lab, *options):
    return {arm["name"]: arm["digest"] for arm in lab.json("submit", lab.file, "--dry-run", *options)["arms"]}


def test_seeds_and_grid_values_pair_up_in_any_order_and_spelling(lab):
    lab.file.write_text(
        HEAD + "seeds: [1, 2]\narms:\n"
        "  cool: {from: trunk@8, grid: {decay: [2], lr: [0.0003, 1e-4]}}\n"
        "  one: {from: trunk, params: {lr: 3e-4}, seeds: [2]}\n"
        "  trunk: {grid: {lr: [1e-4, 3e-4]}, until: 20}\n"
    )
    assert origins(lab) == {
        "cool-decay=2-lr=0.0003-s1": ("c/trunk-lr=3e-4-s1", 8),
        "cool-decay=2-lr=0.0003-s2": ("c/trunk-lr=3e-4-s2", 8),
        "cool-decay=2-lr=1e-4-s1": ("c/trunk-lr=1e-4-s1", 8),
        "cool-decay=2-lr=1e-4-s2": ("c/trunk-lr=1e-4-s2", 8),
        "one-s2": ("c/trunk-lr=3e-4-s2", None),
    }


def test_lists_flags_and_keys_beside_params_pair_up_too(lab):
    grid = {"betas": [[0.9, 1], [0.9, 2]], "tied": [True, False], "env.MODE": ["x", "y"]}
    branch = {"from": "a@2", "params": {"betas": [0.9, 2.0], "tied": False}, "env": {"MODE": "x"}}
    lab.campaign(command="echo", arms={"a": {"grid": grid}, "b": branch})
    assert origins(lab) == {"b": ("c/a-betas=0.9,2-tied=false-MODE=x", 2)}


def test_one_parent_serves_every_seed_and_a_grid_may_vary_the_update(lab):
    branch = {"from": "trunk@{{params.at}}", "grid": {"at": [4, 8]}, "seeds": [7]}
    lab.campaign(command="echo", arms={"trunk": {}, "b": branch})
    assert origins(lab) == {"b-at=4-s7": ("c/trunk", 4), "b-at=8-s7": ("c/trunk", 8)}


def test_a_parent_may_be_of_another_campaign(lab):
    lab.campaign(command="echo", campaign="base", seeds=[1, 2])
    lab.submit("--hold")
    lab.campaign(command="echo", arms={"b": {"from": "base/a@1_000", "seed": 2}})
    assert origins(lab) == {"b": ("base/a-s2", 1000)}


@pytest.mark.parametrize(
    ("branch", "said"),
    [
        ("from: b@2", "a cycle: b from b"),
        ("from: trunk@0", "is not an origin"),
        ("from: trunk@soon", "is not an origin"),
        ("from: a/b/c", "is not an origin"),
        ("from: [trunk]", "from must be"),
        ("from: 'trunk@{{params.at}}'", "{{params.at}} has no value here"),
        ("from: trnk@2", "Did you mean trunk"),
        ("from: other/trunk", "no arm other/trunk"),
        ("from: trunk@2, seed: 1", "could be any of trunk-lr=1-s1, trunk-lr=2-s1"),
        ("from: trunk@2, seed: 1, params: {lr: 3}", "has no arm with its seed and grid values"),
        ("from: trunk-lr=1@2, seed: 3", "has no arm with its seed and grid values"),
        ("from: trunk-lr=1-s1@21", "that arm ends at update 20"),
        ("from: trunk-lr=1-s1@8, until: 8", "Give it a later end"),
        ("from: trunk-lr=1-s1@8, hook: false, resources: {gpus: 2}", "cannot go from 1 rank to 2"),
    ],
)
def test_a_bad_origin_is_refused_by_line_and_nothing_is_recorded(lab, branch, said):
    lab.file.write_text(HEAD + f"arms:\n  trunk: {{grid: {{lr: [1, 2]}}, seeds: [1, 2], until: 20}}\n  b: {{{branch}}}")
    error = lab.submit("--hold", expect=2).err
    assert ("campaign.yaml:6:" in error, said in error, lab.json("status")) == (True, True, []), error


def test_a_longer_cycle_is_named_at_the_line_that_closes_it(lab):
    lab.file.write_text(HEAD + "seeds: [1, 2]\narms:\n  x: {from: y@1}\n  y: {from: c/z@1}\n  z: {from: x@1}\n")
    assert "campaign.yaml:8: from: that makes a cycle: x from y from z from x" in lab.submit(expect=2).err


def test_a_cycle_through_arms_on_record_is_refused(lab):
    lab.campaign(command="echo", arms={"a": {}, "b": {"from": "a@2"}})
    lab.submit("--hold")
    lab.campaign(command="echo", arms={"a": {"from": "b@4"}})
    assert "that makes a cycle" in lab.submit("--restart", expect=2).err


def test_arms_that_differ_only_in_their_origins_are_no_twins(lab):
    arms = {"a": {}, "other": {"params": {"x": 1}}}
    arms |= {"early": {"from": "a@2"}, "late": {"from": "a@4"}, "last": {"from": "a"}, "aunt": {"from": "other@2"}}
    lab.campaign(command="echo", arms=arms)
    assert len(set(digests(lab).values())) == 6

    lab.campaign(command="echo", arms={**arms, "again": {"from": "c/a@2"}})
    assert "c/again has the same science and code as c/early" in lab.submit("--dry-run", expect=3).err


def test_another_origin_for_an_arm_on_record_is_a_change_of_science(lab):
    lab.campaign(command="echo", arms={"a": {}, "b": {"from": "a@2"}})
    lab.submit("--hold")
    assert "Nothing is new" in lab.submit().out
    lab.campaign(command="echo", arms={"a": {}, "b": {"from": "a@4"}})
    assert "2 -> 4" in lab.submit(expect=3).err


def test_what_from_continues_is_part_of_the_science_wherever_it_lies(lab):
    def source(name, weight):
        folder = lab.folder / name / "checkpoint-4"
        folder.mkdir(parents=True)
        header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
        (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes([weight]))
        (folder / "done").touch()
        return "--from", folder.parent

    lab.campaign(command="echo", checkpoints={"path": "checkpoint-{update}", "require": "done"})
    fresh, one, copy, other = (
        digests(lab, *options)["a"] for options in ((), source("one", 1), source("copy", 1), source("other", 2))
    )
    assert (len({fresh, one, other}), copy) == (3, one)


def test_labels_evaluations_and_budgets_are_no_science(lab):
    lab.campaign(command="echo")
    plain = digests(lab)
    best = {"best": {"metric": "accuracy", "mode": "max"}}
    lab.campaign(command="echo", tags=["x"], note="y", evaluate="echo", policy={"max_gpu_hours": 1}, checkpoints=best)
    assert digests(lab) == plain
