"""The commands of the how-to pages run as written. Only what stands for the reader's own things is replaced."""

import io
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from manual.pages import CHECKOUT, PAGES, README, blocks
from support import campaigns
from support.lab import SCRIPTS

# These need a terminal or never end. The tests of `join` and of the service run them.
RUN_ELSEWHERE = ("trainonce serve", "trainonce join", "trainonce tick --install")
TESTED = """
    change-an-arm check-before-a-long-run continue-a-run edit-a-checkpoint export-weights follow-an-arm
    finish-sooner-on-a-busy-cluster
    import-a-job-script manage-the-database move-to-another-cluster roll-back-after-a-spike run-a-wsd-campaign
    run-any-script run-the-service tidy-up train-in-an-interactive-job upgrade use-the-built-in-trainer
    work-from-a-laptop
"""
SCRIPT = """
import json, struct, trainonce
run = trainonce.attach()
for update in run.updates(10):
    run.report(update, loss=1 / update)
    if run.should_save():
        with run.saving() as folder:
            header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
            (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
"""
TORCH_LOOP = """
import argparse, pathlib, torch
parser = argparse.ArgumentParser()
parser.add_argument("--out_dir", type=pathlib.Path)
parser.add_argument("--resume")
options = parser.parse_args()
weight = torch.nn.Parameter(torch.ones(1))
optimizer, start = torch.optim.SGD([weight], lr=0.1), 0
if options.resume:
    saved = torch.load(options.resume)
    weight.data, start = saved["weight"], saved["step"]
for step in range(start + 1, 21):
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()
    if step % 2 == 0:
        torch.save({"weight": weight.data, "step": step}, options.out_dir / f"step_{step}.pt")
"""


def commands_of(page):
    text = "".join(blocks("sh", page if page in PAGES else f"how-to/{page}.md"))
    return [line for line in re.findall(r"^trainonce .*", text, re.MULTILINE) if not line.startswith(RUN_ELSEWHERE)]


def run(lab, lines, mine=()):
    assert lines
    for line in lines:
        for theirs, ours in dict(mine).items():
            line = re.sub(rf"(?<![\w-]){re.escape(theirs)}(?![\w-])", str(ours), line)
        said = lab.cli(*shlex.split(line, comments=True)[1:])
    return said.out


