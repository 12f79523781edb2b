"""The first release is upgraded in place, under arms that are training."""

import json
import subprocess
import sys

import pytest
from support.histories import SITE, SPEC
from support.lab import SCRIPTS
from support.releases import Installation
from support.waiting import until

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.records import FIRST_LEVEL, KINDS, spec_in

# A job of the first release imports the module that queues when it first needs it, and then starts its agents, and
# copies `trainonce` for its ranks, from whatever is installed. This holds the first job of `starting` just before.
HOLD = """
import os, sys, time

class Hold:
    def find_spec(self, name, *_):
        if name == "orchestrator.schedulers.slurm_submit":
            open({notes!r} + "/reached-import", "w").close()
            while os.path.exists({notes!r} + "/import"):
                time.sleep(0.02)

if "orchestrator.job" in sys.orig_argv and any(word.endswith("/starting") for word in sys.orig_argv):
    sys.meta_path.insert(0, Hold())
"""
ARMS, TOTAL = ("training", "starting"), 12


def test_arms_train_each_update_once_across_an_upgrade_in_place(lab, slurm, monkeypatch):
    installation = Installation(lab, monkeypatch)
    installation.install_first_release()
    (installation.folder / "sitecustomize.py").write_text(HOLD.format(notes=str(lab.notes)))
    lab.write("tally.py", (SCRIPTS / "tally.py").read_text())
    lab.campaign(
        command=f"python3 tally.py {{{{params.notes}}}} --total {TOTAL}",
        arms={arm: {"params": {"notes": str(lab.notes / arm)}} for arm in ARMS},
    )
    for arm in ARMS:
        (lab.notes / arm).mkdir()
    lab.plant("training/pause-5")
    lab.plant("import")
    lab.process("submit", lab.file)
    directories = {arm: ArmDirectory(next(lab.folder.glob(f"**/c/{arm}/arm.json")).parent) for arm in ARMS}

    lab.reached("import")
    until((lab.notes / "training" / "reached-pause-5").exists, "the first release to train")

    installation.install_working_tree()
    lab.lift("import")
    old = {arm: directory.allocation(1) for arm, directory in directories.items()}
    lab.cli("amend", "training", "--set", f"until={TOTAL}")  # which the old job must read, and which pins the arm
    slurm.run("scancel", "--batch", "--signal=TERM", directories["training"].history().allocations[0].job_id)
    until(lambda: '"stopping"' in old["training"].journal.read_text(), "the old job to be asked to stop")
    lab.lift("training/pause-5")

    for arm in ARMS:
        lab.wait(arm=arm)
        record = [json.loads(line) for line in (lab.notes / arm / "record.jsonl").read_text().splitlines()]
        assert [entry["update"] for entry in record] == list(range(1, TOTAL + 1))
        assert [update["update"] for update in lab.json("updates", arm)] == list(range(1, TOTAL + 1))
        lab.assert_weights(TOTAL, arm)
        assert lab.outcomes(arm) == ["preempted", "finished"]
        assert len({entry["job"] for entry in record}) == (2 if arm == "training" else 1)
        assert "Traceback" not in old[arm].supervisor_log.read_text()
        # Only this release gives an ending a code.
        endings = [json.loads(directories[arm].allocation(number).outcome.read_text()) for number in (1, 2)]
        assert ["code" in ending for ending in endings] == [False, True]
    assert "upgraded while this job was starting" in old["starting"].supervisor_log.read_text()
    # The old job queued that standby, with the new module. The standby's own is the first to follow the pin.
    assert "runtime" not in json.loads(directories["starting"].allocation(2).intent.read_text())
    pinned = [each.intent.runtime is not None for each in directories["training"].history().allocations]
    assert pinned == [False, False, True]


READ_AND_WRITE = """
import json, sys
from orchestrator.rules.records import Request

read = [Request.model_validate(each, extra="ignore") for each in json.load(sys.stdin)]  # as a running job does
print(json.dumps([each.model_dump(mode="json") for each in read]))
"""


@pytest.mark.unit
def test_the_first_release_reads_each_kind_of_request_as_this_one_writes_it_and_the_other_way_round(lab, monkeypatch):
    Installation(lab, monkeypatch).install_first_release()
    fields = {
        "time": 1.0,
        "by": "me",
        "reason": "So.",
        "through": 2,
        "now": True,
        "hold": True,
        "allocations": [3],
        "after": 4,
        "live": [4],
        "spec": SPEC,
        "site": SITE,
        "handoff": {"id": "0" * 16, "source": "here", "out": "/out"},
        "checkpoints": [{"update": 7, "path": "/checkpoint-7", "size": 8}],
    }
    ours = [kind.model_validate(fields) for kind in KINDS.values() if kind.level == FIRST_LEVEL]
    written = json.dumps([each.model_dump(mode="json") for each in ours])
    done = subprocess.run([sys.executable, "-P", "-c", READ_AND_WRITE], input=written, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    theirs = [KINDS[each["kind"]].model_validate(each) for each in json.loads(done.stdout)]
    assert len(theirs) == 10
    assert [each.model_dump(exclude={"spec"}) for each in theirs] == [
        each.model_dump(exclude={"spec"}) for each in ours
    ]
    assert [spec_in(each) and spec_in(each).digest for each in theirs] == [
        spec_in(each) and SPEC.digest for each in ours
    ]
