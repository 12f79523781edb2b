"""The real W&B (offline), TensorBoard and MLflow, across a crash that has two updates redone."""

import json
import shutil
import struct
from pathlib import Path

import pytest
from support.lab import SCRIPTS

from trainonce.hooks.trackers import lasting_name


def wandb_records(path):
    """Its file is a header and then LevelDB's log. These records are too few to fill a block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    assert len(data) < 32768
    while at < len(data):
        size = struct.unpack_from("<H", data, at + 4)[0]
        yield Record.FromString(data[at + 7 : (at := at + 7 + size)])


def wandb_runs(output):
    """By id: the step and the value of each row."""
    runs = {}
    for path in sorted(output.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        for record in wandb_records(path):
            row = {"".join(each.nested_key) or each.key: json.loads(each.value_json) for each in record.history.item}
            runs.setdefault(path.stem.removeprefix("run-"), []).extend([(row["_step"], row["seen"])] if row else [])
    return runs


@pytest.fixture
def tracked(lab, forked, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.folder / "wandb"))
    for name in ("tracked.py", "steering.py"):
        shutil.copy(SCRIPTS / name, lab.project)
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}

    def train(flags=""):
        lab.plant("fail-6")
        exports = {**quiet, "MLFLOW_ALLOW_FILE_STORE": "true"}
        lab.campaign(command=f"python3 tracked.py {lab.notes} {{{{output}}}} {flags}", exports=exports)
        lab.submit()
        output = Path(lab.wait()["output"])
        assert lab.trained() == [1, 2, 3, 4, 5, 5, 6, 7, 8]
        return output

    return train


def test_an_attempt_is_one_run_of_each_tracker_and_no_curve_doubles_back(lab, tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = tracked()

    ((name, rows),) = wandb_runs(output).items()
    assert (name, rows) == (f"{lab.show()['id'].replace('-', '')[:12]}-1", [(n, n + 1) for n in range(8)])
    (board,) = {path.parent for path in output.rglob("events.out.*")}
    assert [each.step for each in EventAccumulator(str(board)).Reload().Scalars("seen")] == list(range(1, 9))
    assert any("has a job's id or the time in its name" in said for said in lab.events("hook"))
    (metric,) = output.glob("mlruns/*/*/metrics/seen")
    assert [int(line.split()[2]) for line in metric.read_text().splitlines()] == list(range(1, 9))


def test_an_id_that_the_script_sets_wins(tracked):
    assert wandb_runs(tracked("--id mine")) == {"mine": [(n, n + 1) for n in range(8)]}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("runs/Jan02_08-39-57_HOST", "runs/Feb11_23-01-02_HOST", True),
        ("logs/2027-01-02_08-39-57/version_0", "logs/2027-01-03_10-00-00/version_12", True),
        ("logs/2027-01-02/08-39-57", "logs/2027-01-03/09-40-01", True),
        ("tb/run-1798879197", "tb/run-1798999999", True),
        ("tb/train", "tb/eval", False),
        ("tb/fold-1", "tb/fold-2", False),
    ],
)
def test_folders_that_differ_only_by_the_time_or_a_version_are_one_run(one, other, same):
    assert (lasting_name(one) == lasting_name(other)) is same