@pytest.fixture
def project(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    lab.write("train.py", SCRIPT)
    lab.write("job.sh", "#!/bin/bash\n#SBATCH --time=5\npython3 train.py\n")
    return lab.project


def test_every_page_with_commands_is_tested():
    pages = {page for page in PAGES if commands_of(page)} - {"reference/commands.md"}
    assert pages == {README, "quickstart.md", "contributing.md", *(f"how-to/{name}.md" for name in TESTED.split())}


@pytest.mark.slow
def test_the_quickstart(lab, project):
    """Without the example's pretence of work, which tests/examples sits through."""
    script = shutil.copytree(CHECKOUT / "examples/own-script", project / "examples/own-script") / "fit.py"
    script.write_text(script.read_text().replace("time.sleep(0.02)", ""))
    assert run(lab, commands_of("quickstart.md")) == "y = 2.9395 x + 0.9968\n"


def test_from_a_job_script_to_a_finished_arm(lab, slurm, project):
    assert "#SBATCH --time=5" in run(lab, commands_of("import-a-job-script"))
    run(lab, commands_of("check-before-a-long-run"))
    assert lab.wait(arm="main")["update"] == 10


def test_the_readme(lab, slurm, project):
    campaign = re.sub("torchrun .* train.py", "python3 train.py", blocks("yaml", README)[0]).replace("gpus: 2, ", "")
    lab.write("campaign.yaml", re.sub(", partition: gpu|  high: .*", "", campaign))
    lab.write("train.py", f"{SCRIPT}print('trained')")
    assert run(lab, commands_of(README)) == "trained\n"


def test_finishing_sooner(lab, slurm, project):
    campaign = blocks("yaml", "how-to/finish-sooner-on-a-busy-cluster.md")[0]
    campaign = re.sub("torchrun .* train.py", "python3 train.py", campaign).replace("a100", "main")
    lab.write("campaign.yaml", campaign.replace("h100", "low").replace("qos: short, ", "partition: scavenge, "))
    lab.write("train.py", SCRIPT.replace("attach()", "attach(any_world_size=True)"))
    run(lab, commands_of("finish-sooner-on-a-busy-cluster"))
    assert lab.wait(arm="low")["update"] == 10


def test_the_contributors_page(lab, project):
    lines = [f"{line} --set root=runs --set cluster=local --dry-run" for line in commands_of("contributing.md")]
    assert "would be queued" in run(lab, lines, {"examples": CHECKOUT / "examples"})


@pytest.mark.slow
def test_continuing_following_exporting_and_editing(lab, project):
    lab.cli("submit", lab.campaign(campaign="old", command="python3 train.py old", until=5))
    (lab.folder / "seed-0").symlink_to(lab.wait()["output"])
    lab.campaign(campaign="ablation", command="python3 train.py", arms={"low": {}})

    assert "continues from update 5" in run(lab, commands_of("continue-a-run"), {"/old/runs": lab.folder})
    run(lab, [*commands_of("follow-an-arm"), *commands_of("upgrade")], {"base": "low"})
    assert "wrote update 10" in run(lab, commands_of("export-weights"))
    Path(lab.wait(arm="low")["output"], "checkpoint-10/manifest.txt").write_text("new paths")
    run(lab, commands_of("edit-a-checkpoint"))
    assert "the manifest has new paths" in lab.cli("events", "low").out


@pytest.mark.slow
def test_moving_an_arm(lab, project, monkeypatch):
    lab.campaign(command="python3 train.py", arms={"M1": {}})
    lab.write("clusters.yaml", "newton: {scheduler: local, root: there}")
    installation, handoff, adopt = commands_of("move-to-another-cluster")
    run(lab, commands_of("train-in-an-interactive-job"))
    with monkeypatch.context() as there:
        there.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
        name = run(lab, [installation]).strip()
    run(lab, [handoff], {"~/M1-bundle": "M1-bundle", "NAME": name})

    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    run(lab, [adopt])
    assert lab.wait(arm="M1")["update"] == 10


@pytest.mark.slow
def test_submitting_again(lab, project, monkeypatch):
    lab.write("train.py", SCRIPT.replace("attach()", "attach(any_world_size=True)"))
    lab.campaign(command="python3 train.py", until=2)
    lab.submit("--hold")
    edits = [{"until": 3}, {"until": 3}, {"params": {"mended": True}}, {"seed": 1}]
    said = []
    *submits, more_gpus, amend = commands_of("change-an-arm")
    for line, keys in zip(submits, edits, strict=True):
        lab.campaign(command="python3 train.py", **keys)
        said.append(re.search(r"c/a +(\w+)", run(lab, [line]))[1])
    assert (said, lab.wait()["update"]) == (["none", "amended", "accepted", "restarted"], 10)
    monkeypatch.setenv("HF_HOME", "/scratch/me/huggingface")
    assert "recorded another environment: HF_HOME." in run(lab, [amend], {"low": "a"})
    assert "It trains on 4 ranks" in " ".join(run(lab, [more_gpus], {"low": "a"}).split())


def test_tokens_and_reindex(lab, project):
    lab.campaign(command="python3 train.py")
    lab.submit("--hold")
    assert "c/a" in run(lab, commands_of("manage-the-database"), {"/scratch/me/runs": "runs"})
    run(lab, commands_of("run-the-service"))
    assert [bool(each["revoked_at"]) for each in lab.json("token", "list")] == [False, True]


def test_preparing_data(lab, project):
    lab.write("corpus/a.txt", "one\n\ntwo\n\nthree")
    run(
        lab, commands_of("use-the-built-in-trainer"), {"openai-community/gpt2": "bytes", "/scratch/me/tokens": "tokens"}
    )
    assert sorted(os.listdir("tokens")) == ["manifest.json", "train.bin", "validation.bin"]


@pytest.mark.slow
def test_rehearsing_a_torch_loop(lab, project):
    lab.write("train.py", TORCH_LOOP)
    lab.campaign(command="python3 train.py --out_dir={{output}}")
    assert "c/a: EXACT" in run(lab, commands_of("run-any-script"))


@pytest.mark.slow
def test_a_wsd_campaign(lab, project):
    """At one rate and one seed, with an update for each 2000 and scripts that need no torch."""
    shutil.copy(SCRIPTS / "scheduled.py", project)
    lab.write("eval.py", "import sys; open(sys.argv[3], 'w').write('{\"accuracy\": 0.5}')")
    (campaign,) = blocks("yaml", "how-to/run-a-wsd-campaign.md")
    for theirs, ours in {
        "torchrun train.py": f"python3 scheduled.py {lab.notes} {{{{arm}}}}",
        " --output_dir {{output}}": "",
        "decay: false": "decay: 100",
        "decay: true": "decay: 5",
        "gpus: 1, ": "",
        "[1, 2, 3]": "[1]",
        "1e-4, ": "",
        "every: 2000": "every: 4",
    }.items():
        campaign = campaign.replace(theirs, ours)
    campaign = re.sub(r"\d+000", lambda number: str(int(number[0]) // 2000), campaign)
    lab.write("campaign.yaml", f"{campaign}cluster: {lab.cluster}\n")

    assert "wrote update 5" in run(lab, commands_of("run-a-wsd-campaign"), {"2000": 4})
    assert [(row["update"], row["metrics"]["accuracy"]) for row in lab.json("results")] == [(10, 0.5), (5, 0.5)]
    assert campaigns.trained(lab, "cooldown-lr=3e-4-s1") == [5]


@pytest.mark.slow
def test_rolling_back(lab, project):
    campaigns.write(lab, "--total 4", arms={"base": {}}, checkpoints={"every": 2})
    lab.submit()
    lab.wait(arm="base")
    *lines, _ = commands_of("roll-back-after-a-spike")
    run(lab, lines, {"6000": 2})
    lab.wait(arm="base")
    assert campaigns.weight(lab, "base") == pytest.approx(2.0002)


@pytest.mark.slow
def test_skipping_batches(lab, project):
    lab.write("text.txt", "".join(map(str, range(500))))
    trainer = {
        "model": {"gpt": {"layers": 1, "heads": 1, "width": 8, "context": 8}},
        "data": [{"path": "text.txt"}],
        "optimizer": {"name": "adamw", "lr": 1e-3},
        "schedule": {"kind": "constant", "updates": 4},
        "batch": {"micro": 1},
    }
    lab.campaign(trainer=trainer, arms={"base": {}}, checkpoints={"every": 2})
    lab.submit()
    lab.wait(arm="base")
    said = run(lab, commands_of("roll-back-after-a-spike")[-1:], {"6000": 2, "6380-6420": "3-4"})
    assert "The batches of updates 3-4 are skipped" in said
    assert lab.wait(arm="base")["update"] == 4


def test_tidying_up(lab, project, monkeypatch):
    rates = {"low": 1e-4, "high": 3e-4, "mistake": 1}
    arms = {name: {"params": {"lr": lr}} for name, lr in rates.items()}
    lab.campaign(campaign="ablation", command="python3 train.py", arms=arms)
    lab.submit("--hold")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    run(lab, commands_of("tidy-up"))
    assert [(each["name"], each["tags"]) for each in lab.json("status")] == [("baseline", ["paper"])]


@pytest.mark.slow
def test_the_programs_that_connect(lab, project, capsys):
    lab.campaign(campaign="ablation", command="python3 train.py", params={"lr": 1e-4})
    programs = "".join(blocks("python", "how-to/use-it-from-python.md")).replace("range(20)", "range(1)")
    exec(programs.replace("{**campaign,", f"{{**campaign, 'cluster': {lab.cluster!r},"), {})
    said = capsys.readouterr().out.splitlines()
    assert (said[0], said[-1][:6]) == ("a completed 0.1", "{'lr':")
