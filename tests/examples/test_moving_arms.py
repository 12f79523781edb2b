import hashlib
import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.frameworks import HAND_OVER
from support.sandbox import Sandbox
from support.sites import Elsewhere, interactive_job, joining
from support.waiting import until

from orchestrator.model.placeholders import fill_command
from orchestrator.spec.parsing.documents import read_document

pytestmark = pytest.mark.usefixtures("forked", "cpu_adam")
SAVES_MINUTES_OF_COMPILING = """
import deepspeed
from trainer import cpu_adam
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
cpu_adam.load()
"""


def record(output):
    path = Path(output, "updates.log")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.timeout(900)
def test_an_arm_goes_from_a_shell_to_a_batch_job_to_another_cluster_and_ends_like_an_unbroken_run(lab, slurm, examples):
    folder, images, bundle = examples / "moving-arms", lab.folder / "images", lab.folder / "hub"
    script = folder / "src/episodes/train.py"
    script.write_text(SAVES_MINUTES_OF_COMPILING + script.read_text())
    shutil.copy(HAND_OVER, folder / "src")
    subprocess.run([sys.executable, folder / "prepare.py", images], check=True)
    (folder / "clusters.yaml").write_text(
        "first: {resources: {partition: low}, setup: export SECONDS_PER_UPDATE=1.5 SITE=first}"
    )
    lab.cli("submit", folder / "campaign.yaml", "M1", "--hold", "--set", "cluster=first")
    first = lab.show("M1")

    shell = interactive_job(slurm, "--gres=gpu:4", "--mem=8G")
    with joining(lab, shell, "M1", "--gpus", "2,3") as join:
        until(lambda: len(record(first["output"])) > 2 or join.poll() is not None, "the joined updates", timeout=300)
        join.send_signal(signal.SIGINT)
        assert join.wait(120) == 0, join.said.read_text()
    joined = len(record(first["output"]))
    until(lambda: len(record(first["output"])) > joined, "a batch job", timeout=300)
    made = lab.json("handoff", "M1", "--to", "anyone", "--out", bundle)
    until(lambda: slurm.queue().keys() == {shell}, "the arm's jobs to leave")
    subprocess.run(["sha256sum", "-c", "--quiet", "SHA256SUMS"], cwd=bundle, check=True)
    at = made["checkpoints"][0]
    assert f"It goes on at update {at + 1} and stops at 31" in (bundle / "README.md").read_text()

    values = {
        "inputs.manifest": folder / "data/train.jsonl",
        "output": lab.folder / "plain",
        "params.recent": 9,
        "seed": 429,
    }
    line = fill_command(
        read_document(folder / "science.yaml").plain()["command"], {key: str(value) for key, value in values.items()}
    )
    subprocess.run(line, shell=True, cwd=folder, check=True, capture_output=True)
    moved = shutil.move(images, lab.folder / "other images")
    shutil.rmtree(folder / "data")

    with (
        closing(Sandbox("--name", "second")) as second,
        Elsewhere(lab.folder / "second", **second.variables) as there,
    ):
        adopt = ("adopt", bundle, "--map", f"{images}={moved}", "--check-paths", "--hold")
        assert "number of ranks" in there.cli(*adopt, "--set", "resources.gpus=4", expect=3).err
        assert (there.json("status"), second.queue()) == ([], {})
        assert "Rewrote 247 paths" in there.cli(*adopt).out
        shown = there.show("M1")
        assert [shown[key] for key in ("campaign_id", "digest", "update")] == [
            first["campaign_id"],
            first["digest"],
            at,
        ]

        (manifest,) = Path(shown["directory"]).glob("adopted-*/rewritten/*/train.jsonl")
        contract = Path(shown["checkpoints"][-1]["path"], "resume_contract.json")
        new_hash = hashlib.sha256(manifest.read_bytes()).hexdigest()
        contract.write_text(json.dumps({**json.loads(contract.read_text()), "manifest_sha256": new_hash}))
        assert "resume_contract.json" in there.cli("reseal", "M1", "--accept", "the manifest has new paths").out
        there.cli("resume", "M1")
        assert there.wait(arm="M1")["update"] == 31
        assert there.json("export", "M1", "--out", there.folder / "served")[0]["update"] == 31
        there.cli("amend", "M1", "--set", "until=62")
        shown = there.wait(arm="M1")

        assert (there.checkpoints(arm="M1"), shown["warnings"]) == ([31, 60, 62], [])
        assert [each["update"] for each in there.json("updates", "M1")] == list(range(1, 63))
        assert there.outcomes("M1") == ["cancelled", "cancelled", "finished", "finished"]
        assert there.cli("logs", "M1", "--gate").out.count("The longest episode") == 4
    final = "final/model.safetensors"
    assert Path(shown["output"], final).read_bytes() == (lab.folder / "plain" / final).read_bytes()
    rows = record(shown["output"])
    assert [int(row[0]) for row in rows] == list(range(1, 63))
    assert [row[1] for row in rows] == ["first"] * at + ["None"] * (62 - at)
    assert {row[2] for row in rows[:joined]} == {"2,3"}
    assert (len(record(first["output"])), lab.show("M1")["state"]) == (at, "handed_off")
