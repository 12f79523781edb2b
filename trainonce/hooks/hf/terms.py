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

from trainonce.hooks.datasets import digest_of, length_of, rows_of

_BATCHES = 1000


def of_arguments(trainer: Any) -> dict[str, Any]:
    """Known before the checkpoint is loaded, which a change in these could make fail in obscure ways."""
    args, config = trainer.args, deepspeed_config(trainer)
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
        "deepspeed": deepspeed_config(trainer).get("scheduler"),
    }
    data = getattr(loader, "dataset", None)
    terms = {
        **({"batch": trainer._train_batch_size} if args.auto_find_batch_size else {}),
        "schedule": {key: value for key, value in schedule.items() if value is not None},
        "learning_rate": args.learning_rate,
        **({} if str(kind).startswith("constant") else {"max_steps": total}),
        "data_length": length_of(data),
        "data_order_seed": args.seed if args.data_seed is None else args.data_seed,
        "data_order": order_of(getattr(loader, "batch_sampler", None), data),
        "data_rows": rows_of(data),
    }
    plain: dict[str, Any] = json.loads(json.dumps(terms, default=lambda value: type(value).__name__))
    return plain


def deepspeed_config(trainer: Any) -> Mapping[str, Any]:
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return getattr(plugin, "deepspeed_config", None) or {}


def order_of(sampler: Any, data: Any) -> str | None:
    """Of the first batches' indices, drawn from a copy of the sampler."""
    if sampler is None or length_of(data) is None:
        return None
    try:
        with borrowed_randomness():
            batches = itertools.islice(copy.deepcopy(sampler, {id(data): data}), _BATCHES)
            return digest_of([[int(index) for index in batch] for batch in batches])
    except Exception:  # the sampler is the user's, and anything may keep it from being copied
        return None


@contextmanager
def borrowed_randomness() -> Iterator[None]:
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
