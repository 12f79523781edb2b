"""Jobs run the copy of our code that their arm is pinned to, and commands move that pin."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.releases import Installation
from support.sites import Elsewhere
from support.waiting import until

from orchestrator.armdir import runtime
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.pinning import pin_and_request
from orchestrator.clock import Clock
from orchestrator.errors import ConflictError
from orchestrator.model.records import KINDS, CancelRequest, ResealRequest
from orchestrator.schedulers.local import LocalScheduler


def history_of(lab):
    return ArmDirectory(Path(lab.show()["directory"])).attempts()[-1].history()


def copies(lab):
    return sorted(lab.folder.glob("**/.trainonce/runtime/*.zip"))


def upgrade(monkeypatch):
    """The same code, as another release."""
    monkeypatch.setattr(runtime, "_digest", lambda: "f" * 64)
    return runtime.installed_runtime()


def test_jobs_their_agents_and_their_successors_run_the_copy_whatever_is_installed(lab, slurm, monkeypatch):
    Installation(lab, monkeypatch).install_what_cannot_be_imported()
    lab.tally(total=10**6, pace=0.05, launch="rank", resources={"nodes": 2, "ranks": 1})
    lab.submit()
    first = lab.await_training()["job"]
    slurm.run("scancel", "--batch", "--signal=TERM", first)
    lab.await_training(other_than=[first])

    lab.finish(ranks=2)
    history = history_of(lab)
    assert {each.intent.runtime for each in history.allocations} == {history.arm.runtime}
    assert (len(copies(lab)), lab.events("warning")) == (1, [])


@pytest.mark.parametrize("upgraded", [False, True], ids=["the same release is installed", "another is"])
def test_a_job_whose_copy_is_gone_stores_it_again_or_says_that_it_runs_other_code(lab, monkeypatch, upgraded):
    if upgraded:
        monkeypatch.setattr(runtime, "_digest", lambda: "0" * 64)
    lab.tally(total=10**6, pace=0.05)
    lab.submit()
    lab.await_training()
    (copy,) = copies(lab)
    supervisor, agents, _ = lab.processes()
    assert all(str(copy) in process.cmdline() for process in (supervisor, *agents))

    copy.unlink()
    first = lab.record()[-1]["job"]
    supervisor.terminate()
    lab.await_training(other_than=[first])

    assert ["copy of trainonce is gone" in warning for warning in lab.events("warning")] == [True] * upgraded
    assert copy.exists() != upgraded
    lab.cli("cancel", "a")
    lab.cli("resume", "a")
    assert copy.exists()


@pytest.mark.service
def test_arms_share_one_copy_which_a_dry_run_names_and_does_not_store(lab):
    lab.tally(arms={"a": {}, "b": {"seed": 2}})
    script = lab.json("submit", lab.file, "--dry-run")["arms"][0]["script"]
    assert copies(lab) == []

    lab.submit("--hold")

    (copy,) = copies(lab)
    assert str(copy) in script
    with zipfile.ZipFile(copy) as archive:
        names = archive.namelist()
    assert {name.partition("/")[0] for name in names} == {"trainonce", "orchestrator", "trainer", "submitit"}
    assert {f"{name}c" for name in names if name.endswith(".py")} == {name for name in names if name.endswith(".pyc")}


@pytest.mark.parametrize("verb", [["resume"], ["amend", "--set", "until=5"], ["restart", "--yes"]], ids=lambda v: v[0])
def test_a_change_pins_the_arm_to_the_release_that_makes_it(lab, monkeypatch, verb):
    lab.tally()
    lab.submit("--hold")
    later = upgrade(monkeypatch)
    lab.cli("tick")
    assert history_of(lab).runtime != later

    lab.cli(verb[0], "a", *verb[1:])

    assert (history_of(lab).runtime, len(copies(lab))) == (later, 2)
    assert {each.intent.runtime for each in history_of(lab).allocations} <= {later}


@pytest.mark.service
def test_an_adopted_arm_runs_a_copy_of_the_adopting_release_under_its_new_root(lab, monkeypatch):
    lab.tally()
    lab.submit("--hold")
    lab.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "bundle")
    later = upgrade(monkeypatch)

    there = Elsewhere(lab.folder / "there")
    with there:
        there.cli("adopt", lab.folder / "bundle", "--hold")
        history = history_of(there)

    assert (history.runtime, copies(there)) == (later, [runtime.copy_of(later, Path(history.spec.root))])


@pytest.mark.service
def test_a_command_of_another_environment_moves_no_pin_and_refuses_what_would_need_that(lab, monkeypatch):
    lab.tally()
    lab.submit("--hold")
    upgrade(monkeypatch)
    monkeypatch.setattr(sys, "executable", str(lab.folder / "other" / "bin" / "python"))
    lab.cli("amend", "a", "--set", "until=5")
    before = history_of(lab)
    assert before.runtime == before.arm.runtime

    monkeypatch.setattr(ResealRequest, "level", 3)
    directory, request = ArmDirectory(before.spec.directory), ResealRequest(time=0, by="me", reason="")
    with pytest.raises(ConflictError, match=f"Upgrade trainonce for {before.site.python}"):
        pin_and_request(directory, LocalScheduler(before.site), Clock(), lambda _: request)
    with pytest.raises(ValueError, match="do not know `reseal`"):
        directory.request(lambda _: request)
    assert directory.history().requests == before.requests


@pytest.mark.parametrize("meanwhile", [[], ["cancel"]], ids=["nothing", "a cancel"])
def test_a_move_that_was_cut_short_is_finished_by_the_same_command_and_never_undoes_a_cancel(
    lab, monkeypatch, meanwhile
):
    lab.tally()
    lab.submit("--hold")
    monkeypatch.setattr(KINDS["reseal"], "level", 3)
    history = history_of(lab)
    directory = ArmDirectory(history.spec.directory)
    pin = runtime.store_runtime(Path(history.spec.root))
    directory.append(history, CancelRequest(time=0, by="me", reason="Stopped.", runtime=pin))
    for verb in meanwhile:
        lab.cli(verb, "a")

    request = ResealRequest(time=0, by="me", reason="")
    pin_and_request(directory, LocalScheduler(history.site), Clock(), lambda _: request)

    assert (directory.history().requests[-1], directory.history().goes_on) == (request, not meanwhile)


MADE_UP = """

