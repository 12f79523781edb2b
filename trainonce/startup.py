"""What runs when a Python process starts inside a managed job, from our `sitecustomize`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

from trainonce import hooks
from trainonce.patches import signals, stacks
from trainonce.patches.importing import when_imported

_OLDEST = (3, 10)  # for the hook; this module itself must load in older ones


def run(our_file: str) -> None:
    signals.install()
    stacks.offer()
    when_imported("torch.utils.cpp_extension", _make_builds_safe)
    if os.environ.get(hooks.HOOK_VARIABLE) and sys.version_info[:2] >= _OLDEST:
        hooks.install()
    # Ours comes first on the path, and would hide the environment's own.
    ours = os.path.dirname(our_file)
    others = [folder for folder in sys.path if os.path.abspath(folder) != ours]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _make_builds_safe(cpp_extension: object) -> None:
    from trainonce.patches import builds

    builds.patch(cpp_extension)
