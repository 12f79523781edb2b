import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.spec.placeholders import fill, fill_command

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
