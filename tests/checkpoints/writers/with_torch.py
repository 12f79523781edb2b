"""Writes checkpoints with torch, HF Trainer, DeepSpeed and Lightning, and the weights that each should export.

The libraries are imported once, and each run forks from that. Usage: with_torch.py FOLDER
"""

import multiprocessing
import os
import sys
from pathlib import Path

os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import deepspeed
import lightning
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

ROOT = Path(sys.argv[1])
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Net(torch.nn.Module):
    """Sizes that two ranks cannot share evenly, a tied weight, a frozen one and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = (torch.nn.Linear(67, 67) for _ in range(3))
        self.tied.weight = self.second.weight
        self.first.bias.requires_grad = False
        self.register_buffer("scale", torch.rand(67))

    def forward(self, x):
        return self.tied(self.second(self.first(x * self.scale.to(x.dtype)))).square().mean()


def expect(name, weights):
    if int(os.environ.get("RANK", 0)) == 0:
        weights = {key: value.detach().contiguous().clone() for key, value in weights.items()}
        safetensors.torch.save_file(weights, ROOT / f"{name}.expected")


def hf(name, **options):
    config = GPT2Config(n_layer=1, n_head=1, n_embd=33, vocab_size=65, n_positions=8, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(65, (16, 8))]
    options |= {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    arguments = TrainingArguments(ROOT / name, use_cpu=True, report_to=[], disable_tqdm=True, **options)
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
    trainer.train()
    trainer.save_state()
    if "deepspeed" in options:
        expect(name, get_fp32_state_dict_from_zero_checkpoint(ROOT / name / "checkpoint-2"))
    else:
        expect(name, trainer.model.state_dict())


def zero_config(stage, **more):
    small = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, "stage3_prefetch_bucket_size": 10**4}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **small, **more}}


def zero(name, stage, bf16=False, **more):
    net = Net()
    groups = [{"params": [p for p in net.parameters() if p.ndim == n and p.requires_grad]} for n in (2, 1)]
    config = {**zero_config(stage, **more), "bf16": {"enabled": bf16}}
    engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.AdamW(groups), config=config)
    for _ in range(2):
        engine.backward(engine(torch.rand(2, 67, dtype=torch.bfloat16 if bf16 else torch.float32)))
        engine.step()
        engine.save_checkpoint(ROOT / name)
    expect(name, get_fp32_state_dict_from_zero_checkpoint(ROOT / name) if stage == 3 else net.state_dict())


def sharded(name):
    mesh = init_device_mesh("cpu", (2,))
    whole = {"rows": torch.rand(67, 33), "columns": torch.rand(5, 67, 3).bfloat16(), "copied": torch.rand(7)}
    places = {"rows": Shard(0), "columns": Shard(1), "copied": Replicate()}
    model = {key: distribute_tensor(value, mesh, [places[key]]) for key, value in whole.items()}
    moments = {key: torch.rand_like(value) for key, value in model.items()}
    state = {"model": model, "optimizer": {"state": moments}, "step": 2}
    dcp.save(state, checkpoint_id=ROOT / name / "step-2")
    dcp.save(state, checkpoint_id=ROOT / f"{name}-apart" / "step-2", use_collectives=False)
    expect(name, whole)


def fsdp(name):
    """Accelerate turns FSDP off on a CPU, so this makes its two calls to DCP beside the rest of a real checkpoint."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
    from torch.distributed.fsdp import fully_shard

    hf(name)
    folder = ROOT / name / "checkpoint-2"
    model = fully_shard(GPT2LMHeadModel.from_pretrained(folder), mesh=init_device_mesh("cpu", (2,)))
    weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=folder / "optimizer_0")
    expect(name, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    if os.environ["RANK"] == "0":
        for replaced in ("model.safetensors", "optimizer.pt"):
            (folder / replaced).unlink()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def lit(name):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(ROOT / name, save_last="link", save_top_k=-1)
    model = Lit()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[saver])
    trainer.fit(model, torch.utils.data.DataLoader(torch.rand(2, 67), batch_size=2))
    expect(name, model.state_dict())


def run(ranks, write, name, *arguments, **options):
    def rank_main(rank):
        torch.manual_seed(0)
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            torch.distributed.init_process_group("gloo", f"file://{ROOT}/{name}.store", rank=rank, world_size=ranks)
        write(name, *arguments, **options)
        if ranks > 1:
            torch.distributed.barrier()

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=rank_main, args=(rank,), daemon=True) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        if process.exitcode != 0:
            sys.exit(f"{name} ended with {process.exitcode}")


run(1, hf, "hf")
run(1, hf, "hf-only-model", save_only_model=True)
run(2, hf, "hf-ddp")
run(2, hf, "hf-zero2", deepspeed=zero_config(2))
run(2, hf, "hf-zero3", deepspeed=zero_config(3))
run(2, zero, "zero0", 0)
run(2, zero, "zero1", 1)
run(2, zero, "zero2", 2, bf16=True)
run(2, zero, "zero3", 3, sub_group_size=1000)
run(2, zero, "zero3-bf16", 3, bf16=True)
run(2, sharded, "dcp")
run(2, fsdp, "hf-fsdp")
run(1, lit, "lightning")
