"""What is trained: the model, its data and its loss. The built-in GPT, a Hugging Face model, or a factory's."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import default_collate

import trainonce
from trainer import flops
from trainer.data import rows, sources
from trainer.gpt import Gpt
from trainer.losses import NextTokenLoss
from trainer.seeding import seed_all
from trainer.tensors import cast_inputs

_PARTS = ("model", "data", "validation", "loss", "collate", "tokenizer")


@dataclass
class Task:
    model: Any
    data: list[Any]  # a dataset for each stage
    validation: Any
    loss: Callable[[Any, Any], torch.Tensor]  # of the model and a batch: the mean
    collate: Callable[[list[Any]], Any]
    reads_files: bool  # its samples are then tokens, and the loss is a mean over those and not over the samples
    tokenizer: Any = None
    terms: dict[str, Any] = field(default_factory=dict)  # for the contract
    flops: Callable[[int], float] = lambda _: 0.0  # of a sample with so many tokens


def build_task(run: trainonce.Run, settings: dict[str, Any]) -> Task:
    model = settings["model"]
    seed_all(settings["seed"], "model")  # the same on every rank
    if model["factory"]:
        parts = _call_factory(run, model["factory"], model["options"])
    else:
        parts = (
            _load_hf(run, settings)
            if model["hf"]
            else {"model": Gpt(**{**model["gpt"], "context": settings["context"]})}
        )
    if settings["activation_checkpointing"]:
        if not hasattr(parts["model"], "gradient_checkpointing_enable"):
            run.refuse(
                "activation_checkpointing needs a model with gradient_checkpointing_enable(), as in transformers."
            )
        parts["model"].gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    parts["model"].train()
    cast_inputs(parts["model"], torch.bfloat16 if settings["precision"] == "bf16" else torch.float32)
    return _with_own_data(run, parts, settings) if "data" in parts else _with_files(run, parts, settings)


def _with_files(run: trainonce.Run, parts: dict[str, Any], settings: dict[str, Any]) -> Task:
    model, tokenizer = parts["model"], parts.get("tokenizer")
    files = [*settings["data"], *filter(None, [settings["validation"]])]
    if settings["model"]["factory"] and not settings["model"]["context"]:
        run.refuse("The factory returned no `data`. Return some, or set trainer.model.context to train on files.")
    opened = [sources.open_source(each, settings["context"], tokenizer) for each in files]
    for each, source in zip(files, opened, strict=True):
        cut = f"have nothing to learn in their first {settings['context']} tokens. Raise the model's `context`."
        if (share := source.share_cut_to_nothing()) == 1:
            run.refuse(f"The records of {each['path']} {cut}")
        if share and not run.checkpoint:
            run.warn(f"About {share:.0%} of the records of {each['path']} {cut}")
    vocabulary = model.get_input_embeddings().num_embeddings if hasattr(model, "get_input_embeddings") else None

    def collate(samples: list[rows.Rows]) -> rows.Rows:
        batch = rows.collate(samples)
        if vocabulary and (highest := int(max(map(torch.max, batch[:2])))) >= vocabulary:
            raise ValueError(
                f"The data has the token {highest}, and the model's vocabulary is {vocabulary}. Is `dtype` right?"
            )
        return batch

    data, validation = opened[: len(settings["data"])], opened[-1] if settings["validation"] else None
    loss, terms = parts.get("loss", NextTokenLoss(model)), parts.get("terms", {})
    return Task(model, data, validation, loss, collate, True, tokenizer, terms, flops.counter_for(model))


def _with_own_data(run: trainonce.Run, parts: dict[str, Any], settings: dict[str, Any]) -> Task:
    if "loss" not in parts:
        run.refuse("A factory that returns `data` must return `loss` too: a function of the model and a batch.")
    if settings["model"]["context"]:
        run.refuse("The factory returned `data`, and trainer.model.context is for training on files. Leave one out.")
    data, validation, wanted = parts["data"], parts.get("validation"), settings["validation"]
    if not hasattr(data, "__getitem__") and callable(data):
        validation = data(wanted["path"]) if wanted and wanted["path"] else validation
        stages = [data(stage["path"]) for stage in settings["data"]]
    elif any(each["path"] for each in [*settings["data"], *filter(None, [wanted])]):
        run.refuse("The factory returned a dataset, so no path would be read. Return a function of the path instead.")
    else:
        stages = [data] * len(settings["data"])
    if wanted and validation is None:
        run.refuse(
            "trainer.validation is set, and the factory returned no `validation`. Return one, or leave the key out."
        )
    sets: list[Any] = [*stages, validation] if wanted else stages
    for each in sets:
        if not (hasattr(each, "__len__") and hasattr(each, "__getitem__") and len(each)):
            run.refuse(
                "A factory's data must have a length above 0 and be indexed by number: a stream cannot be resumed."
            )
    collate, validation = parts.get("collate", default_collate), validation if wanted else None
    return Task(parts["model"], stages, validation, parts["loss"], collate, False, parts.get("tokenizer"))


def _call_factory(run: trainonce.Run, name: str, options: dict[str, Any]) -> dict[str, Any]:
    module, _, function = name.partition(":")
    folders = [os.getcwd(), os.path.abspath("src")]
    sys.path[:0] = folders
    if importlib.machinery.PathFinder.find_spec(
        "trainer", folders
    ):  # all of ours is imported, so theirs can have the name
        for ours in [each for each in sys.modules if each.partition(".")[0] == "trainer"]:
            del sys.modules[ours]
    made = getattr(importlib.import_module(module), function)(**options)
    parts = dict(made) if isinstance(made, Mapping) else {"model": made}
    if not isinstance(parts.get("model"), torch.nn.Module) or parts.keys() - set(_PARTS):
        run.refuse(f"{name} must return a torch module, or a dict with `model` and any of {', '.join(_PARTS[1:])}.")
    return parts


def _load_hf(run: trainonce.Run, settings: dict[str, Any]) -> dict[str, Any]:
    import transformers

    wanted, causal = settings["model"], transformers.AutoModelForCausalLM
    name, revision = wanted["hf"], wanted["revision"]
    config, unknown = transformers.AutoConfig.from_pretrained(
        name, revision=revision, return_unused_kwargs=True, **wanted["options"]
    )
    if strange := unknown.keys() & wanted["options"].keys():
        run.refuse(f"trainer.model.options: the configuration of {name} has no {', '.join(sorted(strange))}.")
    if settings["context"] > (longest := getattr(config, "max_position_embeddings", settings["context"])):
        run.refuse(f"{name} takes {longest} tokens at most. Set trainer.model.context to that, and restart.")
    dtype = torch.bfloat16 if settings["precision"] == "bf16" else torch.float32
    model = (
        causal.from_pretrained(name, revision=revision, config=config, dtype=dtype)
        if wanted["pretrained"]
        else causal.from_config(config, dtype=dtype)
    )
    has_none = os.path.isdir(name) and not any(file.startswith(("tokenizer", "vocab")) for file in os.listdir(name))
    tokenizer = None if has_none else transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    return {"model": model, "tokenizer": tokenizer, "terms": {"model_commit": getattr(config, "_commit_hash", None)}}
