"""What the plan promises, and what it remarks on."""

import pytest


def held(lab, **keys):
    lab.campaign(**{"command": "true train.py", **keys})
    return lab.submit("--hold")


def test_a_clean_stop_is_promised_only_to_a_command_that_can_attach(lab):
    lab.write("train.py", "import trainonce")
    said = held(lab, arms={"hooked": {}, "plain": {"command": "sleep 100"}}).out
    assert "plain: Not promised: nothing lost at a planned stop" in said
    assert "hooked: Promised: one trainer at a time; no daemon needed; nothing lost" in said


def test_an_included_file_is_no_new_code_and_only_what_the_command_runs_earns_a_promise(lab):
    lab.write("base.yaml", "until: 2")
    lab.write("plain.py", "import json")
    lab.write("lib/loop.py", "import json, trainonce")
    lab.write("hooked.py", "from lib.loop import run")
    lab.campaign(include="base.yaml", arms={name: {"command": f"python3 {name}.py"} for name in ("plain", "hooked")})

    plan = lab.json("submit", lab.file, "--hold")

    assert [sum(promise["holds"] for promise in arm["promises"]) for arm in plan["arms"]] == [2, 5]
    assert "Nothing to change" in lab.cli("amend", "plain", "--accept", "no edit").out


def test_a_lightning_script_that_imports_transformers_is_not_taken_for_a_hooked_one(lab):
    lab.write("train.py", "from transformers import AutoModel\nfrom lightning import Trainer\n")
    lab.write("hooked.py", "from transformers import (\n    AutoModel,\n    Seq2SeqTrainer,\n)\n")
    lab.campaign(arms={name: {"command": f"python {name}.py"} for name in ("train", "hooked")})
    holds = [[each["holds"] for each in arm["promises"]] for arm in lab.json("submit", lab.file, "--dry-run")["arms"]]
    assert [sum(each) for each in holds] == [2, 5]


LOOP = "import torch\nloss.backward()\ntorch.save(state, path)\n"
ACCELERATE = "accelerator.backward(loss)\naccelerator.save_state(f'step_{steps}')\n"
IN_MID_EPOCH = "accelerator.load_state(path)\npath.replace('step_', '')\naccelerator.skip_first_batches(loader, n)\n"
BY_ITSELF = "It must find its checkpoint by itself, so its first job runs to the limit. Or else set resume_args."
FLAG = "parser.add_argument('-r', '--resume')\n"


@pytest.mark.parametrize(
    ("source", "keys", "said", "promised"),
    [
        ("import pytorch_lightning as pl\ntrainer.fit(model)", {}, "the Lightning hook.", 5),
        ("from lightning.pytorch.cli import LightningCLI", {}, "the Lightning hook.", 5),
        (f"from lightning import Fabric\n{LOOP}{FLAG}", {}, "the observer, and resumed with --resume.", 4),
        (LOOP, {}, f"the observer. {BY_ITSELF}", 4),
        (
            f"import lightning as L\nL.Fabric()\nown.fit(model)\n{LOOP}{FLAG}",
            {},
            "the observer, and resumed with --resume.",
            4,
        ),
        (
            f"optimizer.zero_grad()\nscaler(loss)\ntorch.save(state, path)\n{FLAG}",
            {},
            "the observer, and resumed with --resume.",
            4,
        ),
        (LOOP, {"resume_args": "--load {{checkpoint}}", "stop": {"by": "signal:USR1"}}, "the observer.", 5),
        ("loss.backward()", {"resume_args": "again"}, "the observer.", 2),
        (ACCELERATE + FLAG, {}, "the Accelerate hook, and resumed with --resume.", 4),
        (ACCELERATE + FLAG + IN_MID_EPOCH, {}, "the Accelerate hook, and resumed with --resume.", 5),
        (LOOP, {"hook": False}, None, 2),
        (LOOP, {"watch": {"update": r"step (?P<update>\d+)"}}, None, 2),
    ],
)
def test_the_plan_says_what_will_follow_the_script(lab, source, keys, said, promised):
    lab.write("train.py", source)
    lab.campaign(command="python train.py", **keys)
    (arm,) = lab.json("submit", lab.file, "--dry-run")["arms"]
    assert [note.partition("followed by ")[2] for note in arm["notes"]] == [said] * bool(said)
    assert sum(promise["holds"] for promise in arm["promises"]) == promised


def test_a_new_arm_whose_code_differs_from_its_siblings_says_so(lab):
    lab.write("train.py", "")
    lab.write("pkg/fit.py", "")
    lab.campaign(command="python train.py", seeds=[1, 2])
    lab.submit("--hold", "a-s1")
    assert "code differs" not in lab.submit("--dry-run", "a-s2").out
    lab.write("pkg/fit.py", "edited")
    assert "a-s2: Its code differs from that of c/a-s1 (pkg/fit.py (changed))." in lab.submit("--hold").out


def test_the_next_step_names_the_campaign_only_if_that_means_no_other_arm(lab):
    assert held(lab, seeds=[1, 2]).out.endswith("trainonce resume c\n")
    assert held(lab, seeds=[1, 2, 3]).out.endswith("trainonce resume c/a-s3\n")
