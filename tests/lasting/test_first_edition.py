"""An arm that the first release recorded keeps its digest and its command line, and still counts as a twin.

That release wrote first-edition-arm.json, from the files below.
"""

import json
import os
import socket
from pathlib import Path

import pytest

from orchestrator.model.arm import ArmSpec
from orchestrator.spec.changes import amend

CAMPAIGN = r"""campaign: old
cluster: local
command: printf '%s\n' {{ params.ver }} {{params.lr}} {{params.flag}} "$HF_TOKEN"; cat {{render.config}}; ls
params: {ver: 3.10, lr: 1e-5, flag: True}
env: {HF_TOKEN: the-first-token}
render: {config: config.yaml}
arms: {a: {}}
"""
COPIED = {"config.yaml": "lr: {{ params.lr }}\n", ".gitignore": "*.bin\n"}
NOT_COPIED = {"campaign.yaml": CAMPAIGN, "bandit.yaml": "arms: 10\n", "data.bin": ""}
RECORD = Path(__file__).with_name("first-edition-arm.json").read_text()


@pytest.fixture
def digest(lab):
    record = json.loads(RECORD.replace("FOLDER", str(lab.folder)))
    record["site"].update(host=socket.gethostname(), uid=os.getuid())
    for name, text in {**COPIED, **NOT_COPIED}.items():
        lab.write(name, text)
    for name, text in COPIED.items():
        lab.write(f"runs/.trainonce/code/{record['spec']['snapshot']['digest'][:32]}/{name}", text)
    lab.write("runs/old/a/arm.json", json.dumps(record))
    lab.cli("reindex", lab.project / "runs")
    assert lab.show()["digest"].startswith("739c1f6692b4")
    return lab.show()["digest"]


def test_it_counts_as_a_twin_whatever_the_token_and_the_spaces(lab, database_url, digest):
    for text in (CAMPAIGN, CAMPAIGN.replace("the-first", "another").replace("{{ params.ver }}", "{{params.ver}}")):
        lab.write("campaign.yaml", text)
        said = lab.submit().out
        assert ("Nothing is new" in said, "--accept" in said) == (True, False)
        lab.write("campaign.yaml", text.replace("{a: ", "{b: "))
        assert "same science and code as old/a" in lab.submit(expect=3).err
    assert "would be queued" in lab.submit("--dry-run", "--set", "params.lr=1e-4").out


def test_it_gets_the_command_line_and_the_files_that_it_had_also_with_a_new_token(lab, digest):
    lab.write("campaign.yaml", CAMPAIGN.replace("the-first-token", "new"))
    lab.submit("--amend")
    lab.cli("resume", "a")

    assert lab.wait()["digest"] == digest
    assert lab.cli("logs", "a").out == "3.1\n1e-05\ntrue\nnew\nlr: 1e-05\nconfig.yaml\n"


def test_its_keep_of_two_becomes_auto_until_someone_chooses_two(lab):
    stored = json.loads(RECORD)["spec"]
    spec = ArmSpec.model_validate(stored)
    chosen = ArmSpec.model_validate(amend(spec, ["checkpoints.keep=2"], lab.project).stored())
    three = ArmSpec.model_validate({**stored, "checkpoints": {"keep": 3}})
    assert [stored["checkpoints"]["keep"], *(each.checkpoints.keep for each in (spec, chosen, three))] == [
        2,
        "auto",
        2,
        3,
    ]
