"""Other shapes and another number of ranks, as the verbs take or refuse them. Nothing trains."""

import time
from pathlib import Path

import pytest

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.job.start.launch import plan_after
from orchestrator.model.past_shapes import shape_that_saved
from orchestrator.model.records import Ending, Intent, Start
from trainonce.saving.seal import Seal, contents, measure, write_seal
from trainonce.storage import outline_of

WILLING = "import trainonce\nrun = trainonce.attach(any_world_size=True)\n"
DIFFER = "bytes differ from an unbroken run's"


def directory(lab, arm="a"):
    return ArmDirectory(Path(lab.show(arm)["directory"])).attempts()[-1]


def ranks(lab, arm="a"):
    """What it has, what its batch is written for, and whether a job may resume a checkpoint of another number."""
    spec = directory(lab, arm).history().spec
    return spec.resources.world_size, spec.written_for, spec.changes_ranks


def script(lab, source=WILLING, **keys):
    lab.write("train.py", source)
    lab.campaign(**{"command": "python3 train.py", "launch": "rank", "resources": {"ranks": 2}, **keys})


def trainer(lab, count=2, **keys):
    """An epoch has 48 samples, and an update on two ranks 8."""
    lab.write("text.txt", "x" * (48 * 8 + 1))
    settings = {"data": "text.txt", "model": {"gpt": {"context": 8}}, "batch": {"micro": 2, "accumulation": 2}}
    lab.campaign(trainer={**settings, "schedule": {"updates": 6}}, resources={"ranks": count}, **keys)


def test_an_accepted_change_keeps_the_batch_through_later_amendments_and_a_change_back(lab):
    script(lab)
    lab.submit("--hold")
    digest = lab.show()["digest"]
    assert "Add `--accept REASON`" in lab.cli("amend", "a", "--set", "resources.ranks=4", expect=3).err
    assert ranks(lab) == (2, 2, False)

    lab.cli("amend", "a", "--set", "resources.ranks=4", "--accept", "a free node")
    assert DIFFER in lab.events("amend")[0]
    lab.cli("amend", "a", "--set", "resources.time=1h")
    lab.cli("amend", "a", "--set", "env.A=1", "--accept", "why")
    lab.cli("amend", "a", "--set", "env.A=null", "--accept", "why")
    assert (ranks(lab), lab.show()["digest"]) == ((4, 2, True), digest)

    assert "`--accept REASON` takes it" in lab.submit().out
    assert "from 4 to 2" in lab.submit("--amend", expect=3).err
    lab.submit("--accept", "back")
    assert ranks(lab) == (2, 2, True)
    assert "Differs" not in lab.submit().out


def test_listing_an_alternative_is_consent_and_its_checkpoints_outlast_it(lab):
    script(lab)
    lab.submit("--hold")
    lab.cli("amend", "a", "--set", "resources.alternatives=[{ranks: 4}]")
    assert "It trains on 2 or 4 ranks" in lab.events("amend")[0]
    lab.submit("--amend")
    assert ("alternatives" in lab.show()["resources"], ranks(lab)) == (False, (2, 2, True))


@pytest.mark.processes
def test_a_restart_keeps_the_batch_unless_it_takes_other_ranks_or_the_file(lab):
    script(lab, cluster="local", gate="false")
    lab.submit("--hold")
    lab.cli("amend", "a", "--set", "resources.ranks=4", "--accept", "why")
    planned = lab.cli("restart", "a", "--yes", "--set", "resources.ranks=3").out
    assert ("now count for 3 ranks, and not for 2" in planned, ranks(lab)) == (True, (3, 3, False))

    lab.cli("amend", "a", "--set", "resources.ranks=1", "--accept", "why")
    lab.cli("restart", "a", "--yes")
    assert ranks(lab) == (1, 3, True)
    lab.submit("--restart", "--hold")
    assert ranks(lab) == (2, 2, False)


