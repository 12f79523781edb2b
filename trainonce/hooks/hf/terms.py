"""A Trainer's part of the contract. Working it out loads no sample and spends no random number."""

from __future__ import annotations

import copy
import itertools
import json
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainonce.hashing import hash_json

_BATCHES = 1000
_ROWS = 16
_VALUES = 256  # of each row
_DEPTH = 4


def of_arguments(trainer: Any) -> dict[str, Any]:
    """Known before the checkpoint is loaded, which a change in these could make fail in obscure ways."""
    args, config = trainer.args, _deepspeed_config(trainer)
    halves = (name for name in ("bf16", "fp16") if getattr(args, name) or config.get(name, {}).get("enabled") is True)
    return {
        "accumulation": args.gradient_accumulation_steps,
        **({} if args.auto_find_batch_size else {"batch": args.train_batch_size}),
        "precision": next(halves, "fp32"),
        "zero_stage": config.get("zero_optimization", {}).get("stage"),
    }


def of_run(trainer: Any) -> dict[str, Any]:
    args, total, loader = trainer.args, trainer.state.max_steps, trainer.callback_handler.train_dataloader
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    schedule = {
        "kind": kind,
        "warmup": args.get_warmup_steps(total),
        "options": getattr(args, "lr_scheduler_kwargs", None) or None,
        "deepspeed": _deepspeed_config(trainer).get("scheduler"),
    }
    data = getattr(loader, "dataset", None)
    terms = {
        **({"batch": trainer._train_batch_size} if args.auto_find_batch_size else {}),
        "schedule": {key: value for key, value in schedule.items() if value is not None},
        "learning_rate": args.learning_rate,
        **({} if str(kind).startswith("constant") else {"max_steps": total}),
        "data_length": _length(data),
        "data_order_seed": args.seed if args.data_seed is None else args.data_seed,
        "data_order": _order(loader),
        "data_rows": _digest(_rows(data, _length(data), _DEPTH)),
    }
    plain: dict[str, Any] = json.loads(json.dumps(terms, default=lambda value: type(value).__name__))
    return plain


def _deepspeed_config(trainer: Any) -> Mapping[str, Any]:
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return getattr(plugin, "deepspeed_config", None) or {}


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _digest(value: Any) -> str | None:
    return hash_json(value)[:12] if value else None


def _order(loader: Any) -> str | None:
    """Of the first batches' indices, drawn from a copy of the sampler."""
    sampler, data = getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None)
    if sampler is None or _length(data) is None:
        return None
    try:
        with _borrowed_randomness():
            batches = itertools.islice(copy.deepcopy(sampler, {id(data): data}), _BATCHES)
            return _digest([[int(index) for index in batch] for batch in batches])
    except Exception:  # the sampler is the user's, and anything may keep it from being copied
        return None


@contextmanager
def _borrowed_randomness() -> Iterator[None]:
    """Seeded alike in every job, and put back afterwards."""
    generator, numpy = sys.modules["torch"].default_generator, sys.modules["numpy"].random
    states = generator.get_state(), numpy.get_state(), random.getstate()
    generator.manual_seed(0)
    numpy.seed(0)
    random.seed(0)
    try:
        yield
    finally:
        generator.set_state(states[0])
        numpy.set_state(states[1])
        random.setstate(states[2])


def _rows(data: Any, length: int | None, depth: int) -> Any:
    """A few rows from wherever a dataset keeps them. Its own `__getitem__` may augment, count or be slow."""
    if not length or not depth or isinstance(data, str) or not (isinstance(data, Mapping) or _length(data) == length):
        return None
    places = sorted({n * (length - 1) // (_ROWS - 1) for n in range(_ROWS)})
    library = type(data).__module__.partition(".")[0]
    if library == "datasets" and hasattr(data, "with_format"):
        data = data.with_format(None)
        for name, feature in data.features.items():  # reading images and sound would decode them
            data = data.remove_columns(name) if hasattr(feature, "decode_example") else data
        return [_plain(data[place], _DEPTH) for place in places] if data.column_names else None
    if isinstance(data, list | tuple | range) or (library in ("torch", "numpy") and hasattr(data, "shape")):
        return [_plain(data[place], _DEPTH) for place in places]
    parts = dict(data) if isinstance(data, Mapping) else dict(getattr(data, "__dict__", {}))
    parts.update(enumerate(parts.pop("tensors")) if type(data).__name__ == "TensorDataset" else ())
    return sorted(filter(None, (_digest(_rows(part, length, depth - 1)) for part in parts.values())))


def _plain(value: Any, depth: int) -> Any:
    """Whole numbers and text only: fractions differ between kinds of CPU, and folders between clusters."""
    if hasattr(value, "reshape") and hasattr(value, "tolist"):
        value = value.reshape(-1)[:_VALUES].tolist()
    if isinstance(value, str):
        return value.rpartition("/")[2][:_VALUES]
    if isinstance(value, Mapping) and depth:
        return {str(key): _plain(item, depth - 1) for key, item in itertools.islice(value.items(), _VALUES)}
    if isinstance(value, list | tuple) and depth:
        return [_plain(item, depth - 1) for item in value[:_VALUES]]
    return value if isinstance(value, int) else None
