"""The trainer's entry point. Its one argument is the `trainer` section as JSON, with a few keys added."""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import sys
from pathlib import Path

import trainonce

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def main() -> None:
    settings = json.loads(Path(sys.argv[1]).read_text())
    extras = dict.fromkeys(("torch", "deepspeed", "safetensors"), "train")
    extras |= {"transformers": "hf"} if settings["model"]["hf"] else {}
    extras |= {"tensorboard": "tensorboard"} if settings["tensorboard"] else {}
    if missing := [name for name in extras if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"The built-in trainer needs {', '.join(missing)}, which {sys.executable} lacks. Install trainonce "
            f"with its `{extras[missing[0]]}` extra, or activate an environment that has them in `setup`."
        )
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # until the model is compiled, if it is. Muon never is.

    import torch.distributed

    from trainer.loop import train

    if not torch.cuda.is_available():
        _reuse_freed_memory()
    run = trainonce.attach(any_world_size=True)  # after the imports, which verifying the checkpoint hides behind
    try:
        train(run, settings)
    except SystemExit:  # the chunk is over; after an error, leave without waiting for the other ranks
        torch.distributed.destroy_process_group()
        raise
    torch.distributed.destroy_process_group()


def _reuse_freed_memory() -> None:
    """glibc gives each large tensor back to the kernel, so every update would fault its gradients' pages in anew."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
