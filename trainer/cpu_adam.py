"""DeepSpeed's CPU Adam, which the offloaded optimizer uses: building it safely."""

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

from trainonce.patches.builds import cpu_kind
from trainonce.storage import link


def load() -> None:
    """Make the compiled operator ready for this process, building it if this kind of machine has none.

    torch's own cache is guarded by a lock file, and a job that is killed while it builds would leave every
    later job waiting for ever. So we build in a private folder and publish the library by a link. A rename
    could replace one that another node has mapped, whose processes would die of SIGBUS.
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


def _cache() -> Path:
    """One folder for each kind of CPU and set of versions: the build uses -march=native."""
    kind = (
        cpu_kind(),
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
            link(Path(builder.load().__file__), library)
        finally:
            os.environ.clear()
            os.environ.update(before)
