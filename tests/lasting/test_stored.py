"""What each released format left on disk opens whole, and trains on."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support.releases import unpack
from support.waiting import until

from lasting.stored import MADE_IN
from trainonce.storage import FORMAT, Storage

pytestmark = pytest.mark.slow


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def kept(request, lab):
    folder = Path(tempfile.mkdtemp(prefix="format-", dir=MADE_IN.parent))
    unpack(Path(__file__).with_name(f"format-{request.param}.tar.xz").read_bytes(), folder)
    (folder / "venv").symlink_to(sys.prefix)
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink() and path.relative_to(folder).parts[0] not in ("bundle", "venv"):
            _move_here(path, folder)
    yield folder
    lab.clean_up()
    lab.clean_up = lambda: None
    shutil.rmtree(folder)


def _move_here(path, folder):
    """As if this user had made it on this host."""
    text = old = path.read_text()
    text = text.replace(str(MADE_IN), str(folder))
    text = re.sub(r'"host": "[^"]*",\s*"uid": \d+', f'"host": "{socket.gethostname()}", "uid": {os.getuid()}', text)
    if text != old:
        path.write_text(text)


def restore(url, folder):
    kind = url.partition(":")[0]
    if kind == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript((folder / "sqlite.sql").read_text())
    else:
        import psycopg

        with psycopg.connect(url) as database:
            database.execute((folder / "postgresql.sql").read_text())
    return json.loads((folder / f"{kind}.json").read_text())


def only_what_was(now, then):
    """A later release may say more."""
    if isinstance(then, dict):
        return {key: only_what_was(now.get(key), value) for key, value in then.items()}
    return [only_what_was(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


def assert_trains_on(lab, arm, first):
    lab.cli("amend", arm, "--set", "until=10")
    lab.wait(arm=arm)
    assert [each["update"] for each in lab.json("updates", arm)] == list(range(1, 11))
    assert [each["first_update"] for each in lab.allocations(arm) if each["first_update"]][-1] == first
    assert lab.cli("logs", arm).out.endswith("total 55\n")


def test_a_database_says_what_it_said_knows_its_experiments_and_carries_on(lab, database_url, kept):
    for look, said in restore(database_url, kept).items():
        assert only_what_was(lab.json(*look.split()), said) == said

    assert "Nothing is new" in lab.cli("submit", kept / "trainer.yaml").out
    assert "Nothing is new" in lab.cli("submit", kept / "project/campaign.yaml", "held", "finished").out
    lab.cli("resume", "held")
    assert_trains_on(lab, "finished", first=9)
    assert lab.wait(arm="held")["update"] == 6


def test_a_database_from_before_results_gives_them_and_takes_labels(lab, database_url, kept):
    restore(database_url, kept)
    expected = {
        "finished": ("completed", 1, 8, {"loss": 1 / 8, "lr": 0.1}),
        "held": ("held", 2, 0, {}),
        "restarted": ("completed", 3, 4, {"loss": 1 / 4, "lr": 0.1}),
        "moved": ("handed_off", 4, 6, {"loss": 1 / 6, "lr": 0.1}),
    }

    for _ in ("worked out", "as they were kept then"):
        rows = lab.json("results", "kept")
        assert {row["name"]: (row["state"], row["seed"], row["update"], row["metrics"]) for row in rows} == expected

    (group,) = lab.json("results", "kept", "--group")
    assert (sorted(group["seeds"]), group["metrics"]["loss"]["min"]) == ([1, 2, 3, 4], 1 / 8)
    lab.cli("tag", "finished", "paper")
    lab.cli("archive", "restarted")
    assert [row["name"] for row in lab.json("results", "--tag", "paper")] == ["finished"]
    assert {row["name"] for row in lab.json("results", "kept")} == {"finished", "held", "moved"}


def test_arm_directories_open_with_no_database_and_carry_on(lab, kept):
    lab.cli("reindex", kept / "runs")
    states = {arm["name"]: (arm["state"], arm["update"]) for arm in lab.json("status", "kept")}
    assert states == {
        "finished": ("completed", 8),
        "held": ("held", 0),
        "restarted": ("completed", 4),
        "moved": ("handed_off", 6),
    }
    assert_trains_on(lab, "restarted", first=5)


def test_a_job_that_was_queued_before_an_upgrade_has_a_command_line_that_still_works(lab, kept):
    script = (kept / "runs/kept/finished/attempt-1/allocations/0001/job.sh").read_text()
    line = re.search(r"\S+ -P -m orchestrator\.job .*", script)[0]
    assert "has run before" in subprocess.getoutput(f"TRAINONCE_LOCAL_JOB_ID=local-1 {line}")


def test_a_bundle_is_adopted_and_carries_on(lab, kept):
    lab.cli("adopt", kept / "bundle", "--set", f"root={lab.folder}/runs")
    assert_trains_on(lab, "moved", first=7)


def test_a_newer_arm_directory_or_bundle_is_refused(lab, kept):
    for path in (kept / "runs/kept/held/arm.json", kept / "bundle/bundle.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "format": FORMAT + 1}))
    sum_again = "sed -i /bundle.json/d SHA256SUMS && sha256sum bundle.json >>SHA256SUMS"
    subprocess.run(sum_again, shell=True, cwd=kept / "bundle", check=True)

    assert "Upgrade trainonce" in lab.cli("reindex", kept / "runs", expect=1).err
    assert "Upgrade trainonce" in lab.cli("adopt", kept / "bundle", expect=1).err


def test_a_running_job_heeds_an_amendment_with_keys_of_a_later_release(lab):
    lab.tally(total=10**6, pace=0.05)
    lab.submit()
    lab.await_training()
    folder = Path(lab.show()["directory"])
    spec = json.loads((folder / "arm.json").read_text())["spec"]
    spec = {**spec, "until": 1, "novelty": 1, "resources": {**spec["resources"], "novelty": 1}}
    request = {"kind": "amend", "time": 1.0, "by": "later", "reason": "Amended.", "spec": spec}

    assert Storage().create(folder / "control/000001.json", request)

    outcome = until(lambda: Storage().read(folder / "attempt-1/allocations/0001/outcome.json"), "the job to end")
    (folder / "control/000001.json").unlink()  # which this release's commands would refuse
    assert (outcome["outcome"], outcome["sealed"]) == ("finished", lab.trained()[-1])
