"""Gives a resumed script's generators back their state, and tells whether it has resumed, and on new batches."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainonce.channel import ADDRESS_VARIABLE
from trainonce.hooks import randomness
from trainonce.hooks.briefing import Briefing, place, program, tell
from trainonce.hooks.observer.files import key_of
from trainonce.hooks.randomness import Randomness
from trainonce.saving import kept

_NODES, _TENSORS, _VALUES = 20_000, 8, 1024
_REPEATS = (
    "After the resume the script trains on the run's first batches again, and so will every later job. It draws "
    "them from a generator of its own, which it seeds at its start. Have it save and restore that generator, or seed "
    "it with the update."
)


class LoaderPass:
    """The start of one pass through a data loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.data = data_of(loader)
        self.randomness = Randomness([loader])

    def plain(self) -> dict[str, Any]:
        return {"data": self.data, "randomness": self.randomness.plain()}


def data_of(loader: Any) -> str:
    length = None
    with suppress(TypeError, NotImplementedError):
        length = len(loader.dataset)
    return f"{type(loader.dataset).__name__} {length}"


def this_job() -> str:
    return hashlib.sha256(os.environ.get(ADDRESS_VARIABLE, "").encode()).hexdigest()[:12]


class Resumption:
    def __init__(self, brief: Briefing) -> None:
        self.loaded = False  # it has read a file of its checkpoint
        self.over = not brief.checkpoint  # nothing is restored once it trains
        self.first_batch: list[str] | None = None  # what only the run's first batch has
        self.next_pass: dict[str, Any] | None = None  # to be replayed in place of the one on record
        self._brief = brief
        self._facts: dict[str, Any] | None = None
        self._seen: list[set[str]] = []
        self._passed = False

    @property
    def facts(self) -> dict[str, Any]:
        """What this rank noted with the save."""
        if self._facts is None and self._brief.checkpoint and self._brief.follows:
            self._read(Path(self._brief.checkpoint))
        return self._facts or {}

    def _read(self, folder: Path) -> None:
        with suppress(OSError, ValueError):
            facts = json.loads((folder / kept.state_name(place()[0])).read_bytes())
            if facts["program"] == program() and facts["job"] != this_job():
                self._facts = facts

    def after_load(self, path: Any) -> None:
        brief = self._brief
        if self.over or brief.checkpoint is None:
            return
        if not brief.follows:
            self._read(kept.folder_beside(brief.output) / kept.GENERATORS / key_of(path))
            ours = self._facts is not None
        elif brief.note:
            copy = Path(brief.checkpoint, brief.places.name_of(path))
            ours = copy.exists() or Path(brief.checkpoint) in Path(path).absolute().parents
        else:
            ours = Path(brief.checkpoint).resolve() in (real := Path(path).resolve(), *real.parents)
        self.loaded |= ours
        if ours and self.facts:
            randomness.restore(self.facts["randomness"])

    def after_optimizer_load(self) -> None:
        """Again, as a model may have been built since. A script that has set the generators itself knows better."""
        if self.over or not self.facts or self.facts["has_its_own"]:
            return
        if not self.loaded or sys.modules["torch"].initial_seed() == self.facts["randomness"]["seed"]:
            randomness.restore(self.facts["randomness"])

    def before_pass(self, loader: Any) -> None:
        """An unbroken run may have evaluated between the save and this pass."""
        record = None if self.over or self._passed else self.next_pass or self.facts.get("pass")
        if record and record["data"] == data_of(loader):
            self._passed, state = True, record["randomness"]
            seeded_anew = sys.modules["torch"].initial_seed() != state["seed"]
            if self.next_pass or (self.facts.get("passed") and not seeded_anew):
                randomness.restore(state, [loader])
            elif not (self.facts.get("has_its_own") or seeded_anew):
                randomness.restore_own(state, [loader])

    def has_happened(self, optimizers: Iterable[Any]) -> bool:
        weights = self.facts.get("weights")
        if self.loaded or (weights is not None and weights == fingerprint(optimizers)):
            return True
        return weights is None and any(optimizer.state for optimizer in optimizers)

    def see_batch(self, loss: Any) -> None:
        """Of each update, until `wants_batches` is false."""
        self._seen.append(batch_of(loss))
        if not self._brief.checkpoint:
            self.first_batch = sorted(self._seen[0] - self._seen[1]) if self._seen[1:] else None
            return
        self.first_batch = self.facts.get("first_batch")
        if self._seen[0].intersection(self.first_batch or ()) and self.facts.get("next_is_first") is False:
            tell(_REPEATS)

    @property
    def wants_batches(self) -> bool:
        return len(self._seen) < (1 if self._brief.checkpoint else 2)


def fingerprint(optimizers: Iterable[Any]) -> str | None:
    """Of a few of the weights."""
    samples = []
    for optimizer in optimizers:
        weights = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        chosen = (weights[0], weights[len(weights) // 2], weights[-1]) if weights else ()
        samples += [_sample(getattr(each, "_local_tensor", each)) for each in chosen]
    return hashlib.sha256(repr(samples).encode()).hexdigest()[:16] if any(samples) else None


def batch_of(loss: Any) -> set[str]:
    """Digests of what the backward pass has been left that no gradient flows to: inputs, labels, masks."""
    torch = sys.modules["torch"]
    plain = (each for each in _saved_for(loss) if type(each) is torch.Tensor)
    given = [each for each in plain if not each.requires_grad and each.numel() >= 16]
    whole = [each for each in given if not each.is_floating_point()]
    chosen = (*whole[:_TENSORS], *whole[-_TENSORS:], *given[-_TENSORS:])
    return {hashlib.sha256(repr(_sample(each)).encode()).hexdigest()[:12] for each in chosen}


def _saved_for(loss: Any) -> Iterator[Any]:
    """From the loss towards the inputs. What is packed away stays so: unpacking it would run the model."""
    nodes: list[Any] = [getattr(loss, "grad_fn", None)]
    seen = {None}
    names: dict[type, list[str]] = {}
    for node in nodes:
        if node in seen or len(seen) > _NODES:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if type(node) not in names:
            names[type(node)] = [name for name in dir(node) if name.startswith("_raw_saved_")]
        for name in names[type(node)]:
            with suppress(RuntimeError, AttributeError):
                raw = getattr(node, name)
                if all(each.unpack_hook is None for each in (raw if isinstance(raw, tuple) else [raw])):
                    saved = node.saved_tensors if hasattr(node, "saved_tensors") else getattr(node, name[4:])
                    yield from saved if isinstance(saved, tuple) else [saved]


def _sample(tensor: Any) -> list[Any]:
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != sys.modules["torch"].strided:
        return []
    flat = tensor.detach().reshape(-1)
    return list(flat[:: max(1, len(flat) // _VALUES)].tolist())
