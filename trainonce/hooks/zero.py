"""Loads the ZeRO-1 or ZeRO-2 shards of another number of ranks, and proves the result before anything is trained.

Each rank maps the source's files and copies only its own new partition. DeepSpeed's own converter is not used: it goes
by `param_slice_mappings`, which ignores the order of `round_robin_gradients`, and so scrambles the weights silently.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trainonce.hooks.session import Session
from trainonce.hooks.wrapping import wrapped

_MASTER = "master copy"
_MASTERS, _BASE, _GAPS = "single_partition_of_fp32_groups", "base_optimizer_state", "param_alignment_paddings"
# Their state has one value for each element, and their step does not depend on where a partition ends.
_OPTIMIZERS = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam", "MuonWithAuxAdam")


class UnfitError(Exception):
    """Why the shards cannot be converted."""


def converting(engine: Any, session: Session) -> AbstractContextManager[None]:
    """Within it, the engine's `load_checkpoint` takes the shards of any number of ranks."""

    def load(call: functools.partial[Any]) -> Any:
        if engine.loaded_checkpoint_dp_world_size == session.world_size:
            return call()
        try:
            compared = _convert(engine, Path(*call.args[:2]), session.rank, session.world_size)
        except UnfitError as error:
            session.refuse_change(str(error))
        sys.modules["torch.distributed"].barrier()  # every rank has proved its part
        session.compared(compared)
        return True

    return wrapped(engine, "_load_zero_checkpoint", load)


def _convert(engine: Any, folder: Path, rank: int, ranks: int) -> str:
    zero = engine.optimizer
    _check_the_engine(engine)
    shards = [_mapped(folder, f"*zero_pp_rank_{each}_mp_rank_00_optim_states.pt") for each in range(_saved_by(engine))]
    shards = [shard["optimizer_state_dict"] for shard in shards]
    if not isinstance(shards[0][_BASE], dict):
        raise UnfitError("the shards were saved with elastic_checkpoint")
    shapes = _mapped(folder, "mp_rank_00_model_states.pt")["param_shapes"]
    live = [{zero.param_names[each]: each.shape for each in group} for group in zero.bit16_groups]
    if [dict(group) for group in shapes] != live:
        raise UnfitError("the optimizer's groups hold other parameters than the checkpoint's")
    groups = [_SavedGroup(zero, index, shards, each) for index, each in enumerate(shapes)]
    parts = [_partition(zero, group, rank) for group in groups]
    mine = {
        **shards[0],
        _MASTERS: [part.pop(_MASTER) for part in parts],
        _BASE: {**shards[0][_BASE], "state": {group.id: part for group, part in zip(groups, parts, strict=True)}},
        _GAPS: zero.round_robin_bit16_padding,
        "group_paddings": zero.groups_padding,
        "partition_count": zero.partition_count,
    }
    zero.load_state_dict([mine] * ranks, load_optimizer_states=True, load_from_fp32_weights=True)
    for group in groups:
        _prove(zero, group, rank)
    kinds = ", ".join(dict.fromkeys(key for group in groups for key in group.keys))
    return f"every element of {sum(map(len, shapes))} parameters in the new ZeRO shards with the checkpoint's ({kinds})"


def _saved_by(engine: Any) -> int:
    return int(engine.loaded_checkpoint_dp_world_size)


def _check_the_engine(engine: Any) -> None:
    kind = type(engine.optimizer).__name__
    if kind != "DeepSpeedZeroOptimizer" or not hasattr(engine.optimizer, "round_robin_bit16_offsets"):
        raise UnfitError(f"the shards of {kind} in this release of DeepSpeed cannot be converted")
    if engine.has_moe_layers or engine.mp_world_size > 1:
        raise UnfitError("the model itself is split between the ranks")
    if (inner := type(engine.optimizer.optimizer).__name__) not in _OPTIMIZERS:
        raise UnfitError(f"only the ZeRO shards of Adam, AdamW and Muon can be converted, and the optimizer is {inner}")


def _mapped(folder: Path, pattern: str) -> Any:
    path = next(folder.glob(pattern), None)
    if path is None:
        raise UnfitError(f"{folder} has no {pattern}")
    return sys.modules["torch"].load(path, "cpu", mmap=True, weights_only=False)


