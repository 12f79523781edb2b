"""The commands of the how-to pages run as written. Only what stands for the reader's own things is replaced."""

import os
import re
import shlex
from pathlib import Path

import pytest

from lasting.test_manual import PAGES

# These need a terminal or never end. The tests of `join` and of the service run them.
RUN_ELSEWHERE = ("trainonce serve", "trainonce join")
TESTED = {"quickstart.md", "contributing.md", "README.md"}
TESTED |= {"from-sbatch.md", "clusters.md", "checkpoints.md", "moving.md", "operating.md", "data.md", "editing.md"}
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


def commands_of(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", PAGES[page], re.DOTALL))
    return [line for line in re.findall(r"^trainonce .*", blocks, re.MULTILINE) if not line.startswith(RUN_ELSEWHERE)]


def run(lab, lines, mine=()):
    assert lines
    for line in lines:
        line = re.sub(r" \[--.*", "", line)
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
    assert {page for page in PAGES if commands_of(page)} == TESTED


def test_from_a_job_script_to_a_finished_arm(lab, slurm, project):
    assert "#SBATCH --time=5" in run(lab, commands_of("from-sbatch.md"))
    lab.file.unlink()
    run(lab, commands_of("clusters.md"))
    assert lab.wait(arm="main")["update"] == 10


def test_the_readme_and_the_contributors_page(lab, slurm, project):
    campaign = re.search(r"```yaml\n(.*?)```", PAGES["README.md"], re.DOTALL)[1]
    campaign = re.sub("torchrun .* train.py", "python3 train.py", campaign).replace("gpus: 2, ", "")
    lab.write("campaign.yaml", campaign.replace(", partition: gpu", ""))
    lab.write("train.py", f"{SCRIPT}print('trained')")
    assert run(lab, commands_of("README.md")) == "trained\n"
    example = Path(__file__).parents[2] / "examples"
    assert "new: queued" in run(
        lab, [f"{line} --set root=runs" for line in commands_of("contributing.md")], {"examples": example}
    )


@pytest.mark.slow
def test_continuing_resealing_and_exporting(lab, project):
    old = lab.campaign(campaign="old", command="python3 train.py old", until=5)
    lab.cli("submit", old)
    (lab.folder / "seed-0").symlink_to(lab.wait()["output"])
    lab.campaign(command="python3 train.py")
    continuing, *others = commands_of("checkpoints.md")

    assert "continues from update 5" in run(lab, [continuing], {"/old/runs": lab.folder})
    lab.wait(arm="c/a")
    assert "wrote update 10" in run(lab, others, {"ARM": "c/a", "DIR": "weights"})


@pytest.mark.slow
def test_moving_an_arm(lab, project, monkeypatch):
    lab.campaign(command="python3 train.py", arms={"M1": {}})
    lab.write("clusters.yaml", "newton: {scheduler: local, root: there}")
    submit, installation, handoff, adopt = commands_of("moving.md")
    run(lab, [submit])
    with monkeypatch.context() as there:
        there.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
        name = run(lab, [installation]).strip()
    run(lab, [handoff], {"~/M1-bundle": "M1-bundle", "NAME": name})

    monkeypatch.setenv("TRAINONCE_HOME", str(lab.folder / "other-home"))
    run(lab, [adopt])
    assert lab.wait(arm="M1")["update"] == 10


@pytest.mark.slow
def test_submitting_again(lab, project):
    lab.campaign(command="python3 train.py", until=2)
    lab.submit("--hold")
    edits = [{"until": 3}, {"until": 3}, {"params": {"mended": True}}, {"seed": 1}]
    said = []
    for line, keys in zip(commands_of("editing.md"), edits, strict=True):
        lab.campaign(command="python3 train.py", **keys)
        said.append(re.search(r"c/a +(\w+)", run(lab, [line]))[1])
    assert (said, lab.wait()["update"]) == (["none", "amended", "accepted", "restarted"], 10)


def test_tokens_and_reindex(lab, project):
    lab.campaign(command="python3 train.py")
    lab.submit("--hold")
    assert "c/a" in run(lab, commands_of("operating.md"), {"/scratch/me/runs": "runs"})
    assert [bool(each["revoked_at"]) for each in lab.json("token", "list")] == [False, True]


def test_preparing_data(lab, project):
    lab.write("corpus/a.txt", "one\n\ntwo\n\nthree")
    run(lab, commands_of("data.md"), {"openai-community/gpt2": "bytes", "/scratch/me/tokens": "tokens"})
    assert sorted(os.listdir("tokens")) == ["manifest.json", "train.bin", "validation.bin"]
