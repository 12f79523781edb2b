"""Damaging checkpoints, and building by hand those whose frameworks need a GPU."""

import itertools
import json
import os
import struct
from argparse import Namespace

from orchestrator.checkpoints.inspection import inspect


def cut(path, size=None):
    os.truncate(path, path.stat().st_size // 2 if size is None else size)


def zero(path, at=None, size=4096):
    at = path.stat().st_size // 2 // 4096 * 4096 if at is None else at
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes(min(size, path.stat().st_size - at)))


def largest(folder, pattern="**/*"):
    return max((path for path in folder.glob(pattern) if path.is_file()), key=lambda path: path.stat().st_size)


def problems(path, **options):
    """Those of a checkpoint that must be invalid, as one text."""
    report = inspect(path, **options)
    assert report.status == "invalid", report
    assert not any(problem.endswith(".") for problem in report.problems)
    return "\n".join(report.problems)


def warnings(path, **options):
    """Those of a checkpoint that must be valid, as one text."""
    report = inspect(path, **options)
    assert (report.status, report.problems) == ("valid", [])
    return "\n".join(report.warnings)


def write_safetensors(path, name="weight", rows=64):
    data = struct.pack(f"<{rows * 64}f", *range(1, rows * 64 + 1))
    header = json.dumps({name: {"dtype": "F32", "shape": [rows, 64], "data_offsets": [0, len(data)]}}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def save(value, path):
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)
    return path


def megatron_legacy(root, tensor=2, pipeline=2, with_arguments=True):
    import torch

    folder = root / "iter_0000100"
    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    arguments = Namespace(**sizes, world_size=tensor * pipeline, use_distributed_optimizer=True)
    for first, second in itertools.product(range(tensor), range(pipeline)):
        rank = folder / (f"mp_rank_{first:02d}" + (f"_{second:03d}" if pipeline > 1 else ""))
        state = {"iteration": 100, "model": {"embedding": {"weight": torch.ones(8, 8)}}}
        save({**state, "args": arguments} if with_arguments else state, rank / "model_optim_rng.pt")
        save({"exp_avg": torch.rand(64)}, rank / "distrib_optim.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("100")
    return folder


def nanotron(root, tensor=2):
    import torch

    folder = root / "100"
    for rank in range(tensor):
        name = f"model_weight_pp-rank-0-of-1_tp-rank-{rank}-of-{tensor}.safetensors"
        write_safetensors(folder / "model/model/lm_head/pp_block" / name, "data")
        for kind in ("optimizer", "lr_scheduler"):
            save({"step": torch.ones(2)}, folder / kind / f"{kind}_pp-0-of-1_tp-{rank}-of-{tensor}_exp-0-of-1.pt")
        for replica in range(2):
            save(torch.get_rng_state(), folder / f"random/tp-{rank}-of-{tensor}_dp-{replica}-of-2_pp-0-of-1.pt")
    (folder / "config.yaml").write_text("general: {}\n")
    (folder / "optimizer/optimizer_config.json").write_text('{"type": "NamedOptimizer"}')
    (folder / "checkpoint_metadata.json").write_text(json.dumps({"tp": tensor, "metas": {"last_train_step": 100}}))
    (folder / "model_config.json").write_text("{}")
    return folder
