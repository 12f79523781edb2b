"""Hangs, memory, disks and losses that are not finite, on the local scheduler."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest
from support.lab import TORCHRUN
from support.waiting import until, until_dead

from orchestrator.armdir.lease import LeaseBook
from orchestrator.clock import Clock
from trainonce.storage import Storage

pytestmark = pytest.mark.slow


def test_a_hang_is_cut_short_with_the_stacks_of_the_rank_that_hung(lab):
    lab.tally(total=6, launch="rank", resources={"ranks": 2}, checkpoints={"every": 2}, policy={"hang_after": "3s"})
    lab.plant("pause-4", only="None/1")
    lab.submit()
    lab.wait()

    hung = lab.allocations()[0]
    assert (lab.outcomes(), hung["failed_rank"]) == (["hang", "finished"], 1)
    assert {entry["job"] for entry in lab.record()} == {hung["job_id"]}
    assert (
        hung["reason"]
        == "Nothing moved for 3s after update 4 (policy.hang_after). Rank 1 is behind. Update 2 is saved."
    )
    assert "in wait_while" in "".join(hung["log"])
    assert "in saving" in lab.cli("logs", "a", "--rank", "0").out
    lab.assert_weights(6, ranks=2)


def test_start_up_has_an_allowance_of_its_own(lab):
    lab.write("slow.py", "import time\ndef compile_kernels(): time.sleep(600)\ncompile_kernels()")
    lab.campaign(command="python3 slow.py", policy={"hang_after": "1s", "start_within": "5s", "max_failures": 1})
    lab.submit()

    assert "5s at start-up (policy.start_within)" in lab.wait("failed")["reason"]
    assert "in compile_kernels" in lab.cli("show", "a").out


def test_under_torchrun_show_names_the_rank_that_failed_first_and_its_error(lab, forked):
    lab.tally(launcher=TORCHRUN, checkpoints={"every": 3}, policy={"max_failures": 1})
    lab.plant("crash-3")
    lab.submit()

    assert lab.wait("failed")["reason"] == "Rank 1 failed first. Its log says: RuntimeError: planted before update 3"
    assert 'raise RuntimeError(f"planted' in lab.cli("show", "a").out


def test_running_out_of_memory_stops_the_arm_at_once_and_names_the_amend(lab):
    fault = "resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)); bytearray(2**33)"
    lab.tally(checkpoints={"every": 2})
    script = (lab.project / "tally.py").read_text()
    lab.write(
        "tally.py", script.replace('raise RuntimeError(f"planted before update {update}")', f"import resource; {fault}")
    )
    lab.plant("crash-4")
    lab.submit()

    assert "resources.memory=" in lab.wait("failed")["reason"]
    assert (lab.outcomes(), lab.checkpoints()) == (["out_of_memory"], [2])


@pytest.fixture
def small_disk(lab):
    folder = lab.folder / "small"
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "none", folder], capture_output=True, text=True)
    if mounted.returncode:
        pytest.skip(f"A small file system cannot be mounted: {mounted.stderr}")
    yield folder
    lab.clean_up()
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_disk_that_a_save_fills_stops_the_arm_and_the_advised_amend_helps(lab, small_disk):
    lab.tally(total=8, options=f"--ballast {5 * 2**20}", root=str(small_disk), checkpoints={"every": 2})
    lab.submit()

    reason = lab.wait("failed")["reason"]

    assert ("No space left on device" in reason, "checkpoints.keep=1" in reason) == (True, True)
    assert (lab.outcomes(), lab.checkpoints()) == (["crashed"], [2, 4])
    lab.cli("amend", "a", "--set", "checkpoints.keep=1")
    lab.cli("resume", "a")
    lab.wait()
    lab.assert_weights(8)


def test_a_disk_that_someone_else_fills_stops_the_arm_too(lab, small_disk):
    lab.tally(total=6, root=str(small_disk), checkpoints={"every": 2})
    lab.plant("pause-4")
    lab.submit()
    lab.reached("pause-4")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2**25))

    assert lab.wait("failed")["reason"].startswith("A disk or quota is full")
    (small_disk / "filler").unlink()
    lab.lift("pause-4")
    lab.cli("resume", "a")
    lab.wait()
    lab.assert_weights(6)


def test_a_loss_that_is_not_finite_stops_the_arm_before_a_good_checkpoint_is_pruned(lab):
    lab.tally(checkpoints={"every": 2, "keep": 1})
    lab.plant("nan-5")
    lab.submit()

    reason = lab.wait("failed")["reason"]

    assert reason.startswith(f"The loss at update 5 is NaN. {lab.show()['output']}/checkpoint-4 may hold the fault")
    assert lab.show()["next_step"].startswith("It has diverged. Roll it back")
    assert (lab.trained(), lab.checkpoints()) == ([1, 2, 3, 4, 5], [2, 4])
    assert lab.json("updates", "a", "--redone")[-1]["metrics"]["loss"] == "NaN"


STALL = """
import os, sys, time
if "orchestrator.job" in sys.orig_argv:
    def stalling(call):
        def stalled(*arguments, **options):
            while os.path.exists({flag!r}):
                time.sleep(0.02)
            return call(*arguments, **options)
        return stalled
    os.fsync, os.rename = stalling(os.fsync), stalling(os.rename)
