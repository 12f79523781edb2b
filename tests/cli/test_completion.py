"""Tab completion, in a real bash."""

import os
import pty
import subprocess

import pytest
from support.waiting import until


@pytest.fixture
def after_a_tab(lab):
    """What a line has become once Tab is pressed at its end."""
    script, lines = lab.folder / "completion.sh", lab.folder / "lines"
    asking = {**os.environ, "_TRAINONCE_COMPLETE": "source_bash"}
    script.write_bytes(subprocess.check_output(["trainonce"], env=asking))
    keyboard, terminal = pty.openpty()
    surroundings = {**os.environ, "INPUTRC": os.devnull, "HISTFILE": os.devnull, "TERM": "dumb"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(
        ["bash", "--norc", "-i"], cwd=lab.notes, env=surroundings, start_new_session=True, **streams
    ) as bash:

        def complete(line):
            lines.write_text("")
            os.write(keyboard, f"{line}\t\x01echo >{lines} \n".encode())  # Ctrl-A goes to the start of the line
            return until(lines.read_text, "bash to complete the line").strip()

        os.write(keyboard, f". {script}\n".encode())
        yield complete
        bash.kill()
    os.close(keyboard)
    os.close(terminal)


def test_bash_completes_verbs_campaigns_and_arms_with_values_in_their_names(lab, after_a_tab):
    lab.campaign(command="true", campaign="sweep", arms={"trunk": {"grid": {"lr": [10, 25], "wd": [7]}}})
    lab.submit("--hold")
    completed = {
        "rollb": "rollback",
        "results sw": "results sweep",
        "show sweep/trunk-": "show sweep/trunk-lr=",
        "show trunk-lr=2": "show trunk-lr=25-wd=7",
        "cancel trunk-lr=25-wd=7 trunk-lr=10-wd=": "cancel trunk-lr=25-wd=7 trunk-lr=10-wd=7",
        "cancel trunk-lr=25-wd=7 --no": "cancel trunk-lr=25-wd=7 --now",
        "show nothing=": "show nothing=",
    }
    assert {typed: after_a_tab(f"trainonce {typed}").removeprefix("trainonce ") for typed in completed} == completed


@pytest.mark.service
def test_other_shells_get_whole_names_and_nothing_from_an_installation_that_is_out_of_order(lab, monkeypatch):
    lab.campaign(command="true", arms={"a": {"grid": {"lr": [10, 25]}}})
    lab.submit("--hold")
    with monkeypatch.context() as asking:
        asking.setenv("_TRAINONCE_COMPLETE", "complete_zsh")
        asking.setenv("_TYPER_COMPLETE_ARGS", "trainonce show a-lr=")
        offered = lab.cli().out
        asking.setenv("TRAINONCE_HOME", str(lab.file))
        said = lab.cli()
    assert ('"a-lr=10"' in offered, '"a-lr=25"' in offered, "a-lr" in said.out, said.err) == (True, True, False, "")
