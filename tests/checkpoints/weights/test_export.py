"""Exported weights, compared bit for bit with the model that trained or with DeepSpeed's own merge."""

import importlib.util
import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from support.checkpoints import cut, megatron_legacy, nanotron, save, write_safetensors
from support.zero import trainer

from orchestrator.checkpoints.weights import WeightsError, from_orbax, write_weights

pytestmark = pytest.mark.frameworks


def load(path):
    import safetensors.torch

    return safetensors.torch.load_file(path)


def assert_same(folder, expected, name="model.safetensors"):
    found = load(folder / name)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert found[key].double().equal(tensor.double()), key


def refused(checkpoint, out, **options):
    with pytest.raises(WeightsError) as caught:
        write_weights(checkpoint, out, **options)
    assert not list(out.iterdir())
    return str(caught.value)


@pytest.mark.parametrize(
    "name",
    [
        *("zero0", "zero1", "zero2/global_step2", "zero3", "hf-zero3/checkpoint-2", "hf-fsdp/checkpoint-2"),
        *("dcp/step-2", "dcp-apart/step-2", "lightning/last.ckpt"),
        *(f"orbax-{kind}/2" for kind in ("composite", "flat", "no-ocdbt", "zarr3")),
    ],
)
def test_the_weights_are_those_that_trained(written, out, name):
    run = "orbax" if name.startswith("orbax") else name.partition("/")[0].removesuffix("-apart")
    result = write_weights(written(name), out)
    assert_same(out, load(written(f"{run}.expected")))
    assert result.files == sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())


def test_zero3_in_bf16_gives_the_fp32_masters(written, out):
    assert "fp32" in write_weights(written("zero3-bf16"), out).notes[0]
    assert_same(out, load(written("zero3-bf16.expected")))


def test_a_trainers_safetensors_and_settings_are_copied_and_nothing_else(real, out):
    folder = real("hf-zero2/checkpoint-2")
    (folder / "tokenizer.json").write_text("{}")
    result = write_weights(folder, out)
    assert result.files == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert all((out / name).read_bytes() == (folder / name).read_bytes() for name in result.files)


def test_a_zero3_stub_is_passed_over(real, out, torch):
    folder = real("hf-zero3/checkpoint-2")
    save({"lm_head.weight": torch.empty(0), "a.buffer": torch.ones(1)}, folder / "pytorch_model.bin")
    assert "stub" in write_weights(folder, out).notes[0]
    assert load(out / "model.safetensors")["lm_head.weight"].shape == (65, 33)


def test_safetensors_shards_are_copied_with_their_index_unless_one_is_torn(tmp_path, out):
    shards = {key: f"model-0000{number}-of-00002.safetensors" for number, key in enumerate("ab", 1)}
    files = [write_safetensors(tmp_path / "saved" / name, key) for key, name in shards.items()]
    (tmp_path / "saved/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    cut(files[1])
    assert f"{shards['b']} is cut short" in refused(tmp_path / "saved", out)
    write_safetensors(files[1], "b")
    assert write_weights(tmp_path / "saved", out).files == [*shards.values(), "model.safetensors.index.json"]


@pytest.mark.parametrize(("name", "result"), [("pytorch_model", "model"), ("adapter_model", "adapter_model")])
def test_a_bin_file_becomes_safetensors(tmp_path, out, torch, name, result):
    weights = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).state_dict()
    write_weights(save(weights, tmp_path / "saved" / f"{name}.bin").parent, out)
    assert_same(out, weights, f"{result}.safetensors")


def test_shared_and_strided_storages_of_every_type_come_out_dense(tmp_path, out, torch):
    base = torch.rand(6, 10, 4)
    views = [base, base[2], base.permute(2, 0, 1), base[1:, ::3, 2], base[0, 0].expand(3, 4), base[1, 2, 3], base[:0]]
    views += [base[:, :1, :1].expand(6, 2, 5), torch.nn.Parameter(base), torch.rand(600_000, 2)[:, 1]]
    kinds = (torch.bfloat16, torch.half, torch.double, torch.int8, torch.bool, torch.uint16, torch.float8_e4m3fn)
    views += [(base * 9).to(kind).transpose(0, 1) for kind in kinds]
    weights = {f"w{index}": view for index, view in enumerate(views)}
    write_weights(save(weights, tmp_path / "a.pt"), out)
    assert_same(out, weights)


