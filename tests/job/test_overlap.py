"""Which scripts are known to be held by the observer."""

from types import SimpleNamespace as Stub

import pytest

from orchestrator.job.start.overlap import will_be_held
from orchestrator.model.records import AmendRequest
from trainonce.hooks.observer.files import key_of
from trainonce.saving import kept
from trainonce.saving.checkpoints import Checkpoints, Choice, PlainMover
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Seal, measure

OBSERVED = kept.SaveNote("output/ckpt.pt", program="train.py")


@pytest.fixture
def is_held(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "ckpt.pt").write_text("weights")
    checkpoints = Checkpoints(tmp_path / "output", tmp_path / "staging", tmp_path / "quarantine", PlainMover())
    choice = Choice(Found(8, folder, folder.name), Seal(8, measure(folder, ["ckpt.pt"]), {}))

    def ask(note=OBSERVED, briefed=True, hooked=False, pace=1.0, sealed=8, requests=()):
        if note:
            note.write(folder)
        job = Stub(ending=Stub(pace=pace, sealed=sealed), intent=Stub(requests=0))
        history = Stub(spec=Stub(is_briefed=briefed), allocations_here=[job], requests=requests)
        return will_be_held(history, checkpoints, choice, hooked=hooked)

    return ask


@pytest.mark.parametrize(
    "doubt",
    [
        {"briefed": False},
        {"hooked": True},
        {"pace": None},
        {"sealed": 4},
        {"requests": [AmendRequest.model_construct(spec="another")]},
        {"note": kept.SaveNote("output/ckpt.pt")},
        {"note": kept.SaveNote("output/ckpt.pt", program="train.py", stage=2)},
    ],
)
def test_only_a_command_that_the_observer_saw_write_this_checkpoint_is_held(is_held, doubt):
    assert (is_held(), is_held(**doubt)) == (True, False)


def test_a_described_script_is_held_if_the_observer_kept_its_generators_with_this_checkpoint(is_held, tmp_path):
    generators = tmp_path / kept.FOLDER / kept.GENERATORS
    (generators / "7-of-another-save").mkdir(parents=True)
    assert not is_held(note=None)
    (generators / key_of(tmp_path / "checkpoint/ckpt.pt")).mkdir()
    assert is_held(note=None)
