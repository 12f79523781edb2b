"""DeepSpeed's CPU Adam, which the offloaded optimizer uses: building it safely, and resuming it exactly."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.ops.op_builder import CPUAdamBuilder


def load() -> None:
    """Make the compiled operator ready for this process, building it if this kind of machine has none.

    torch's own cache is guarded by a lock file, and a job that is killed while it builds would leave every
    later job waiting for ever. So we build in a private folder and publish the library by rename.
    """
    builder = CPUAdamBuilder()
    if deepspeed.git_version_info.installed_ops.get(builder.name):
        return
    library = _cache() / f"{builder.name}.so"
    if not library.exists():
        _build(builder, library)
        return
    spec = importlib.util.spec_from_file_location(builder.name, library)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    builder._loaded_ops[builder.name] = module


def replay(optimizer: Any) -> None:
    """Bring a freshly loaded CPU Adam to the state of one that never stopped.

    It keeps beta**step as a running product of floats, which is not saved. After a restart it would use
    pow(), which differs in the last bits at most steps. Stepping a dummy rebuilds the product.
    """
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not hasattr(optimizer, "ds_opt_adam") or not optimizer.state:
        return
    steps = max(int(entry["step"]) for entry in optimizer.state.values())
    group = optimizer.param_groups[0]
    dummies = [torch.zeros(1) for _ in range(4)]
    for step in range(1, steps + 1):
        optimizer.ds_opt_adam.adam_update(
            optimizer.opt_id, step, 0.0, *group["betas"], group["eps"], 0.0, True, *dummies
        )


def _cache() -> Path:
    """One folder for each kind of CPU and set of versions: the build uses -march=native."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    kind = (
        features,
        platform.platform(),
        sys.version_info[:2],
        torch.__version__,
        deepspeed.__version__,
        torch.cuda.is_available(),
    )
    home = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(home, "trainonce", f"cpu-adam-{hashlib.sha256(repr(kind).encode()).hexdigest()[:16]}")


def _build(builder: Any, library: Path) -> None:
    print("Compiling DeepSpeed's CPU Adam. This can take minutes, and later jobs will use the result.")
    library.parent.mkdir(parents=True, exist_ok=True)
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=library.parent, ignore_cleanup_errors=True) as scratch:
        os.environ["TORCH_EXTENSIONS_DIR"] = scratch
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
        try:
            os.rename(builder.load().__file__, library)
        finally:
            os.environ.clear()
            os.environ.update(before)
