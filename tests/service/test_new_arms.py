"""Arms are recorded, and their directories made, in batches. None may be the worse for it."""

import errno
import itertools
import json
import os
import stat
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.records import CancelRequest
from orchestrator.schemas.bodies import SubmitBody
from orchestrator.service import control, new_arms, reconciler
from orchestrator.service.context import open_context
from orchestrator.service.settings import InstallationSettings
from orchestrator.service.submit.submission import submit
from orchestrator.store.database import Database
from orchestrator.store.index import wake
from orchestrator.store.tables import ArmRow, Base

FILES = ("arm.json", ".arm.outline.json")


@pytest.fixture
def context(database_url, monkeypatch):
    monkeypatch.setattr(new_arms, "BATCH", 2)
    context = open_context(InstallationSettings.load(), "me")
    with closing(context.database):
        yield context


def hold(context, folder, campaign="c", **keys):
    usual = {"campaign": campaign, "cluster": "local", "command": f"true {campaign}", "code": None}
    spec = {**usual, "arms": {"a": {"seeds": [1, 2, 3]}}, **keys}
    return submit(context, SubmitBody(spec=spec, base_dir=str(folder), hold=True))


def arms_of(context, campaign="c"):
    with context.database.read() as session:
        return [arm for arm in session.scalars(select(ArmRow).order_by(ArmRow.id)) if arm.campaign.name == campaign]


def all_rows(context):
    with context.database.read() as session:
        return {table.name: sorted(session.execute(select(table)), key=str) for table in Base.metadata.sorted_tables}


class Killed(BaseException):
    pass


class Disk:
    """Knows what a power cut would leave, and lets its user take so many steps and no more."""

    def __init__(self, monkeypatch):
        self.steps, self.last = itertools.count(), None
        self._synced = {}  # by inode: a file's size, or a folder's names
        for name in ("mkdir", "link", "rename", "unlink"):
            monkeypatch.setattr(os, name, self._as_a_step(getattr(os, name)))
        monkeypatch.setattr(os, "fsync", self._as_a_step(self._sync))

    def step(self):
        if self.last is not None and next(self.steps) >= self.last:
            raise Killed

    def keeps(self, path):
        file, names = path.stat(), self._synced.get(path.parent.stat().st_ino, ())
        return path.name in names and self._synced.get(file.st_ino) == file.st_size

    def _sync(self, descriptor):
        status = os.fstat(descriptor)
        self._synced[status.st_ino] = os.listdir(descriptor) if stat.S_ISDIR(status.st_mode) else status.st_size

    def _as_a_step(self, act):
        def stepping(*arguments, **options):
            self.step()
            return act(*arguments, **options)

        return stepping


@pytest.mark.parametrize("then", ["submit", "tick"])
def test_a_submit_killed_at_any_step_relies_only_on_what_is_durable_and_is_completed(
    context, tmp_path, monkeypatch, then
):
    hold(context, tmp_path, "first")  # stores what all arms of the root share
    disk, write = Disk(monkeypatch), Database.write

    @contextmanager
    def checked(database):
        with write(database) as session:
            yield session
            made = select(ArmRow.directory).where(ArmRow.bound, ArmRow.directory.contains(f"/{name}/"))
            assert all(disk.keeps(Path(folder, file)) for folder in session.scalars(made) for file in FILES)
            disk.step()

    monkeypatch.setattr(Database, "write", checked)
    left = set()
    for last in itertools.count():
        name, plan = f"killed-{last}", None
        disk.steps, disk.last = itertools.count(), last
        with suppress(Killed):
            plan = hold(context, tmp_path, name)
        disk.last, recorded = None, arms_of(context, name)
        left.add((len(recorded), sum(arm.bound for arm in recorded)))

        if then == "tick" and recorded:
            assert reconciler.tick(context).problems == []
        else:
            hold(context, tmp_path, name)

        arms = arms_of(context, name)
        assert [(arm.bound, arm.active, arm.reason) for arm in arms] == [(True, False, "Submitted on hold.")] * 3
        assert [ArmDirectory(Path(arm.directory)).arm().spec.seed for arm in arms] == [1, 2, 3]
        if plan:
            break
    assert left == {(0, 0), (3, 0), (3, 2), (3, 3)}