"""


def test_ranks_are_suspended_while_the_file_system_stalls_and_then_carry_on(lab, monkeypatch):
    """A hard mount cannot be made here, so the supervisor's writes are made to block."""
    flag = lab.notes / "stalled"
    monkeypatch.setenv("PYTHONPATH", str(lab.write("../site/sitecustomize.py", STALL.format(flag=str(flag))).parent))
    lab.tally(total=10**6, pace=0.05)
    lab.submit()
    rank = psutil.Process(lab.await_training()["pid"])

    flag.touch()
    until(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to be suspended")
    reached = max(lab.trained())
    os.unlink(flag)

    lab.await_training(beyond=reached)
    last = lab.finish()
    assert (lab.outcomes(), lab.trained()) == (["finished"], list(range(1, last + 1)))
    assert Path(lab.show()["output"], f"checkpoint-{last}").is_dir()


def test_a_holder_that_finds_its_lease_taken_kills_its_ranks_and_says_so(lab):
    lab.tally(total=10**6, pace=0.05, checkpoints={"every": 10})
    lab.submit()
    first = lab.await_training(beyond=10)
    rank = psutil.Process(first["pid"])
    book = LeaseBook(Path(lab.show()["directory"], "lease"), Storage(), Clock())

    book.claim(2, book.newest().holder, lab.notes)

    until_dead([rank])
    lab.await_training(other_than=[first["job"]])
    lab.finish()
    assert lab.outcomes() == ["superseded", "finished"]


FAILING_READS = """
import builtins, os, sys, threading
def fail(event, _):
    if event == "open" and threading.current_thread().name == "requests":
        for name in ("OSError", "RuntimeError"):
            if os.path.exists(flag := os.path.join({notes!r}, name)):
                os.unlink(flag)
                raise getattr(builtins, name)("planted")
if "orchestrator.job" in sys.orig_argv:
    sys.addaudithook(fail)
"""


def test_a_monitor_outlives_a_failed_read_and_its_death_hands_the_arm_on_with_nothing_lost(lab, monkeypatch):
    site = lab.write("../site/sitecustomize.py", FAILING_READS.format(notes=str(lab.notes)))
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    lab.tally(total=10**6, pace=0.02)
    lab.submit()
    first = lab.await_training()

    for name in ("OSError", "RuntimeError"):
        lab.plant(name)
        until(lambda name=name: not (lab.notes / name).exists(), f"the monitor to meet an {name}")

    lab.await_training(other_than=[first["job"]])
    last = lab.finish()
    assert (lab.outcomes(), lab.trained()) == (["crashed", "finished"], list(range(1, last + 1)))
    assert lab.allocations()[0]["reason"] == "The supervisor's requests monitor failed: planted."
