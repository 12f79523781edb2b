"""A language model's samples as the rows of a batch: one in each, or several packed end to end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

IGNORED = -100
# Token ids, and what is to be predicted from each. Packed rows also have each token's position in its own record.
Rows = tuple[torch.Tensor, ...]
_FILLERS = (0, IGNORED, 0)


def collate(rows: Sequence[Rows]) -> Rows:
    """Padded on the right, where a causal model needs no mask."""
    parts = zip(zip(*rows, strict=True), _FILLERS, strict=False)
    return tuple(torch.nn.utils.rnn.pad_sequence(list(part), True, filler) for part, filler in parts)


def count_targets(batch: Rows) -> int:
    return int((batch[1] != IGNORED).sum())


def pack(samples: Sequence[Rows], context: int) -> list[Rows]:
    """The longest first, each into the first row that has room for it."""
    rows: list[list[Rows]] = []
    room: list[int] = []
    for given, wanted in sorted(samples, key=lambda sample: -len(sample[0])):
        index = next((index for index, left in enumerate(room) if left >= len(given)), len(rows))
        if index == len(rows):
            rows.append([])
            room.append(context)
        rows[index].append((given, wanted, torch.arange(len(given))))
        room[index] -= len(given)
    return [tuple(torch.cat(part) for part in zip(*row, strict=True)) for row in rows]


def padded(batch: Rows, micro: int, context: int) -> Rows:
    """To one of a few shapes, since each is compiled: `micro` rows of 64, 128, 192, 256, 384, 512... tokens."""
    count, length = batch[0].shape
    step = 2 ** max(6, (length - 1).bit_length() - 2)
    wanted = context if len(batch) > 2 else min(context, -(-length // step) * step)
    more = (0, wanted - length, 0, micro - count)
    return tuple(functional.pad(part, more, value=filler) for part, filler in zip(batch, _FILLERS, strict=False))


def keeps_records_apart(model: Any, device: torch.device) -> bool:
    """Whether the second record of a packed row learns nothing of the first. A recurrent model, for one, would."""
    embedded: list[torch.Tensor] = []

    def note(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = torch.tensor([[1, 0, 1, 0]], device=device)
    with model.get_input_embeddings().register_forward_hook(note):
        output = model(tokens, position_ids=torch.tensor([[0, 1, 0, 1]], device=device), use_cache=False)
    (slope,) = torch.autograd.grad(getattr(output, "logits", output)[0, 2:, 0].sum(), embedded[:1])
    return not slope[0, :2].any()