def test_a_batch_leaves_the_rows_and_files_that_arms_get_one_by_one(context, tmp_path, monkeypatch):
    arms = {
        "plain": {"seeds": [1, 2], "policy": {"max_running": 1, "max_gpu_hours": 1}},
        "labelled": {"tags": ["b", "a"], "note": "Größe", "params": {"lr": 1e-5, "seed": 4}, "until": 9},
        "secret": {"env": {"API_TOKEN": "hunter2hunter2"}, "checkpoints": {"best": {"metric": "loss", "mode": "min"}}},
        "judged": {"seed": 7, "evaluate": "true", "after": "true", "resources": {"alternatives": [{"cpus": 1}]}},
        "branch": {"from": "labelled@5", "until": 20},
    }

    def outcome():
        rows = all_rows(context)
        files = {path: path.stat().st_mode for path in sorted((tmp_path / "runs/c").rglob("*"))}
        return rows, files, [json.loads(path.read_text()) for path in files if path.name in FILES]

    monkeypatch.setattr(context.clock, "now", lambda: 1e9)
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.service.submit.submission.reconcile", lambda *_, **__: [])
        hold(context, tmp_path, arms=arms)
    recorded = all_rows(context)

    with monkeypatch.context() as patch:
        patch.setattr(reconciler, "make_directories", lambda *_: set())
        reconciler.tick(context)
    one_by_one = outcome()
    (tmp_path / "runs/c").rename(tmp_path / "one-by-one")
    (tmp_path / "runs/c").mkdir()
    (tmp_path / "one-by-one/.gitignore").rename(tmp_path / "runs/c/.gitignore")
    with context.database.write() as session:
        for table in reversed(Base.metadata.sorted_tables):
            session.execute(table.delete())
        for table in (each for each in Base.metadata.sorted_tables if recorded[each.name]):
            session.execute(table.insert(), [row._asdict() for row in recorded[table.name]])

    opened, open_arm = set(), reconciler.open_arm
    monkeypatch.setattr(reconciler, "open_arm", lambda context, arm: opened.add(arm) or open_arm(context, arm))
    reconciler.tick(context)
    together = outcome()

    for rows, *_ in (one_by_one, together):
        rows["events"] = sorted((row[1:] for row in rows["events"]), key=str)  # their ids are never used again
        rows["arms"] = [{**row._asdict(), "version": row.version > 0} for row in rows["arms"]]
    assert together == one_by_one
    assert {arm.name for arm in arms_of(context) if arm.id in opened} == {"labelled", "branch"}


@pytest.mark.parametrize("meddling", ["cancel", "wake"])
def test_an_arm_that_someone_gets_to_while_its_batch_is_made_is_read(context, tmp_path, monkeypatch, meddling):
    bind_new = new_arms.bind_new

    def with_meddling(arms):
        made = bind_new(arms)
        monkeypatch.setattr(new_arms, "bind_new", bind_new)
        if meddling == "cancel":
            control.cancel(context, "c", "a-s1", False)
        else:  # as a branch does, which writes to its parent's directory without opening the arm
            ArmDirectory(made[0]).request(lambda history: None if history.requests else _cancel())
            wake(context.database, context.arm_id("c", "a-s1"))
        return made

    monkeypatch.setattr(new_arms, "bind_new", with_meddling)
    assert [arm.state for arm in hold(context, tmp_path).arms] == ["cancelled", "held", "held"]
    assert "on hold" not in arms_of(context)[0].reason


def _cancel():
    return CancelRequest(time=1, by="you", reason="Not wanted.")


def test_an_arm_whose_sync_fails_is_not_taken_to_be_made(context, tmp_path, monkeypatch):
    fsync = os.fsync

    def failing(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("/a-s2"):
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        plan = hold(context, tmp_path)
    assert "Input/output error" in plan.arms[1].reason
    assert [arm.bound for arm in arms_of(context)] == [True, False, True]

    assert reconciler.tick(context).problems == []
    assert {(arm.bound, arm.reason) for arm in arms_of(context)} == {(True, "Submitted on hold.")}


@pytest.mark.service
def test_a_variable_that_is_not_utf8_goes_on_record(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", odd := os.fsdecode(b"/opt/\xff"))
    context = open_context(InstallationSettings.load(), "me")
    with closing(context.database):
        assert {arm.reason for arm in hold(context, tmp_path).arms} == {"Submitted on hold."}
    assert ArmDirectory(tmp_path / "runs/c/a-s1").arm().site.environment["LD_LIBRARY_PATH"] == odd
