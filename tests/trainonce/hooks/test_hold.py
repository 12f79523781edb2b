"""A torch loop with no hook starts while its checkpoint is verified, and does nothing with it before the verdict."""

import builtins
import io
import os
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from support import loops
from support.waiting import until

from trainonce.channel import ADDRESS_VARIABLE, Hub
from trainonce.hooks.briefing import Briefing
from trainonce.hooks.observer import hold
from trainonce.saving.seal import measure, read_seal, write_seal

DESCRIBED = {
    "checkpoints": {"path": "model_{update}.pth", "keep": "all"},
    "watch": {"update": r"step (?P<update>\d+)"},
    "resume_args": "--resume {{checkpoint}}",
}


class SlowToVerify:
    """An arm that was stopped at update 8. The hashing of that checkpoint lasts until the test ends it."""

    def __init__(self, lab, flags="", **keys):
        self.lab, self.line = lab, loops.command(lab, "torch", f"echo >>{lab.notes}/starts; python3", flags)
        lab.campaign(command=self.line, **keys)
        lab.plant("pause-6")
        lab.plant("pause-9")  # a described script trains on until its save has been seen
        lab.submit()
        until(lambda: 4 in lab.checkpoints(), "the save before the one that it is to stop at")
        self.output = Path(loops.cancel_at(lab, 6)["output"])
        lab.lift("pause-9")
        self.trained = lab.trained()
        (checkpoint,) = [*self.output.parent.glob("kept/update-8"), *self.output.glob("model_8.pth")][:1]
        self.pipe = (checkpoint if checkpoint.is_dir() else self.output) / "pipe"
        self.pipe.touch()
        seal = read_seal(checkpoint)
        write_seal(checkpoint, replace(seal, files=measure(checkpoint, [*seal.files, "pipe"])))
        self.pipe.unlink()
        os.mkfifo(self.pipe)

    @property
    def starts(self):
        return len((self.lab.notes / "starts").read_text())

    def resume_until_held(self):
        self.lab.cli("resume", "a")
        until(lambda: "Waiting until the checkpoint has been verified" in self.lab.cli("logs", "a").out, "the hold")
        assert (self.lab.trained(), self.lab.events("resumed")) == (self.trained, [])

    def finish_with(self, text):
        with self.pipe.open("w") as pipe:
            self.pipe.unlink()
            self.pipe.write_text(text)
            pipe.write(text)


@pytest.mark.parametrize("described", [False, True])
def test_the_script_starts_beside_the_hashing_and_trains_on_once_that_has_passed(lab, forked, described):
    arm = SlowToVerify(lab, "--saves by-update", **DESCRIBED) if described else SlowToVerify(lab)
    arm.resume_until_held()
    arm.finish_with("")

    assert (lab.wait()["warnings"], lab.trained(), arm.starts) == ([], [*arm.trained, *range(9, 13)], 2)
    assert loops.weights(lab) == loops.weights_without_us(lab, arm.line)


def test_after_damage_the_held_script_is_ended_and_starts_again_from_the_checkpoint_before(lab, forked):
    arm = SlowToVerify(lab)
    arm.resume_until_held()
    arm.finish_with("damage")
    lab.wait()

    assert (lab.trained(), lab.checkpoints("invalid"), arm.starts) == ([*range(1, 9), *range(5, 13)], [8], 3)
    assert loops.weights(lab) == loops.weights_without_us(lab, arm.line)


def test_damage_to_the_script_s_own_file_is_found_where_that_is_no_link_to_our_copy(lab, forked):
    arm = SlowToVerify(lab)
    arm.pipe.unlink()
    arm.pipe.touch()
    facts, data = (own := arm.output / "ckpt.pt").stat(), own.read_bytes()
    with zipfile.ZipFile(own) as archive:  # torch loads it all the same
        tensor = archive.read(next(name for name in archive.namelist() if name.endswith("/data/0")))
    own.unlink()
    own.write_bytes(data.replace(tensor, bytes(len(tensor))))
    os.utime(own, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    lab.cli("resume", "a")
    lab.wait()

    assert (lab.trained(), len(lab.events("put_back"))) == (list(range(1, 13)), 1)
    assert loops.weights(lab) == loops.weights_without_us(lab, arm.line)


def test_a_held_script_is_stopped_at_once_as_it_has_nothing_to_save(lab, forked):
    arm = SlowToVerify(lab)
    arm.resume_until_held()
    lab.cli("cancel", "a")
    lab.wait("cancelled")
    assert lab.trained() == list(range(1, 9))


def test_a_script_whose_files_must_be_put_back_first_does_not_start_before_that(lab, forked):
    arm = SlowToVerify(lab)
    (arm.output / "ckpt.pt").unlink()
    (arm.output / "ckpt.pt").write_text("torn")
    lab.cli("resume", "a")
    until(lambda: [*arm.output.parent.glob("allocations/*/versions.json")][1:], "the node to be ready")
    arm.finish_with("")
    lab.wait()

    assert (lab.trained(), len(lab.events("put_back")), arm.starts) == (list(range(1, 13)), 1, 2)
    assert "Waiting until" not in lab.cli("logs", "a").out


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """A process that is guarded, and the answers that its supervisor is yet to give."""
    for name in ("kept/update-4/output/ckpt.pt", "output/ckpt.pt", "output/log.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "out").symlink_to("output")
    answers = []
    hub = Hub("127.0.0.1", "127.0.0.1", {hold.ROLE: lambda channel: channel.send(answers.pop())})
    monkeypatch.setenv(ADDRESS_VARIABLE, hub.address)
    for owner, name in ((builtins, "open"), (io, "open"), (hold, "_guard")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    places = {"output": str(tmp_path / "output"), "work": str(tmp_path), "checkpoint": str(tmp_path / "kept/update-4")}
    rest = {"follows": True, "start": None, "told": False, "names": "", "only_those": False, "hooked": False}
    hold.guard(Briefing(**places, **rest, unverified=True))
    yield answers
    hub.close()


@pytest.mark.parametrize("name", ["kept/update-4/output/ckpt.pt", "output/ckpt.pt", "out/ckpt.pt"])
def test_no_file_of_the_checkpoint_opens_without_the_verdict_and_any_other_does(tmp_path, guarded, name):
    guarded += [{"cleared": True}, {"cleared": False}]
    (tmp_path / "output/log.txt").write_text("a line")
    with pytest.raises(SystemExit, match="has not been verified"):  # the supervisor hangs up
        (tmp_path / name).write_text("over")

    assert ((tmp_path / name).read_text(), guarded) == ("", [])
    assert type(open) is type(len)
