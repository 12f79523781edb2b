"""What holds for every layout, on checkpoints that the real libraries wrote."""

import os
import random

import pytest
from support.checkpoints import cut, largest, problems, warnings, zero
from support.garbling import garble

from orchestrator.checkpoints.inspection import inspect

pytestmark = pytest.mark.frameworks
LAYOUTS = {
    "hf/checkpoint-2": ("hf", 1),
    "hf-ddp/checkpoint-2": ("hf", 2),
    "hf-zero2/checkpoint-2": ("hf-deepspeed", 2),
    "hf-zero3/checkpoint-2": ("hf-deepspeed", 2),
    "hf-fsdp/checkpoint-2": ("hf-fsdp", 2),
    **{f"{run}/global_step2": ("deepspeed", 2) for run in ("zero0", "zero1", "zero2", "zero3", "zero3-bf16")},
    "dcp/step-2": ("dcp", None),
    "dcp-apart/step-2": ("dcp", None),
    "orbax-composite/2": ("orbax-composite", None),
    **{f"orbax-{kind}/2": ("orbax", None) for kind in ("flat", "no-ocdbt", "zarr3")},
}
each_layout = pytest.mark.parametrize("name", LAYOUTS)


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@each_layout
@pytest.mark.parametrize("quick", [False, True])
def test_a_whole_checkpoint_is_valid_without_warnings(written, name, quick):
    report = inspect(written(name), quick=quick)
    assert (report.status, report.problems, report.warnings) == ("valid", [], [])
    assert (report.update, report.layout, report.world_size) == (2, *LAYOUTS[name])


@each_layout
def test_progress_adds_up_to_the_size_of_the_files(written, name):
    counts = []
    inspect(written(name), progress=counts.append)
    assert sum(counts) == sum(path.stat().st_size for path in files(written(name)))


@each_layout
def test_a_users_own_files_and_markers_change_nothing(real, name):
    folder = real(name)
    for extra in ("DONE", "saved.json", "lock.bin", "trainonce-seal.json"):
        (folder / extra).touch()
    (folder / "log.json").write_text('{"loss": 1}\n{"loss": NaN}\n')
    (folder / "tokens.bin").write_bytes(bytes(5000))
    (folder / "dangling").symlink_to("nowhere")
    assert warnings(folder) == "saved.json is not valid JSON, but is no part of this layout"


@each_layout
def test_a_truncated_file_is_named(real, name):
    file = largest(real(name))
    cut(file)
    said = problems(real(name), quick="no-ocdbt" not in name)  # there, nothing records the size of a chunk
    assert f"{file.relative_to(real(name))} is cut short" in said


@each_layout
def test_a_zeroed_block_is_found_by_reading_every_byte(real, name):
    file = largest(real(name))
    zero(file)
    assert inspect(real(name), quick=True).status == "valid"
    assert f"{file.relative_to(real(name))} is damaged" in problems(real(name))


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("orbax")])
def test_the_loss_of_any_file_that_a_resume_reads_is_found(real, name):
    folder = real(name)
    spare = {"zero_to_fp32.py", "zero_to_torch.py", "config.json", "generation_config.json", "training_args.bin"}
    for file in files(folder):
        if file.name in spare or (file.name == "model.safetensors" and "zero" in name):
            continue
        kept = file.read_bytes()
        file.unlink()
        if files(folder):
            assert file.name in problems(folder, quick=True)
        file.write_bytes(kept)


@each_layout
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_garbled_files_give_a_verdict_and_never_an_exception(real, name):
    folder, chance = real(name), random.Random(name)
    verdicts = set()
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 25))):
        file = chance.choice([path for path in files(folder) if path.stat().st_size])
        kept = file.read_bytes()
        file.write_bytes(garble(kept, chance))
        verdicts.add(inspect(folder).status)
        file.write_bytes(kept)
    assert "invalid" in verdicts
