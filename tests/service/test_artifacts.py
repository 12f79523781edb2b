"""`export`, on arms whose checkpoints are small safetensors files."""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path

import pytest

SCRIPT = """
import json, struct, sys, trainonce
run = trainonce.attach()
for update in run.updates():
    if run.should_save():
        with run.saving() as folder:
            header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
            (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes([update]))
"""


def train_two_and_damage_one(lab):
    lab.write("train.py", SCRIPT)
    lab.campaign(command="python3 train.py", until=4, checkpoints={"every": 2}, seeds=[1, 2])
    lab.submit()
    lab.cli("wait", "c")
    Path(lab.show("a-s2")["output"], "checkpoint-4/model.safetensors").write_bytes(b"")


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.processes
def test_export_states_a_fallback_and_refuses_a_silent_mix(lab, arranged, monkeypatch, remote):
    arranged(train_two_and_damage_one)
    out, trained_with = lab.folder / "out", lab.show("a-s1")["code_digest"]
    lab.write("later.py", "")
    lab.cli("amend", "c", "--accept", "too late to matter")

    with lab.service() if remote else nullcontext() as service, monkeypatch.context() as patch:
        patch.setenv("TRAINONCE_URL", service.url if remote else "")
        assert "c/a-s2: 2. Fell back to update 2" in lab.cli("export", "c", "--out", out, expect=3).err
        assert "It has: 2, 4" in lab.cli("export", "a-s1", "--out", out, "--update", "3", expect=2).err
        assert "no valid checkpoint" in lab.cli("export", "c", "--out", out, "--update", "4", expect=1).err
        assert not out.exists()
        assert "model.safetensors has 0 bytes" in lab.cli("export", "c", "--out", out, "--mixed").out
        assert "is not an empty folder" in lab.cli("export", "a-s1", "--out", out, expect=3).err

    assert lab.events("export", "a-s2")[0].startswith(f"Update 2 was exported to {out / 'a-s2'} by ")
    for name, update in (("a-s1", 4), ("a-s2", 2)):
        weights, record = (
            (out / name / "model.safetensors").read_bytes(),
            json.loads((out / name / "trainonce-export.json").read_text()),
        )
        assert (weights[-1], record["update"], record["fell_back"] is None) == (update, update, update == 4)
        assert record["code_digest"] == trained_with != lab.show(name)["code_digest"]
        assert record["files"] == {"model.safetensors": hashlib.sha256(weights).hexdigest()}
