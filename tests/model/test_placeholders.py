import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.model.placeholders import fill, fill_command, is_a_guess, with_resume_args

NASTY = st.text(st.sampled_from(list(" '\"`$(){}\\;|&*#!~\nxé")), min_size=1).filter(lambda text: text[-1] != "\n")


@pytest.mark.parametrize(
    "command",
    [
        "printf %s {{x}}",
        'printf %s "{{x}}"',
        "printf %s '{{x}}'",
        'printf %s "$(printf %s {{x}})"',
        ": it\\'s # isn't {{x}}\nprintf %s {{ x }}",
        ["printf", "%s", "{{x}}"],
    ],
)
@settings(max_examples=25)
@given(value=NASTY)
def test_a_value_reaches_the_command_as_it_is_wherever_it_stands(command, value):
    done = subprocess.run(["bash", "-c", fill_command(command, {"x": value})], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (value, "")


def test_other_values_are_json_and_other_braces_are_left_alone():
    values = {"a": True, "b": [1, "x"], "c": 5e-6}
    assert fill('{{a}} {{b}} {{c}} {{"{{"}}a}} {"k": {"n": 1}}', values) == 'true [1, "x"] 5e-06 {{a}} {"k": {"n": 1}}'


@pytest.mark.parametrize(
    ("command", "expected", "guess"),
    [
        ("train -x", "train -x R", False),
        ("train 2>&1 | tee log | cat", "train 2>&1 R | tee log | cat", False),
        ("train 'a|b' \"$(c | d)\" \\| e # f | g", "train 'a|b' \"$(c | d)\" \\| e R  # f | g", False),
        ("train \\\n  -x |\n  tee log", "train \\\n  -x R |\n  tee log", False),
        ("train &> log;", "train &> log R ;", False),
        ("env | sort; cd x && train |& tee log", "env | sort; cd x && train R |& tee log", True),
        ("# first\nprepare\ntrain\n# the end", "# first\nprepare\ntrain R \n# the end", True),
        ("train {{ resume_args }} && evaluate", "train R && evaluate", False),
        (["train", "|"], ["train", "|", "R"], False),
        (["train", "{{resume_args}}", "last"], ["train", "R", "last"], False),
    ],
)
def test_the_arguments_go_to_the_script_and_not_to_what_follows_it(command, expected, guess):
    assert (with_resume_args(command, "R"), is_a_guess(command)) == (expected, guess)
    assert "resume_args" not in str(with_resume_args(command, None))
