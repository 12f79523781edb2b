import json
import shutil

import pytest

from orchestrator.checkpoints.shape import Shape
from trainonce import pieces
from trainonce.hashing import files_under
from trainonce.saving.checkpoints import Checkpoints, PlainMover, choose
from trainonce.saving.pattern import Pattern
from trainonce.saving.retention import Retention
from trainonce.saving.seal import SEAL_NAME, Seal, measure, write_seal


@pytest.fixture
def line(tmp_path):
    (tmp_path / "output").mkdir()
    return Checkpoints(tmp_path / "output", tmp_path / "staging", tmp_path / "quarantine", PlainMover(), Shape())


def save(line, *updates, pinned=False, asked=False, best=None):
    for update in updates:
        folder = line.staging / str(update)
        (folder / "shards").mkdir(parents=True)
        (folder / "shards" / "0.pt").write_bytes(b"weights" * 100)
        (folder / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": best}))
        write_seal(folder, Seal(update, measure(folder, files_under(folder)), {"world_size": 1}, pinned, asked=asked))
        line.install(folder, line.place(update).path)


def prune(line, *rule, below=10**9, **options):
    """Return the updates that are left."""
    for found in line.surplus(Retention(*rule, **options), below):
        line.take_out(found)
    return sorted(found.update for found in line.find())


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    "0.pt has 0 bytes": lambda folder: (folder / "shards/0.pt").write_bytes(b""),
    "0.pt has changed": lambda folder: edit(folder / "shards/0.pt", b"w", b"W"),
    "0.pt is missing": lambda folder: shutil.rmtree(folder / "shards"),
    f"no {SEAL_NAME}": lambda folder: (folder / SEAL_NAME).unlink(),
    "is damaged": lambda folder: (folder / SEAL_NAME).write_text("{"),
    "its own checksum": lambda folder: edit(folder / SEAL_NAME, b'"world_size": 1', b'"world_size": 3'),
    "for update 9": lambda folder: shutil.copy(folder.with_name("checkpoint-9") / SEAL_NAME, folder),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_its_cause(line, cause):
    save(line, 9, 10)
    assert choose(line.find()).update == 10

    DAMAGE[cause](line.place(10).path)

    choice = choose(line.find())
    assert (choice.update, [found.update for found in choice.rejected]) == (9, [10])
    assert cause in choice.describe_rejected()


def test_a_file_that_cannot_be_read_is_no_verdict(line, monkeypatch):
    def unreadable(piece):
        raise OSError(5, "Input/output error")

    save(line, 1, 2)
    monkeypatch.setattr(pieces, "hash_piece", unreadable)
    with pytest.raises(OSError, match="Input/output"):
        choose(line.find())


def test_a_single_file_shares_its_fate_with_its_companions_and_a_linked_one_is_kept(tmp_path):
    shape = Shape(Pattern("model-{update}.bin"), ("optimizer-{update}.bin", "config"))
    line = Checkpoints(tmp_path, tmp_path / ".staging", tmp_path / ".quarantine", PlainMover(), shape)
    for name in ("config", *(f"{part}-{update}.bin" for part in ("model", "optimizer") for update in (1, 2, 3, 4))):
        (tmp_path / name).write_text("whole")
    for found in line.find():
        line.seal_in_place(found.path, choose([found], shape).seal)
    (tmp_path / "best.bin").symlink_to("model-1.bin")
    (tmp_path / "optimizer-4.bin").write_text("torn")

    choice = choose(line.find())
    line.set_aside(*choice.rejected)
    prune(line, 1)

    assert (choice.update, choice.describe_rejected()) == (
        3,
        "model-4.bin: optimizer-4.bin has 4 bytes, and 5 were sealed",
    )
    left = ["best.bin", "config", "model-1.bin", "model-3.bin", "optimizer-1.bin", "optimizer-3.bin"]
    assert sorted(path.name for path in tmp_path.glob("[!.]*") if path.suffix != ".conf") == left


def test_pruning_spares_pins_and_counts_only_whole_checkpoints(line):
    save(line, 1, pinned=True)
    save(line, 2, 3, 4, 5, 6)
    (line.place(5).path / "shards/0.pt").unlink()

    assert prune(line, 2, pins=[2]) == [1, 2, 4, 5, 6]


def test_by_default_only_the_saves_that_we_asked_for_go_and_only_behind_two_valid_ones(line):
    save(line, 10, 20, 30)
    save(line, 15, 25, 35, 45, asked=True)

    assert prune(line, below=45) == [10, 20, 30, 35, 45]
    assert prune(line, "all") == prune(line) == [10, 20, 30, 35, 45]
    save(line, 50)
    assert prune(line) == [10, 20, 30, 45, 50]


@pytest.mark.parametrize(
    ("limit", "best", "left"),
    [(3, None, [20, 30, 40]), (3, 10, [10, 30, 40]), (3, 40, [20, 30, 40]), (1, None, [40]), (1, 10, [10, 40])],
)
def test_the_scripts_own_limit_counts_its_own_saves_alone_and_its_best_among_them(line, limit, best, left):
    save(line, 10, 20, 30, 40, best=best and f"/elsewhere/checkpoint-{best}")
    save(line, 41, 42, asked=True, best=best and f"/elsewhere/checkpoint-{best}")
    assert prune(line, own_limit=limit) == [*left, 41, 42]


def test_the_scripts_own_limit_never_takes_the_last_valid_checkpoint(line):
    save(line, 10, 20)
    (line.place(20).path / "shards/0.pt").write_bytes(b"torn")
    assert prune(line, own_limit=1) == [10, 20]


def test_a_number_applies_to_all_saves_but_the_scripts_best(line):
    save(line, 10, 20, 30, best="out/checkpoint-10")
    save(line, 35, asked=True, best="out/checkpoint-10")
    assert prune(line, 1, own_limit=3) == [10, 35]


def test_a_checkpoint_that_is_named_the_best_is_spared(tmp_path):
    shape = Shape(Pattern("*-{update}.bin"), ("*.bin",))
    line = Checkpoints(tmp_path, tmp_path / ".staging", tmp_path / ".quarantine", PlainMover(), shape)
    for name in ("best-1", "best-2", "bestiary-3", "model-4"):
        (tmp_path / f"{name}.bin").write_text("whole")
    for found in line.find():
        line.seal_in_place(found.path, choose([found], shape).seal)
    assert prune(line, 1) == [2, 4]
