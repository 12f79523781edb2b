"""`amend --accept`, and `export` on arms whose checkpoints are small safetensors files."""

import hashlib
import json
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


@pytest.fixture
def held(lab):
    lab.write("train.py", SCRIPT)
    lab.write("data.txt", "abc")
    lab.campaign(command="python3 train.py", inputs={"data": "data.txt"}, env={"A": "1"}, until=2)
    lab.submit("--hold")
    return lab.show()


@pytest.mark.parametrize("change", ["command=true", "env.A=2", "inputs.data=train.py", "code=."])
def test_a_change_of_science_needs_a_reason(lab, held, change):
    assert "--accept REASON" in lab.cli("amend", "a", "--set", change, expect=3).err
    assert "needs a reason" in lab.cli("amend", "a", "--set", change, "--accept", " ", expect=2).err
    assert lab.show()["digest"] == held["digest"]


@pytest.mark.parametrize("change", ["seed=1", "resources.ranks=2", "launch=rank"])
def test_some_changes_are_never_accepted(lab, held, change):
    lab.cli("amend", "a", "--set", change, "--accept", "please", expect=3)
    assert lab.events("amend") == []


def test_what_is_accepted_is_listed_and_the_old_experiment_stays_a_twin(lab, held):
    lab.write("helper.py", "")
    lab.write("data.txt", "cba")

    said = lab.cli("amend", "a", "--set", "env.A=2", "--accept", "a typo").out

    assert all(part in said for part in ('env.A: "1" -> "2"', "helper.py (new)", "Accepted, because: a typo"))
    assert "inputs.data" not in said
    assert "inputs.data: " in lab.cli("amend", "a", "--accept", "reshuffled").out
    assert "Nothing to change" in lab.cli("amend", "a", "--accept", "again").out
    assert (len(lab.events("amend")), lab.show()["digest"] != held["digest"]) == (2, True)
    (lab.project / "helper.py").unlink()
    lab.write("data.txt", "abc")
    assert "stays as amended" in lab.submit().out
    assert "same science and code as c/a" in lab.submit("--set", "campaign=other", expect=3).err


def test_an_included_file_is_no_new_code_and_only_what_the_command_runs_earns_a_promise(lab):
    lab.write("base.yaml", "until: 2")
    lab.write("plain.py", "import json")
    lab.write("lib/loop.py", SCRIPT)
    lab.write("hooked.py", "from lib.loop import run")
    lab.campaign(include="base.yaml", arms={name: {"command": f"python3 {name}.py"} for name in ("plain", "hooked")})

    plan = lab.json("submit", lab.file, "--hold")

    assert [sum(promise["holds"] for promise in arm["promises"]) for arm in plan["arms"]] == [2, 5]
    assert "Nothing to change" in lab.cli("amend", "plain", "--accept", "no edit").out


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_export_states_a_fallback_and_refuses_a_silent_mix(lab, monkeypatch, remote):
    lab.write("train.py", SCRIPT)
    lab.campaign(command="python3 train.py", until=4, checkpoints={"every": 2}, seeds=[1, 2])
    lab.submit()
    lab.cli("wait", "c")
    Path(lab.show("a-s2")["output"], "checkpoint-4/model.safetensors").write_bytes(b"")
    out, trained_with = lab.folder / "out", lab.show("a-s1")["code_digest"]
    lab.write("later.py", "")
    lab.cli("amend", "c", "--accept", "too late to matter")

    with lab.service() as service, monkeypatch.context() as patch:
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