@pytest.mark.parametrize("count", [1, 4])
def test_epochs_and_the_supply_of_data_follow_the_batch_that_is_kept(lab, count):
    trainer(lab, until="1 epoch")
    lab.submit("--hold")
    trainer(lab, count, until="1 epoch")
    said = lab.submit("--accept", "why").out
    assert ("the global batch of 8" in said, "6 updates an epoch" in said, lab.show()["until"]) == (True, True, 6)
    assert "Differs" not in lab.submit().out
    lab.cli("amend", "a", "--set", "until=0.5 epochs")
    assert (lab.show()["until"], ranks(lab)) == (3, (count, 2, True))
    lab.cli("amend", "a", "--set", "resources.ranks=3", "--accept", "its ranks can take uneven shares")
    assert (lab.show()["until"], ranks(lab)) == (3, (3, 2, True))


def test_a_branch_has_the_batch_of_its_parent_unless_its_own_comes_to_the_same(lab):
    wider = {"from": "a@2", "resources": {"ranks": 4}, "until": "1 epoch"}
    same = {"from": "a@3", "trainer": {"optimizer": {"lr": 1}}}
    trainer(lab, arms={"a": {}, "b": wider, "c": {**wider, "trainer": {"batch": {"accumulation": 1}}}, "d": same})
    assert [arm["until"] for arm in lab.json("submit", lab.file, "--hold")["arms"]] == [6] * 4
    assert [ranks(lab, f"c/{arm}") for arm in "bcd"] == [(4, 2, True), (4, 4, True), (2, 2, False)]
    assert [arm["notes"][:-1] for arm in lab.json("submit", lab.file)["arms"]] == [[]] * 4  # but that each is held


def save(folder, update, ranks):
    (checkpoint := folder / f"checkpoint-{update}").mkdir(parents=True)
    (checkpoint / "weights").write_text("1")
    write_seal(checkpoint, Seal(update, measure(checkpoint, contents(checkpoint)), {"world_size": ranks}))


def test_a_run_from_elsewhere_keeps_the_batch_of_the_ranks_that_saved_it(lab):
    script(lab)
    save(old := lab.folder / "old", 4, ranks=8)
    assert "Or add `--accept REASON`" in lab.submit("--hold", "--from", old, expect=3).err
    assert "its settings give on 8" in lab.submit("--hold", "--from", old, "--accept", "fewer here").out
    assert "Differs" not in lab.submit("--from", old).out
    assert ranks(lab) == (2, 8, True)


@pytest.mark.processes
def test_a_rollback_may_change_the_ranks(lab):
    script(lab, gate="false")
    lab.submit("--hold")
    save(Path(lab.show()["output"]), 4, ranks=2)
    narrower = ("rollback", "a", "--to", "4", "--yes", "--set", "resources.ranks=1")
    assert "Add `--accept REASON`" in lab.cli(*narrower, expect=3).err
    assert (DIFFER in lab.cli(*narrower, "--accept", "why").out, ranks(lab)) == (True, (1, 2, True))


def test_the_batch_of_a_launcher_that_chose_for_itself_counts_for_what_it_started(lab):
    script(lab, command="torchrun --nproc_per_node=2 train.py", launch="node", resources={})
    lab.submit("--hold")
    lab.cli("amend", "a", "--set", "resources.ranks=2", "--accept", "say so")
    assert ranks(lab)[:2] == (2, 2)


