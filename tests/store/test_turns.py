import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import UnavailableError
from orchestrator.store import turns
from orchestrator.store.turns import HostTurns, TaskTurns


def held_by(tmp_path, name):
    (tmp_path / "db.turn").mkdir()
    (tmp_path / "db.turn" / name).touch()


def test_no_two_have_a_turn_at_once(tmp_path):
    def count(_):
        mine = HostTurns(tmp_path / "db")
        for _ in range(25):
            with mine.held(), mine.held():
                seen = (tmp_path / "db").read_text()
                (tmp_path / "db").write_text(f"{seen}.")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))

    assert (len((tmp_path / "db").read_text()), os.listdir(tmp_path / "db.turn")) == (100, [])


def test_a_turn_ends_at_once_with_its_process_on_this_host_and_is_waited_for_on_another(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "GIVE_UP_AFTER", 0.2)
    (dead := subprocess.Popen(["true"])).wait()
    held_by(tmp_path, f"elsewhere {dead.pid} n 0")
    with pytest.raises(UnavailableError, match=f"Process {dead.pid} on elsewhere"), HostTurns(tmp_path / "db").held():
        pass

    next((tmp_path / "db.turn").iterdir()).rename(tmp_path / "db.turn" / f"{socket.gethostname()} {dead.pid} n 0")
    with HostTurns(tmp_path / "db").held():
        assert [name.split()[1] for name in os.listdir(tmp_path / "db.turn")] == [str(os.getpid())]


def test_a_task_is_told_of_a_holder_that_lives_and_outwaits_one_that_does_not(tmp_path, monkeypatch):
    def blocked():
        raise BlockingIOError

    monkeypatch.setattr(turns, "BEAT", 0.01)
    with TaskTurns(tmp_path / "task", blocked).held(), pytest.raises(BlockingIOError):
        TaskTurns(tmp_path / "task", blocked).held().__enter__()

    monkeypatch.setattr(turns, "STILL_FOR", 0.05)
    (tmp_path / "task.turn/elsewhere 1 n 0").touch()
    with TaskTurns(tmp_path / "task", blocked).held():
        assert {name.split()[1] for name in os.listdir(tmp_path / "task.turn")} == {str(os.getpid())}


def test_one_that_stands_still_loses_its_turn_and_may_not_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "STILL_FOR", 0.05)
    monkeypatch.setattr(turns, "BEAT", threading.TIMEOUT_MAX)
    slow = HostTurns(tmp_path / "db")
    with slow.held():
        slow.confirm()
        with HostTurns(tmp_path / "db").held(), pytest.raises(UnavailableError, match="lost its turn"):
            slow.confirm()
