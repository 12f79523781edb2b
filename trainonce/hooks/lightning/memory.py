"""What one rank of an unbroken run would still know, and Lightning's checkpoint leaves out."""

from __future__ import annotations

import csv
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from trainonce.hooks.briefing import briefing
from trainonce.hooks.lightning.position import has_workers
from trainonce.hooks.wrapping import wrapped

_SUMS = ("value", "cumulated_batch_size")
_TRACKS = "track_running_stats"


class Memory:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        self._sums: dict[str, list[dict[str, Any]]] = {}  # of `self.log(on_epoch=True)`, until each is logged again

    @contextmanager
    def followed(self) -> Iterator[None]:
        def log(call: Any) -> Any:
            if parts := self._sums.pop(call.args[0], None):
                result = self._results[call.args[0]]
                for name in parts[0]:
                    values = sys.modules["torch"].stack([part[name] for part in parts])
                    extreme = name == "value" and (result.meta.is_max_reduction or result.meta.is_min_reduction)
                    value = result.meta.reduce_fx(values) if extreme else values.sum(0)
                    setattr(result, name, value.to(call.args[1].device))
            return call()

        def reset(call: Any) -> Any:
            if not (call.args or call.keywords):  # the epoch is over
                self._sums.clear()
            return call()

        with ExitStack() as stack:
            stack.enter_context(wrapped(self._results, "update_metrics", log))
            stack.enter_context(wrapped(self._results, "reset", reset))
            yield

    @property
    def validation_loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def take(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        running = (item for item in self._results.items() if item[1].is_tensor and not item[1].has_reset)
        sums = {key: {name: vars(each)[name] for name in _SUMS if name in vars(each)} for key, each in running}
        return {
            "sums": {**self._sums, **sums},
            "callback_metrics": dict(trainer.callback_metrics),
            "metrics": {
                name: {
                    part: getattr(metric, part)
                    for part in (*getattr(metric, "_defaults", ()), "_update_count")
                    if hasattr(metric, part)
                }
                for name, metric in self._metrics()
            },
            "evaluating": [name for name, part in module.named_modules() if not part.training],
            "frozen": [name for name, weight in module.named_parameters() if not weight.requires_grad],
            "statistics": {name: vars(part)[_TRACKS] for name, part in module.named_modules() if _TRACKS in vars(part)},
            "validation_workers": [has_workers(loader) for loader in self.validation_loaders],
            "should_stop": trainer.should_stop and not trainer.fit_loop._can_stop_early,
            "logs": [(logger.version, _table_of(logger)) for logger in self._versioned()],
        }

    def give_back(self, saved: dict[str, Any], shares: list[dict[str, Any]]) -> None:
        """`shares` are the memories whose running sums this rank takes on: its own, unless the ranks have changed."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        loop = trainer.fit_loop.epoch_loop.val_loop
        if saved["validation_workers"] and loop._combined_loader is None:
            trainer.validating = True
            loop.setup_data()
            trainer.training = True
        for loader, had_workers in zip(self.validation_loaders, saved["validation_workers"], strict=False):
            if had_workers and not has_workers(loader):
                iter(loader)  # only its first pass draws a seed
        self._sums, trainer.should_stop = {}, saved["should_stop"]
        for key, sums in (item for share in shares for item in share["sums"].items()):
            self._sums.setdefault(key, []).extend(sums if isinstance(sums, list) else [sums])
        trainer._logger_connector._callback_metrics.update(_on(device, saved["callback_metrics"]))
        for name, metric in self._metrics():
            for part in saved["metrics"].get(name, {}) if shares else ():
                states = [share["metrics"][name][part] for share in shares]
                setattr(metric, part, _on(metric.device, _joined(metric, part, states)))
            if not shares:
                metric.reset()
            metric._computed = None
        evaluating = set(saved["evaluating"])
        for name, part in trainer.lightning_module.named_modules():
            part.training = name not in evaluating
            if name in saved["statistics"]:
                setattr(part, _TRACKS, saved["statistics"][name])
        frozen = set(saved["frozen"])  # a script freezes at its start what it may have thawed since
        for name, weight in trainer.lightning_module.named_parameters():
            if weight.is_leaf and weight.requires_grad == (name in frozen):
                weight.requires_grad = name not in frozen

    def continue_the_logs(self, saved: dict[str, Any]) -> None:
        """A logger would begin another version. Or else a CSVLogger would delete the file that it finds."""
        for logger, (version, table) in zip(self._versioned(), saved["logs"], strict=False):
            if vars(logger).get("_version", version) is None:
                logger._version = version
            if table and (brief := briefing()) and (path := brief.places.path_of(table["path"])).is_file():
                with path.open(newline="") as file:
                    rows = list(itertools.islice(csv.DictReader(file), table["rows"]))
                with suppress(AttributeError):
                    logger.experiment.metrics[:0] = [{name: cell for name, cell in row.items() if cell} for row in rows]
                    logger.save()

    def _versioned(self) -> list[Any]:
        loggers = self._trainer.loggers if self._trainer.is_global_zero else ()
        return [each for each in loggers if type(each).__name__ in ("CSVLogger", "TensorBoardLogger")]

    def _metrics(self) -> list[tuple[str, Any]]:
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        return [item for item in self._trainer.lightning_module.named_modules() if isinstance(item[1], kind)]


def _joined(metric: Any, part: str, states: list[Any]) -> Any:
    """As torchmetrics joins that state across ranks."""
    if len(states) == 1:
        return states[0]
    if isinstance(states[0], list):
        return [*itertools.chain(*states)]
    if part == "_update_count":
        return sum(states)
    torch, reduction = sys.modules["torch"], metric._reductions[part]
    if getattr(reduction, "__name__", "") == "dim_zero_cat":
        return reduction(states)
    return reduction(torch.stack(states)) if reduction else states[0]


def _table_of(logger: Any) -> dict[str, Any] | None:
    if not (path := getattr(logger.experiment, "metrics_file_path", None)):
        return None
    logger.save()
    if (brief := briefing()) is None or not os.path.isfile(path):
        return None
    with open(path, newline="") as file:
        return {"path": brief.places.name_of(path), "rows": sum(1 for _ in csv.reader(file)) - 1}


def _on(device: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _on(device, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_on(device, each) for each in value]
    return value.to(device) if hasattr(value, "to") else value
