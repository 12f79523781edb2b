"""The state of a process's random generators, and of those that a data loader has for itself."""

from __future__ import annotations

import base64
import importlib
import random
import sys
from collections.abc import Iterable
from typing import Any

Plain = dict[str, Any]


class Randomness:
    """Taking one is quick. `plain` is not, and gives what JSON can hold."""

    def __init__(self, loaders: Iterable[Any] = ()) -> None:
        torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
        self._python = random.getstate()
        self._numpy = numpy.get_state(legacy=False) if numpy else None
        self._torch, self._seed = torch.get_rng_state(), torch.initial_seed()
        self._cuda = (torch.cuda.current_device(), torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else None
        self._own = [generator.get_state() for generator in generators_of(loaders)]

    def plain(self) -> Plain:
        numpy = self._numpy
        if numpy and "key" in numpy["state"]:
            numpy = {**numpy, "state": {**numpy["state"], "key": numpy["state"]["key"].tolist()}}
        return {
            "python": self._python,
            "numpy": numpy if numpy and numpy["bit_generator"] == "MT19937" else None,
            "torch": _as_text(self._torch),
            "seed": self._seed,
            "cuda": self._cuda and (self._cuda[0], _as_text(self._cuda[1])),
            "own": [_as_text(state) for state in self._own],
        }


def restore(state: Plain, loaders: Iterable[Any] = ()) -> None:
    torch, (version, numbers, gauss) = sys.modules["torch"], state["python"]
    random.setstate((version, tuple(numbers), gauss))
    if state["numpy"]:
        importlib.import_module("numpy.random").set_state(state["numpy"])
    torch.set_rng_state(_as_tensor(state["torch"]))
    if state["cuda"] and state["cuda"][0] < torch.cuda.device_count():
        torch.cuda.set_rng_state(_as_tensor(state["cuda"][1]), state["cuda"][0])
    restore_own(state, loaders)


def restore_own(state: Plain, loaders: Iterable[Any]) -> None:
    for generator, text in zip(generators_of(loaders), state["own"], strict=False):
        generator.set_state(_as_tensor(text))


def generators_of(loaders: Iterable[Any]) -> list[Any]:
    """Samplers lie inside one another."""
    found, parts, seen = {}, list(loaders), set()
    for part in parts:
        if id(part) not in seen:
            seen.add(id(part))
            inside = getattr(part, "__dict__", {})
            if isinstance(generator := inside.get("generator"), sys.modules["torch"].Generator):
                found[id(generator)] = generator
            parts += [inside[name] for name in ("base_dataloader", "sampler", "batch_sampler") if name in inside]
    return list(found.values())


def _as_text(state: Any) -> str:
    return base64.b64encode(bytes(state.tolist())).decode()


def _as_tensor(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8).clone()
