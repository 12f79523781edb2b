"""Arms of the built-in trainer, and comparing them bit for bit."""

import pickle
import random
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

SAMPLES, GLOBAL_BATCH = 128, 8
UPDATES_PER_EPOCH = SAMPLES // GLOBAL_BATCH


def trainer(lab, updates, offload=True, precision="fp32"):
    words = random.Random(1).choices(["lease ", "seal ", "standby ", "arm ", "chunk.\n"], k=2000)
    lab.write("corpus.txt", "".join(words)[: SAMPLES * 16 + 1])
    return {
        "model": {"gpt": {"layers": 2, "width": 32, "heads": 2, "context": 16, "dropout": 0.1}},
        "data": [{"path": "corpus.txt"}],
        "epochs": updates,
        "optimizer": {"lr": 3e-3, "offload": offload},
        "schedule": {"updates": updates, "warmup": 4},
        "batch": {"micro": 2, "accumulation": 2},
        "precision": precision,
    }


def masters(lab, arm):
    return masters_in(Path(lab.show(arm)["checkpoints"][-1]["path"]))


_Stage = IntEnum("_Stage", "optimizer_states gradients weights")  # early releases of Python 3.11 pickle the name


class _WithoutDeepSpeed(pickle.Unpickler):
    """A shard names a few of its classes, which would cost each worker its import."""

    def find_class(self, module, name):
        if module.startswith("deepspeed."):
            return _Stage if name == "ZeroStageEnum" else type(name, (), {"__init__": lambda *_: None})
        return super().find_class(module, name)


def masters_in(checkpoint):
    """The fp32 master weights of every rank, as bytes."""
    import torch

    reader = SimpleNamespace(__name__="reader", Unpickler=_WithoutDeepSpeed)
    paths = sorted(checkpoint.glob("*/*_optim_states.pt"))
    shards = [torch.load(path, "cpu", reader, weights_only=False) for path in paths]
    assert {count for shard in shards for count in shard["optimizer_state_dict"]["partition_count"]} == {len(shards)}
    assert all(shard["optimizer_state_dict"]["zero_stage"] == 2 for shard in shards)
    groups = [group for shard in shards for group in shard["optimizer_state_dict"]["single_partition_of_fp32_groups"]]
    assert {group.dtype for group in groups} == {torch.float32}
    return [group.detach().numpy().tobytes() for group in groups]


def steady(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("_per_second", "_memory_gb", "mfu"))}


def assert_same_run(lab, one, other):
    curves = [[(each["update"], steady(each["metrics"])) for each in lab.json("updates", arm)] for arm in (one, other)]
    assert curves[0] == curves[1]
    assert [update for update, _ in curves[0]] == list(range(1, lab.show(one)["update"] + 1))
    assert curves[0][-1][1]["loss"] < curves[0][0][1]["loss"]
    assert masters(lab, one) == masters(lab, other)
    finals = [Path(lab.show(arm)["output"], "final", "model.safetensors").read_bytes() for arm in (one, other)]
    assert finals[0] == finals[1]
