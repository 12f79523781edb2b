"""People edit the file or the code, and submit again. Every step that a message offers ends where it said.

Each situation returns the message that a user sees, and lists every step in it, with what must follow.
"""

import io
import re
import shlex
import sys

import pytest

pytestmark = pytest.mark.slow
FROM_ZERO, GOES_ON = [1, 2, 1, 2, 3, 4], [1, 2, 3, 4]
SITUATIONS = {}


def situation(**steps):
    """Each step, by a short name: its words, and the updates that have been trained once the arm is complete."""

    def register(arrange):
        SITUATIONS[arrange.__name__] = arrange, steps
        return arrange

    return register


def break_the_script(lab, at):
    good = (lab.project / "tally.py").read_text()
    lab.write("tally.py", good.replace("    time.sleep(arguments.pace)", f"    assert update < {at}, 'a bug'"))
    return good


def fail_at_a_typo(lab):
    lab.tally(total=4, options="--typo", policy={"max_failures": 1})
    lab.submit()
    lab.wait("failed")


def complete_at_two(lab):
    lab.tally(total=2)
    lab.submit()
    lab.wait()


def stop_halfway(lab):
    lab.tally(total=4, until=2)
    lab.submit()
    lab.wait()


def fail_after_a_checkpoint_and_mend(lab):
    lab.tally(total=4, checkpoints={"every": 2})
    good = break_the_script(lab, at=3)
    lab.submit()
    lab.wait("failed")
    assert lab.outcomes() == ["crashed"] * 2
    lab.write("tally.py", good)


@situation(submit=("submit FILE a", GOES_ON), resume=("resume c/a", "failed"), archive=("archive c/a", "archived"))
def a_typo_in_the_command(lab, arranged):
    arranged(fail_at_a_typo)
    lab.tally(total=4, policy={"max_failures": 1})
    return lab.cli("show", "a").out


@situation(
    accept=("submit FILE a --accept REASON", GOES_ON),
    restart=("submit FILE a --restart", FROM_ZERO),
    resume=("resume c/a", "failed"),
    rollback=("rollback c/a --to UPDATE", "rolled back"),
    archive=("archive c/a", "archived"),
)
def a_mended_script_in_show(lab, arranged):
    arranged(fail_after_a_checkpoint_and_mend)
    return lab.cli("show", "a").out


@situation(accept=("--accept REASON", GOES_ON), restart=("--restart", FROM_ZERO))
def a_mended_script_in_submit(lab, arranged):
    arranged(fail_after_a_checkpoint_and_mend)
    said = lab.submit(expect=3).err
    assert "code: tally.py (changed)" in said
    return said


@situation(accept=("submit FILE a --accept REASON", GOES_ON))
def a_mended_script_in_resume(lab, arranged):
    arranged(fail_after_a_checkpoint_and_mend)
    said = lab.cli("resume", "a").out
    assert "tally.py (changed)" in said
    lab.wait("failed")
    return said


@situation(accept=("submit FILE a --accept REASON", GOES_ON))
def an_edited_command_in_amend(lab, arranged):
    arranged(complete_at_two)
    lab.tally(total=4)
    said = lab.cli("amend", "a", "--accept", "longer").out
    assert "Nothing to change" in said
    return said


@situation(restart=("submit FILE a --restart", [1, 2, 1, 2, 1, 2, 3, 4]))
def an_edited_command_in_restart(lab, arranged):
    arranged(complete_at_two)
    lab.tally(total=4)
    said = lab.cli("restart", "a").out
    lab.wait()
    return said


@situation(accept=("--accept REASON", GOES_ON))
def a_later_until_than_the_scripts_own_total(lab, arranged):
    arranged(complete_at_two)
    said = lab.cli("amend", "a", "--set", "until=4").out
    assert lab.wait()["update"] == 2
    lab.tally(total=4)
    return said


@situation(accept=("--accept REASON", GOES_ON))
def a_total_in_a_module_of_a_script_with_no_hook(lab, arranged):
    lab.write("total.sh", "TOTAL=2")
    lab.plain("--total $TOTAL --every 2", setup="source ./total.sh")
    lab.submit()
    lab.wait()
    said = lab.cli("resume", "a").out
    lab.write("total.sh", "TOTAL=4")
    return said