def test_the_model_is_found_among_other_state_and_loses_its_wrappers_prefix(tmp_path, out, torch):
    model = torch.nn.ModuleDict({"loss_head": torch.nn.Linear(3, 4), "sampler": torch.nn.Linear(2, 2)})
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    state = {"model": model.state_dict(prefix="module."), "o": optimizer.state_dict(), "rng": torch.get_rng_state()}
    save(state, tmp_path / "saved/state.pt")
    save(optimizer.state_dict(), tmp_path / "saved/other.pt")
    write_safetensors(tmp_path / "saved/random_state_0.safetensors")
    assert write_weights(tmp_path / "saved", out).source == "the item model of state.pt"
    assert_same(out, model.state_dict())


def test_a_parameter_is_kept_whatever_it_is_called(tmp_path, out, torch):
    weights = {name: torch.rand(2) for name in ("step_embedding", "loss_weights", "random_features", "opt.bias")}
    result = write_weights(save({**weights, "rng_state": torch.get_rng_state()}, tmp_path / "a.pt"), out)
    assert_same(out, weights)
    assert result.notes == ["These were not taken for weights: rng_state."]


def test_the_builtin_trainers_checkpoint_gives_its_final_weights(lab, out):
    lab.campaign(trainer=trainer(lab, 5, offload=False), resources={"ranks": 2})
    lab.submit()
    output = Path(lab.wait()["output"])
    said = lab.json("verify", output.parents[1])
    assert (said["latest"], said["checkpoints"][-1]["layout"]) == (str(output / "checkpoint-5"), "deepspeed")
    write_weights(output / "checkpoint-5", out)
    assert_same(out, load(output / "final/model.safetensors"))


def test_a_whole_pickled_module_gives_its_state_dict(tmp_path, out, torch):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    write_weights(save(model, tmp_path / "a.pt"), out)
    assert_same(out, model.state_dict())


def test_between_several_candidates_the_item_chooses(tmp_path, out, torch):
    state = {"teacher": {"w": torch.rand(3)}, "student": {"w": torch.rand(3)}}
    file = save(state, tmp_path / "saved/a.pt")
    assert "student, teacher" in refused(file, out)
    assert "no item 'pupil'" in refused(file, out, item="pupil")
    shutil.copy(file, file.with_name("b.pt"))
    assert "a.pt, b.pt" in refused(file.parent, out)
    write_weights(file.parent, out, item="b.pt:student")
    assert_same(out, state["student"])


def test_weights_are_streamed_in_flat_memory(tmp_path, out, torch):
    file = save({"a": torch.rand(8 << 20), "b": torch.rand(2048, 2048).T}, tmp_path / "a.pt")
    tracemalloc.start()
    try:
        write_weights(file, out)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_lost_shard_is_named_and_leaves_nothing_behind(real, out):
    for name in ("zero3/global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt", "dcp/step-2/__1_0.distcp"):
        real(name).unlink()
        assert f"{name} is missing" in refused(real(name).parent, out)


def test_what_cannot_be_converted_soundly_is_refused_with_a_way_on(tmp_path, out, torch):
    torch.save({"w": torch.rand(3)}, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    sparse = save({"w": torch.eye(3).to_sparse()}, tmp_path / "sparse.pt")
    for checkpoint in (megatron_legacy(tmp_path), nanotron(tmp_path), tmp_path / "legacy.pt", sparse):
        assert "`after` key" in refused(checkpoint, out)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda root: megatron_legacy(root, 1, 1), "embedding.weight"),
        (lambda root: nanotron(root, 1), "model.lm_head.pp_block.weight"),
    ],
)
def test_megatron_and_nanotron_on_one_rank_keep_their_own_names(tmp_path, out, torch, build, name):
    write_weights(build(tmp_path), out)
    assert list(load(out / "model.safetensors")) == [name]


def test_orbax_restores_the_copied_item_alone(written, out, monkeypatch, fork_from):
    fork_from("jax")
    monkeypatch.setattr(from_orbax, "_SLAB", 1000)
    assert write_weights(written("orbax-composite/2"), out).source == "the item params"
    assert sorted(path.name for path in out.iterdir()) == ["model.safetensors", "params"]
    assert_same(out, load(written("orbax.expected")))
    program = (
        "import sys, orbax.checkpoint as ocp, safetensors.flax as st\n"
        "restored, expected = ocp.StandardCheckpointer().restore(sys.argv[1]), st.load_file(sys.argv[2])\n"
        "assert all((restored['dense'][key] == expected[f'dense.{key}']).all() for key in ('kernel', 'bias'))"
    )
    subprocess.run([sys.executable, "-c", program, out / "params", written("orbax.expected")], check=True)


def test_without_tensorstore_only_an_item_of_weights_alone_is_exported(written, out, monkeypatch):
    flat, composite = written("orbax-flat/2"), written("orbax-composite/2")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "trainonce[orbax]" in refused(flat, out)
    assert all(name.startswith("params/") for name in write_weights(composite, out).files)
