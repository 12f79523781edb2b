import hashlib
import os
import threading
from pathlib import Path
from unittest import mock

from support.waiting import until

from orchestrator.job.start import verification
from trainonce.channel import Hub
from trainonce.pieces import FilePiece, hash_piece


def test_damage_that_is_found_while_a_hooked_script_starts_is_never_resumed_from(lab):
    lab.write("data", "rows")
    # Each job is one update long.
    keys = {
        "inputs": {"data": "data"},
        "stop": {"margin": "1h"},
        "resources": {"time": "1h"},
        "checkpoints": {"keep": "all"},
    }
    lab.tally(total=4, **keys)
    lab.plant("stall-3")
    lab.submit()
    lab.reached("stall-3")
    lab.cli("cancel", "a")
    until(lambda: lab.events("stopping"), "the stop to be heard")
    lab.lift("stall-3")
    damaged = Path(lab.wait("cancelled")["output"], "checkpoint-3/rank-0")
    damaged.write_text(damaged.read_text()[::-1])

    lab.cli("resume", "a")
    lab.wait()

    lab.assert_weights(4)
    assert (lab.trained(), lab.checkpoints("invalid")) == ([1, 2, 3, 3, 4], [3])
    assert [each.split()[2] for each in lab.events("resumed")] == [f"checkpoint-{n}." for n in (1, 2, 2, 3)]


def test_other_nodes_share_the_hashing_and_what_one_cannot_read_is_left_to_the_rest(tmp_path):
    (path := tmp_path / "weights").write_bytes(data := os.urandom(2000))
    pieces = [*(FilePiece(path, start, 100) for start in range(0, 1900, 100)), FilePiece(path, 1900)]
    expected = [hashlib.sha256(data[start : start + 100]).hexdigest() for start in range(0, 2000, 100)]
    by_others, helped = [], threading.Event()

    def slow_here(piece):
        if threading.current_thread().name == "hash":
            assert helped.wait(60)
        else:
            by_others.append(piece)
            if len(by_others) > 5:
                helped.set()
                raise OSError("not mounted")
        return hash_piece(piece)

    checking, over = verification.Verification([lambda hasher: hasher(pieces) == expected]), threading.Event()
    hub = Hub("127.0.0.1", "127.0.0.1", {"hasher": checking.serve})
    with mock.patch.object(verification, "hash_piece", slow_here):
        checking.start(lambda: checking.passed is None or over.set())
        verification.offer_to_hash(hub.address)
        assert over.wait(60)
    hub.close()
    assert (checking.passed, len(by_others) > 5) == (True, True)


def test_a_verification_that_is_stopped_gives_no_verdict(tmp_path):
    os.mkfifo(endless := tmp_path / "endless")
    checking, over = (
        verification.Verification([lambda hasher: bool(hasher([FilePiece(endless)]))], 1),
        threading.Event(),
    )
    checking.start(over.set)
    with endless.open("w"):
        checking.stop()
        assert (over.wait(60), checking.passed) == (True, None)


def test_a_hooked_script_is_not_launched_on_an_input_that_has_changed(lab):
    data = lab.write("data", "GOOD")
    os.truncate(data, 1 << 29)  # so that a launch would be quicker than the hashing
    lab.tally(total=10**6, pace=0.02, launcher=f"head -c4 {data} >>{lab.notes}/seen; python3", inputs={"data": "data"})
    lab.submit()
    lab.await_training(1)
    lab.cli("cancel", "a")
    lab.wait("cancelled")
    with data.open("r+") as file:
        file.write("EVIL")

    lab.cli("resume", "a")

    assert ("data" in lab.wait("failed")["reason"], (lab.notes / "seen").read_text()) == (True, "GOOD")
