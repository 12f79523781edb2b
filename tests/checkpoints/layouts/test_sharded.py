"""The rules of DCP, Orbax, Megatron and nanotron. The last two are built by hand, around real torch files."""

import json
import shutil
import tracemalloc

import pytest
from support.checkpoints import cut, largest, megatron_legacy, nanotron, problems, save, warnings, zero

from orchestrator.checkpoints.inspection import inspect

pytestmark = pytest.mark.frameworks


def test_a_dcp_file_cut_between_two_items_is_invalid(real):
    file = real("dcp/step-2") / "__0_0.distcp"
    cut(file, file.read_bytes().index(b"PK\x05\x06") + 22)
    assert "__0_0.distcp is cut short" in problems(real("dcp/step-2"), quick=True)


def test_a_dcp_item_with_its_start_zeroed_is_invalid(real):
    zero(real("dcp/step-2") / "__1_0.distcp", 0, 64)
    assert "the item at byte 0 is overwritten" in problems(real("dcp/step-2"))


def test_a_dcp_inside_an_unknown_layout_is_checked(real):
    assert inspect(real("dcp")).status == "unverified"
    (real("dcp/step-2") / ".metadata").unlink()
    assert "step-2/.metadata is missing" in problems(real("dcp"))


@pytest.mark.parametrize(
    "lost", ["params/manifest.ocdbt", "params/_METADATA", "params/d", "params/ocdbt.process_0", "opt_state", "position"]
)
def test_an_orbax_step_that_lacks_a_part_is_invalid(real, lost):
    path = real("orbax-composite/2") / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert lost in problems(real("orbax-composite/2"), quick=True)


def test_an_orbax_step_with_a_temporary_name_is_invalid(real):
    step = real("orbax-composite/2")
    (step / "params").rename(step / "params.orbax-checkpoint-tmp")
    assert "params.orbax-checkpoint-tmp still has its temporary name" in problems(step)
    report = inspect(real("orbax-composite/1").rename(real("orbax-composite/1.orbax-checkpoint-tmp-17")))
    assert (report.status, report.update) == ("invalid", 1)


def test_an_orbax_step_needs_its_commit_time_but_not_the_newer_marker(real):
    step = real("orbax-flat/2")
    (step / "commit_success.txt").unlink()
    assert warnings(step) == ""
    metadata = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps({**metadata, "commit_timestamp_nsecs": None}))
    assert "no commit time" in problems(step)


def test_an_orbax_array_that_lacks_a_chunk_is_invalid(real):
    (real("orbax-no-ocdbt/2") / "params.dense.kernel/0.0").unlink()
    assert problems(real("orbax-no-ocdbt/2")) == "params.dense.kernel/ has 0 of its 1 chunks"


def test_a_zeroed_block_in_an_orbax_chunk_never_passes_in_silence(real):
    file = real("orbax-no-ocdbt/2") / "params.dense.kernel/0.0"
    whole = file.read_bytes()
    for at in range(0, len(whole) - 4096, 1024):
        file.write_bytes(whole)
        zero(file, at)
        report = inspect(real("orbax-no-ocdbt/2"))
        assert "params.dense.kernel/0.0" in "".join(report.problems + report.warnings)


def test_a_deep_ocdbt_tree_is_followed_to_every_value(real):
    import tensorstore

    step = real("orbax-flat/2")
    (step / "manifest.ocdbt").unlink()
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 8}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{step}/", "config": config}).result()
    for number in range(40):
        store[f"key-{number}"] = b"x" * (9000 if number == 17 else 20)
    assert warnings(step) == ""
    file = largest(step / "d")
    file.unlink()
    assert problems(step, quick=True) == f"d/{file.name} is missing"


def test_a_changed_byte_in_an_ocdbt_index_is_found_by_its_checksum(real):
    manifest = real("orbax-flat/2") / "manifest.ocdbt"
    *rest, last = manifest.read_bytes()
    manifest.write_bytes(bytes([*rest, last ^ 1]))
    assert warnings(manifest.parent, quick=True) == ""
    assert problems(manifest.parent) == "manifest.ocdbt is damaged: its index does not match its checksum"


def test_a_chunk_that_unpacks_to_far_more_than_its_size_is_read_in_flat_memory(real):
    import tensorstore

    step = real("orbax-no-ocdbt/2")
    place = {"driver": "file", "path": f"{step}/params.dense.kernel/"}
    metadata = {"shape": [32 << 20], "chunks": [32 << 20], "dtype": "|u1", "compressor": {"id": "zstd"}}
    array = tensorstore.open(
        {"driver": "zarr", "kvstore": place, "metadata": metadata}, create=True, delete_existing=True
    )
    array.result()[...] = 1
    assert (step / "params.dense.kernel/0").stat().st_size < 10_000
    tracemalloc.start()
    try:
        assert warnings(step) == ""
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_distributed_megatron_needs_its_metadata_json_but_no_common_pt(real, torch):
    folder = real("dcp/step-2").rename(real("dcp/iter_0000002"))
    assert problems(folder) == "metadata.json is missing"
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert (warnings(folder), inspect(folder).layout) == ("", "megatron")
    save({"iteration": 3}, folder / "common.pt")
    assert problems(folder) == "common.pt is of update 3, not 2"


def test_a_folder_around_one_iteration_needs_its_tracker(tmp_path, torch):
    root = tmp_path / "checkpoint-100"
    inner = megatron_legacy(root)
    (root / "latest_checkpointed_iteration.txt").unlink(missing_ok=True)
    assert problems(root) == "latest_checkpointed_iteration.txt is missing"
    (root / "latest_checkpointed_iteration.txt").write_text("100")
    assert (inspect(root).status, inspect(root).update, inspect(root).path) == ("valid", 100, root)
    cut(inner / "mp_rank_00_000/model_optim_rng.pt")
    assert problems(root).startswith("iter_0000100: mp_rank_00_000/model_optim_rng.pt")


def test_legacy_megatron_knows_its_grid_from_the_saved_arguments(tmp_path, torch):
    folder = megatron_legacy(tmp_path)
    report = inspect(folder)
    assert (report.status, report.layout, report.update, report.world_size) == ("valid", "megatron-legacy", 100, 4)
    (folder / "mp_rank_00_000/distrib_optim.pt").unlink()
    for rank in folder.glob("mp_rank_01_*"):
        shutil.rmtree(rank)
    assert "mp_rank_00_000/distrib_optim.pt is missing\nmp_rank_01_000/model_optim_rng.pt is missing" in problems(
        folder
    )


@pytest.mark.parametrize(("with_arguments", "verdict"), [(True, warnings), (False, problems)])
def test_a_tracker_behind_rejects_only_where_the_grid_is_unknown(tmp_path, torch, with_arguments, verdict):
    folder = megatron_legacy(tmp_path, with_arguments=with_arguments)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("50")
    assert "has not reached 100" in verdict(folder)


def test_nanotron_needs_every_file_of_its_grid(tmp_path, torch):
    folder = nanotron(tmp_path)
    report = inspect(folder)
    assert (report.status, report.layout, report.update, report.world_size) == ("valid", "nanotron", 100, 4)
    for file in [path for path in folder.rglob("*.*") if path.name != "config.yaml"]:
        kept = file.read_bytes()
        file.unlink()
        assert f"{file.name} is missing" in problems(folder, quick=True)
        file.write_bytes(kept)
    assert "is of update 100, not 200" in problems(folder.rename(tmp_path / "200"))
