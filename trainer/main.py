"""The trainer's entry point. Its one argument is the `trainer` section as JSON, with the seed added."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path

import trainonce


def main() -> None:
    missing = [name for name in ("torch", "deepspeed", "safetensors") if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(
            f"The built-in trainer needs {', '.join(missing)}, which {sys.executable} lacks. Install trainonce "
            "with its `train` extra, or activate an environment that has them in `setup`."
        )
    settings = json.loads(Path(sys.argv[1]).read_text())
    run = trainonce.attach()
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # nothing here is compiled, and loading it takes seconds

    import torch.distributed

    from trainer.loop import train

    try:
        train(run, settings)
    except SystemExit:  # the chunk is over; after an error, leave without waiting for the other ranks
        torch.distributed.destroy_process_group()
        raise
    torch.distributed.destroy_process_group()
