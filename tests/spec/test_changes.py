import shlex

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import fill_command, values_of
from orchestrator.spec.changes import amend, respecify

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