@situation(amend=("--amend", GOES_ON))
def only_settings(lab, arranged):
    arranged(stop_halfway)
    lab.tally(total=4, until=4, resources={"memory": "1G"})
    return lab.submit().out


@situation(restart=("--restart", FROM_ZERO))
def another_seed(lab, arranged):
    arranged(stop_halfway)
    lab.tally(total=4, seed=1)
    assert "its seed would change" in lab.submit("--accept", "try", expect=3).err
    return lab.submit(expect=3).err


@situation(resume=("resume c/a", GOES_ON))
def settings_of_a_held_arm(lab, arranged):
    lab.tally(total=4, until=2)
    lab.submit("--hold")
    lab.tally(total=4)
    return lab.submit("--amend").out


def steps_in(message, lab):
    """Commands, and options to submit with. Those that only look are left out."""
    quoted = re.findall(r"`(?:trainonce )?((?:--|submit |resume |restart |amend )[^`]*)`", message)
    listed = re.findall(r"^  trainonce (.*?)(?:  \(.*)?$", message, re.MULTILINE)
    steps = {
        step.replace(str(lab.file), "FILE").replace("resume c", "resume c/a", step.endswith(" c"))
        for step in (*quoted, *listed)
    }
    return {step for step in steps if not step.startswith(("logs", "wait"))}


@pytest.mark.parametrize(("name", "step"), [(name, step) for name, (_, steps) in SITUATIONS.items() for step in steps])
def test_a_step_ends_where_its_message_said(lab, arranged, name, step):
    arrange, steps = SITUATIONS[name]
    assert steps_in(arrange(lab, arranged), lab) == {words for words, _ in steps.values()}
    words, end = steps[step]

    line = f"submit FILE {words}" if words.startswith("--") else words
    said = lab.cli(*shlex.split(line.replace("UPDATE", "2").replace("FILE", str(lab.file))))

    if end == "failed":  # it said that it would run what is on record
        assert "differs from that" in said.out
        lab.wait("failed")
    elif end == "rolled back":  # it meets the bug again, as the code is that on record
        lab.wait("failed")
        assert (lab.outcomes()[2], lab.trained()) == ("crashed", [1, 2])
    elif end == "archived":
        assert (lab.json("status"), lab.show()["state"], lab.show()["next_step"]) == ([], "failed", None)
    else:
        lab.wait()
        assert lab.trained() == end
        assert "Nothing is new" in (again := lab.submit().out)
        assert "Differs" not in again


def test_a_failed_arm_whose_checkpoints_were_only_looked_for_in_the_wrong_place_keeps_them(lab):
    lab.plain("--total {{until}}", checkpoints={"path": "step-{update}"}, until=10)
    lab.submit()
    lab.wait("failed")
    lab.plain("--total {{until}}", until=15)

    assert "`--amend`" in lab.submit().out
    lab.submit("--amend")
    lab.cli("resume", "a")

    lab.wait()
    assert lab.trained() == list(range(1, 16))


def test_the_options_leave_alone_an_arm_that_does_not_differ_and_a_dry_run_changes_nothing(lab):
    lab.tally(total=2, arms={"a": {}, "b": {"seed": 1}})
    lab.submit()
    lab.wait(), lab.wait(arm="b")
    lab.tally(total=2, arms={"a": {}, "b": {"seed": 2}})

    actions = [
        [arm["action"] for arm in lab.json("submit", lab.file, "--restart", *dry)["arms"]]
        for dry in (["--dry-run"], [])
    ]

    assert actions == [[None, "restart"]] * 2
    assert [len(lab.wait(arm=arm)["attempts"]) for arm in "ab"] == [1, 2]


@pytest.mark.parametrize("verb", ["submit", "amend"])
def test_on_a_terminal_accept_shows_the_files_and_asks_before_it_acts(lab, monkeypatch, verb):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    lab.tally()
    lab.submit("--hold")
    lab.write("helper.py", "")
    command = (verb, lab.file if verb == "submit" else "a", "--accept", "new helper")

    monkeypatch.setattr(sys, "stdin", Terminal("n\n"))
    assert "code: helper.py (new)" in lab.cli(*command, expect=1).err
    assert lab.events("amend") == []
    monkeypatch.setattr(sys, "stdin", Terminal("y\n"))
    lab.cli(*command)
    assert len(lab.events("amend")) == 1