class _SavedGroup:
    """One parameter group in the source's shards: its parameters end to end, cut into equal partitions."""

    def __init__(self, zero: Any, index: int, shards: list[Any], shapes: dict[str, Any]) -> None:
        self.index = index
        self.id = shards[0][_BASE]["param_groups"][index]["params"][0]
        self._size = len(shards[0][_MASTERS][index]) + shards[0]["group_paddings"][index]
        self._states = [{**each[_BASE]["state"].get(self.id, {}), _MASTER: each[_MASTERS][index]} for each in shards]
        gaps = shards[0][_GAPS][index] if _GAPS in shards[0] else [0] * len(shapes)
        lengths = [shape.numel() for shape in shapes.values()]
        starts = itertools.accumulate((length + gap for length, gap in zip(lengths, gaps, strict=True)), initial=0)
        self._places = {name: range(at, at + n) for name, at, n in zip(shapes, starts, lengths, strict=False)}
        first = self._states[0]
        self.keys = [key for key in reversed(first) if getattr(first[key], "ndim", 0)]
        self.scalars = {key: value for key, value in first.items() if key not in self.keys}
        # Without offload, a rank keeps Muon's momentum for the whole of each matrix that it has a part of.
        self.whole = {"momentum_buffer"} if zero.optimizer.param_groups[index].get("use_muon") else set()
        self.whole = set() if zero.cpu_offload else self.whole
        for rank, state in enumerate(self._states):
            if state.keys() != first.keys() or any(state[key] != value for key, value in self.scalars.items()):
                raise UnfitError(f"the optimizer's state in shard {rank} is not like that in shard 0")
            for key in set(self.keys) - {_MASTER}:
                held = sum(len(self._places[name]) for name in self._held_by(rank)) if key in self.whole else self._size
                if state[key].shape != (held,):
                    raise UnfitError(f"{key} in shard {rank} has {state[key].numel()} elements, and should have {held}")

    def dtype(self, key: str) -> Any:
        return self._states[0][key].dtype

    def pieces(self, name: str, key: str, wanted: range) -> Iterator[tuple[int, Any]]:
        """Views of those elements of a parameter, each with the number of its first. Two may hold the same ones."""
        place = self._places[name]
        for rank, state in enumerate(self._states):
            here = _within(place, rank * self._size, self._size)
            if here and key in self.whole:
                before = itertools.takewhile(name.__ne__, self._held_by(rank))
                here, offset = range(len(place)), sum(len(self._places[each]) for each in before)
            else:
                offset = place.start - rank * self._size
            if both := range(max(here.start, wanted.start), min(here.stop, wanted.stop)):
                yield both.start, state[key].detach()[offset + both.start : offset + both.stop]

    def _held_by(self, rank: int) -> list[str]:
        return [name for name, place in self._places.items() if _within(place, rank * self._size, self._size)]


def _within(place: range, start: int, size: int) -> range:
    """The elements of the parameter at that place which lie in a partition, counted from its own first."""
    return range(max(0, start - place.start), max(0, min(len(place), start + size - place.start)))


def _partition(zero: Any, saved: _SavedGroup, rank: int) -> dict[str, Any]:
    """This rank's state for a group, laid out as the engine says that it has it."""
    torch, index = sys.modules["torch"], saved.index
    size = zero.partition_size[index]
    offsets = dict(zip(zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index], strict=True))
    state = {key: value.clone() if torch.is_tensor(value) else value for key, value in saved.scalars.items()}
    for key in saved.keys:
        whole, mine, passed = key in saved.whole, zero.params_in_partition[index], 0
        length = sum(each.numel() for each in mine) if whole else size
        state[key] = flat = torch.zeros(length, dtype=saved.dtype(key), device="cpu")
        for parameter in mine:
            offset, count = passed if whole else offsets[parameter] - rank * size, parameter.numel()
            wanted = _within(range(offset, offset + count), 0, length)
            for first, piece in saved.pieces(zero.param_names[parameter], key, wanted):
                flat[offset + first : offset + first + len(piece)] = piece
            passed += count
    return state


def _prove(zero: Any, saved: _SavedGroup, rank: int) -> None:
    """Hold what the optimizer now has against the source, by another way than the one it came by.

    A parameter's place is taken from where its memory lies. Its weights were loaded by name from the model's own file,
    which knows nothing of partitions, so they show a master copy that was read from the wrong place, too.
    """
    torch, partition = sys.modules["torch"], zero.parallel_partitioned_bit16_groups[saved.index][rank]
    master = zero.optimizer.param_groups[saved.index]["params"][0]
    state, passed = {**zero.optimizer.state[master], _MASTER: master.detach()}, 0
    if any(float(state[key]) != float(value) for key, value in saved.scalars.items()):
        raise UnfitError("the optimizer's count of steps is not the checkpoint's after the conversion")
    for parameter in sorted(zero.bit16_groups[saved.index], key=lambda each: each.data_ptr()):
        name, count = zero.param_names[parameter], parameter.numel()
        offset = (parameter.data_ptr() - partition.data_ptr()) // partition.element_size()
        if not (mine := _within(range(offset, offset + count), 0, len(partition))):
            continue
        weights = parameter.detach().view(-1)[mine.start : mine.stop]
        if not torch.equal(state[_MASTER][offset + mine.start : offset + mine.stop].to(weights), weights):
            raise UnfitError(f"after the conversion, the master copy of {name} differs from the checkpoint's weights")
        for key in saved.keys:
            at, wanted = (passed, range(count)) if key in saved.whole else (offset, mine)
            for first, piece in saved.pieces(name, key, wanted):
                if not torch.equal(state[key][at + first : at + first + len(piece)].to(piece), piece):
                    raise UnfitError(f"after the conversion, the {key} of {name} differs from the checkpoint's")
        passed += count
