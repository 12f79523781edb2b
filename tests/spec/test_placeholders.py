import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import fill, fill_command, values_of
from orchestrator.spec.amend import amend
from orchestrator.spec.restart import respecify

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


TYPED = """
    campaign: c
    command: train {{params.rev}} {{params.ver}} {{params.n}} {{params.flag}} {{params.opt.lr}} {{params.sizes}}
    params: {rev: 0123456, ver: 3.10, n: 1e5, flag: True, opt: {lr: 1.0e-5}, sizes: [1e3, 007, True, a]}
    arms: {a: }
"""


def test_a_command_gets_each_param_as_it_was_typed_also_after_changes(lab, arms):
    def words(spec):
        spec = ArmSpec.model_validate(spec.stored())
        return shlex.split(fill_command(spec.command, values_of(spec)))[1:]

    typed = ["0123456", "3.10", "1e5", "True", "1.0e-5", '[1e3, "007", true, "a"]']
    spec = arms(TYPED)["a"]

    assert words(spec) == words(amend(spec, ["until=5"], lab.project)) == typed
    assert words(arms(TYPED, "params.n=2_000")["a"]) == [*typed[:2], "2_000", *typed[3:]]
    assert words(respecify(spec, ["params.ver=3.20"], lab.project, lab.home).spec) == [typed[0], "3.20", *typed[2:]]
