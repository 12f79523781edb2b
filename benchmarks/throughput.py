"""Tokens a second of the built-in trainer and of its peers: one model, batch, optimizer and precision."""

import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.common import Row, read_lines, train

UPDATES, WARM = 16, 3
# For the HF Trainer, whose own have 500M elements whatever the model.
_BUCKETS = {"reduce_bucket_size": 20_000_000, "allgather_bucket_size": 20_000_000}
_LLAMA = {"model_type": "llama", "vocab_size": 8192, "max_position_embeddings": 128, "num_attention_heads": 4}
_SIZE = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}


class Workload(NamedTuple):
    """Each run takes a folder of its own beside the model and the text."""

    config: dict[str, Any]
    context: int
    micro: int
    accumulation: int
    precision: str
    resources: dict[str, int]

    @property
    def samples(self) -> int:
        return self.micro * self.accumulation * self.resources["ranks"]

    def prepare(self, folder: Path) -> None:
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(self.config))
        (folder / "text").write_bytes(os.urandom(2 * UPDATES * self.samples * self.context))

    def ours(self, folder: Path, coalesce: bool | str = "auto", **keys: Any) -> tuple[float, dict[str, Any]]:
        """With the contract and the last update's metrics."""
        trainer = {
            "model": {"hf": str(folder.with_name("model")), "pretrained": False, "context": self.context},
            "data": str(folder.with_name("text")),
            "schedule": {"updates": UPDATES},
            "batch": {"micro": self.micro, "accumulation": self.accumulation, "coalesce": coalesce},
            "precision": self.precision,
        }
        output = train(folder, trainer={**trainer, **keys}, resources=self.resources)
        journal = read_lines(output.with_name("allocations") / "0001/journal.jsonl")
        updates = [entry for entry in journal if entry["kind"] == "update"]
        contract = next(entry["contract"] for entry in journal if "contract" in entry)
        return self._rate([entry["time"] for entry in updates]), {**contract, **updates[-1]["metrics"]}

    def hf_trainer(self, folder: Path) -> float:
        keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2, **_BUCKETS}}
        arguments = {
            "max_steps": UPDATES,
            "per_device_train_batch_size": self.micro,
            "gradient_accumulation_steps": self.accumulation,
            "bf16": self.precision == "bf16",
            "logging_steps": 1,
            "deepspeed": {**dict.fromkeys(keys, "auto"), **zero},
        }
        return self._peer(folder, "hf.py", samples=UPDATES * self.samples, arguments=arguments)

    def compiled_loop(self, folder: Path) -> float:
        return self._peer(folder, "compiled.py", updates=UPDATES, micro=self.micro, accumulation=self.accumulation)

    def _peer(self, folder: Path, script: str, **settings: Any) -> float:
        """trainonce only starts its ranks."""
        settings |= {"model": str(folder.with_name("model")), "context": self.context}
        command = [sys.executable, script, str(folder / "ticks"), json.dumps(settings, indent=1)]
        train(folder, command=command, launch="rank", hook=False, resources=self.resources)
        return self._rate(json.loads((folder / "ticks").read_text()))

    def _rate(self, ticks: Sequence[float]) -> float:
        return self.samples * self.context / median(b - a for a, b in itertools.pairwise(ticks[WARM:]))


def measure(folder: Path, runs: int) -> Iterator[Row]:
    work = Workload({**_LLAMA, **_SIZE}, 128, 2, 4, "fp32", {"ranks": 2})
    work.prepare(folder)
    rounds = [
        (
            work.ours(folder / f"default-{n}")[0],
            work.hf_trainer(folder / f"theirs-{n}"),
            work.ours(folder / f"tight-{n}", coalesce=False)[0],
        )
        for n in range(runs)
    ]
    ours, theirs, tight = map(median, zip(*rounds, strict=True))
    beside = f"HF Trainer: {theirs:,.0f}, so {ours / theirs:.2f} times"
    yield Row("Built-in trainer, tokens a second", f"{ours:,.0f}", beside, "1.3 times", ours >= 1.3 * theirs)
    yield Row("With no room for `batch.coalesce`", f"{tight:,.0f}", f"{tight / theirs:.2f} times")
