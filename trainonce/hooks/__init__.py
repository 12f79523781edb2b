"""One adapter for each framework. It patches the framework's loop, and speaks to the chunk through a Session."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from trainonce.patches.importing import when_imported

HOOK_VARIABLE = "TRAINONCE_HOOK"
# A framework's module, and the adapter whose `patch` gets it when, and only if, the process imports it.
ADAPTERS = {"transformers.trainer": "trainonce.hooks.hf.adapter"}


def install() -> None:
    for framework, adapter in ADAPTERS.items():
        when_imported(framework, partial(_patch, adapter))


def _patch(adapter: str, module: Any) -> None:
    importlib.import_module(adapter).patch(module)