@pytest.mark.parametrize(
    ("source", "keys", "said"),
    [
        ("import trainonce\ntrainonce.attach()", {}, "call trainonce.attach(any_world_size=True)"),
        ("loss.backward()", {}, "only followed by the observer"),
        ("loss.backward(); accelerator.save_state()", {}, "only followed by the Accelerate hook"),
        ("from transformers import Trainer", {"hook": False}, "has no hook"),
        ("", {"checkpoints": {"path": "step-{update}"}}, "has no hook"),
        (WILLING, {"command": "torchrun --nproc-per-node 2 train.py"}, "Write --nproc-per-node {{ranks}} in"),
        (WILLING, {"command": "torchrun --nproc_per_node={{params.n}} train.py", "params": {"n": 2}}, "would have 4"),
        (WILLING, {"command": "accelerate launch --num_processes=2 train.py"}, "--num_processes={{world_size}}"),
        (WILLING, {"links": {"saves": "{{output}}/{{world_size}}"}}, "would look elsewhere"),
    ],
)
def test_what_is_known_not_to_work_is_refused_at_submit_and_at_amend(lab, source, keys, said):
    script(lab, source, **keys, resources={"ranks": 2, "alternatives": [{"ranks": 4}]})
    error = lab.submit("--hold", expect=2).err
    assert ("campaign.yaml:1:" in error, said in error, lab.json("status")) == (True, True, []), error

    script(lab, source, **keys, resources={"ranks": 2, "alternatives": [{"time": "1h"}]})
    lab.submit("--hold")
    assert said in lab.cli("amend", "a", "--set", "resources.alternatives={ranks: 4}", expect=3).err
    assert said in lab.cli("amend", "a", "--set", "resources.ranks=4", "--accept", "why", expect=3).err
    assert ranks(lab) == (2, 2, False)


RACE = """campaign: c
cluster: local
command: torchrun --standalone --nproc_per_node={{ranks}} train.py
arms: {a: {}}
resources:
  gpus: 2
  time: 1h
  sbatch: [--gres=gpu:2]
  alternatives:
    - {account: 007, time: 2h}
    - %s
"""


def test_the_plan_covers_every_shape(lab):
    lab.write("train.py", WILLING)
    lab.file.write_text(RACE % "{nodes: 2, gpus: 3, sbatch: [--comment=TOKEN=hunter2hunter2]}")
    said = lab.submit("--hold").out
    assert "also queued with {time: 2h, account: 007} and {nodes: 2, gpus: 3, sbatch: [" in said
    for part in ("asks for 6 GPU-hours", "each node would train alone", "It trains on 2 or 6 ranks", DIFFER):
        assert part in said
    assert "hunter2" not in said + lab.cli("show", "a").out + lab.cli("show", "a", "--json").out
    assert "hunter2" not in outline_of(directory(lab).paths.record).read_text()
    assert "each node would train alone" in lab.cli("doctor", lab.file, expect=None).out


@pytest.mark.parametrize(
    ("alternative", "said"),
    [
        ("{gpus: 4}", "resources.alternatives[1]: --gres=gpu:2 does not come to the 4"),
        ("{gpu: 4}", "Did you mean gpus"),
        ("{gpus: 'h100:4'}", "the type as gpu_type"),
        ("{sbatch: [--time=1]}", "use resources.time"),
        ("{alternatives: []}", "is not a known key"),
        ("h100", "must be a mapping"),
    ],
)
def test_a_bad_alternative_is_refused_by_its_line(lab, alternative, said):
    lab.write("train.py", WILLING)
    lab.file.write_text(RACE % alternative)
    error = lab.submit(expect=2).err
    assert ("campaign.yaml:11:" in error, said in error) == (True, True), error


def test_logs_and_errands_go_by_the_shape_that_each_job_had(lab):
    script(lab, after="echo {{world_size}} ranks")
    lab.submit("--hold")
    arm, now = directory(lab), time.time()
    for number, (count, sealed) in enumerate([(3, 4), (5, 8), (2, 8)], 1):
        shape = arm.history().spec.resources.model_copy(update={"ranks": count})
        arm.intend(number, Intent(token=f"t{number}", name=f"n{number}", time=now, resources=shape))
        arm.start(number, Start(time=now, job_id=str(number), nodes="here"))
        arm.allocation(number).log(count - 1).write_text(f"the last of {count}\n")
        arm.end(number, Ending(outcome="time_limit", reason="Stopped.", time=now, sealed=sealed))
    lab.cli("amend", "a", "--set", "resources.ranks=1", "--accept", "why")

    assert (lab.cli("logs", "a", "--rank", "4").out, lab.show()["logs"]) == ("the last of 5\n", 5)
    assert "from 0 to 4" in lab.cli("logs", "a", "--rank", "5", expect=None).err
    assert shape_that_saved(arm.history(), 4).ranks == 3
    assert "echo 5 ranks" in plan_after(arm.history(), 3, None, "localhost")
