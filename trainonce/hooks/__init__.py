"""One adapter for each framework. It patches the framework's loop, and speaks to the chunk through a Session.

The observer follows any other torch loop, and the trackers' adapters keep an attempt in one run.
"""

from __future__ import annotations

import importlib
import os
from functools import partial
from typing import Any

from trainonce.patches.importing import when_imported

HOOK_VARIABLE = "TRAINONCE_HOOK"
BRIEFING_VARIABLE = "TRAINONCE_BRIEFING"
# A framework's module, and the function that gets it when, and only if, the process imports it.
ADAPTERS = {"transformers.trainer": "hf.adapter:patch"}
# These need a briefing, which an arm of an earlier edition does not get.
BRIEFED_ADAPTERS = {
    "lightning.pytorch.trainer.trainer": "lightning.adapter:patch",
    "pytorch_lightning.trainer.trainer": "lightning.adapter:patch",
    "argparse": "observer.flags:patch",
    "torch": "observer.adapter:patch",
    "safetensors.torch": "observer.adapter:patch_safetensors",
    "deepspeed.runtime.engine": "observer.adapter:patch_deepspeed",
    "accelerate.accelerator": "accelerate:patch",
    "wandb": "trackers:patch_wandb",
    "torch.utils.tensorboard.writer": "trackers:patch_tensorboard",
    "tensorboardX.writer": "trackers:patch_tensorboard",
    "mlflow.tracking.client": "trackers:patch_mlflow",
}


def install() -> None:
    for framework, adapter in {**ADAPTERS, **(BRIEFED_ADAPTERS if BRIEFING_VARIABLE in os.environ else {})}.items():
        when_imported(framework, partial(_patch, adapter))


def _patch(adapter: str, module: Any) -> None:
    name, _, function = adapter.partition(":")
    patch = getattr(importlib.import_module(f"{__name__}.{name}"), function)
    try:
        patch(module)
    except AttributeError as error:
        importlib.import_module(f"{__name__}.fallback").note_moved(module.__name__, error)