class MadeUpRequest(ResealRequest):
    kind: Literal["made_up"] = "made_up"
    level = 3


KINDS["made_up"] = MadeUpRequest
"""
ADD_IT = """
from orchestrator.model.records import MadeUpRequest
from orchestrator.service.context import open_context
from orchestrator.service.control import add_request
from orchestrator.service.settings import InstallationSettings

context = open_context(InstallationSettings.load(), "me")
add_request(context, "c", "a", lambda _, time: MadeUpRequest(time=time, by="me", reason="Made up."))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("older", "level"), [("first_release", 1), ("working_tree", 2)])
def test_before_a_kind_that_its_jobs_do_not_know_an_arm_is_stopped_at_a_save_and_moved(lab, monkeypatch, older, level):
    installation = Installation(lab, monkeypatch)
    getattr(installation, f"install_{older}")()
    lab.tally(total=10**6, pace=0.05)
    lab.process("submit", lab.file)
    first = lab.await_training()["job"]
    directory = ArmDirectory(next(lab.folder.glob("**/c/a/arm.json")).parent, in_a_job=True)
    installation.install_working_tree()
    with (installation.folder / "orchestrator/model/records.py").open("a") as records:
        records.write(MADE_UP)
    lab.cli = lab.process  # the working tree will not know the kind either

    subprocess.run([sys.executable, "-P", "-c", ADD_IT], check=True)
    lab.await_training(other_than=[first])
    lab.cli("cancel", "a")
    until(lambda: not directory.history().open_numbers, "the arm to stop")

    history = directory.history()
    assert [each.kind for each in history.requests] == ["cancel", "resume", "made_up", "cancel"]
    old, new = (each for each in history.allocations if each.started)
    assert (old.level, old.ending.code, new.level, new.ending.code) == (
        level,
        "saved_and_stopped",
        3,
        "saved_and_stopped",
    )
    assert lab.trained() == list(range(1, new.ending.sealed + 1))
    assert "Traceback" not in directory.allocation(old.number).supervisor_log.read_text()
