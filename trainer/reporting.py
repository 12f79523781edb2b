"""What rank 0 prints, and writes for TensorBoard."""

from __future__ import annotations

import resource
from typing import Any

import torch

import trainonce
from trainer import flops
from trainonce.stages import Stage


class Reporter:
    def __init__(self, run: trainonce.Run, tensorboard: bool) -> None:
        self._run = run
        self._writer: Any = None
        if tensorboard and run.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            # It then drops what an earlier job wrote beyond the checkpoint, so the curve never doubles back.
            self._writer = SummaryWriter(str(run.output / "tensorboard"), purge_step=run.update + 1)

    def say(self, text: str) -> None:
        if self._run.rank == 0:
            print(text)

    def describe(self, stages: list[Stage], until: int) -> None:
        update = self._run.update
        for stage in stages:
            left = max(0, min(stage.end, until) - max(update, stage.start - 1))
            used, to_come = stage.used(update), max(0, stage.used(until) - stage.used(update))
            self.say(
                f"stage {stage.number}: {stage.samples} samples; {used} used, and {to_come} to come in {left} updates"
            )

    def report(self, update: int, metrics: dict[str, float]) -> None:
        self._run.report(update, **metrics)
        self.say("  ".join([f"update {update}", *(f"{name} {value:.5g}" for name, value in metrics.items())]))
        for name, value in metrics.items() if self._writer else ():
            self._writer.add_scalar(name, value, update)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()


def speed(unit: str, count: float, work: float, seconds: float, device: torch.device) -> dict[str, float]:
    """`count` is of the whole update, and `work` is a rank's mean share of its FLOPs."""
    rates = {f"{unit}_per_second": count / seconds, **({"tflop_per_second": work / seconds / 1e12} if work else {})}
    peak = flops.peak_of(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return {**rates, "mfu": work / seconds / peak} if work and peak else rates


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
