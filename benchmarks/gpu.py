"""On one GPU: the built-in trainer beside its peers, the price of `deterministic`, and the stall of a large save."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import saves
from benchmarks.common import HEAD, Row, enter_installation
from benchmarks.throughput import Workload

# GPT-2's 124M, with the vocabulary rounded up as is usual, since 50,257 suits no matrix unit.
_GPT = {"model_type": "gpt2", "vocab_size": 50304, **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)}
_SMALL = {"vocab_size": 8192, "n_embd": 256, "n_layer": 4, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
# In a process of its own, so that this one holds nothing on the GPU.
_CARD = "import torch; print(f'{torch.cuda.get_device_name()}, with torch {torch.__version__}')"


def measure(folder: Path, *, on_cpus: bool) -> Iterator[Row]:
    if on_cpus:
        work, keys = Workload(_GPT | _SMALL, 128, 4, 8, "bf16", {"ranks": 1}), {"compile": True}
    else:
        work, keys = Workload(_GPT, 1024, 16, 8, "bf16", {"ranks": 1, "gpus": 1}), {}
    work.prepare(folder)
    ours, facts = work.ours(folder / "default", **keys)
    said = ", ".join(f"{name} {facts[name]:.2f}" for name in ("tflop_per_second", "mfu") if name in facts)
    yield Row("Built-in trainer, tokens a second", f"{ours:,.0f}", f"{said}, compile {facts['compile']}".lower())
    for name, peer, target in (("The HF Trainer", work.hf_trainer, 1.3), ("A compiled loop", work.compiled_loop, 0.95)):
        theirs = peer(folder / peer.__name__)
        yield Row(name, f"{ours / theirs:.2f} times", f"{theirs:,.0f}", f"{target} times", ours >= target * theirs)
    free, _ = work.ours(folder / "free", deterministic=False, **keys)
    yield Row("With `deterministic: false`", f"{free:,.0f}", f"{free / ours:.2f} times the default")
    shape = {"layers": 2, "width": 512} if on_cpus else {"layers": 20, "width": 2048}
    yield from saves.stalls(folder, 1, shape, "bf16", work.resources)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make benchmark-gpu ARGS=", description=__doc__)
    parser.add_argument("--on-cpus", action="store_true", help="run the same code with small models, and no GPU")
    on_cpus, began = parser.parse_args().on_cpus, time.monotonic()
    card = "CPUs" if on_cpus else subprocess.run([sys.executable, "-c", _CARD], capture_output=True, text=True).stdout
    if not card:
        sys.exit(f"There is no GPU that {sys.executable} can use. To run the same code on CPUs, add ARGS=--on-cpus.")
    print(f"One run on {card.strip()}.\n\n{HEAD}")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        enter_installation(Path(folder))
        for row in measure(Path(folder), on_cpus=on_cpus):
            print(row, flush=True)
    print(f"\nThat took {time.monotonic() - began:.0f} s.")


main()
