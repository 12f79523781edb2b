"""The loss of a language model, worked out for a few rows at a time.

The logits are the largest tensor of an update, and a plain cross-entropy holds three copies of them in fp32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainer.data.rows import IGNORED, Rows

# Logits in a piece. A GPU needs large products, and a CPU gains from its cache. They are part of an arm's bytes.
PIECE = {"cuda": 2**27, "cpu": 2**21}


class NextTokenLoss:
    """The mean over the tokens that are learnt. It takes all logits at once until `use_pieces` is called."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._options = {"use_cache": False} if hasattr(model, "save_pretrained") else {}
        self._in_pieces = False
        self._head: torch.nn.Linear | None = None
        self._sum, self._sum_and_slope = _sum, _sum_and_slope

    def use_pieces(self, head: torch.nn.Linear | None) -> None:
        """With the layer that makes the logits, they are never all held. Otherwise they are, but only once."""
        self._in_pieces, self._head = True, head

    def compile_with(self, compiler: Callable[[Any], Any]) -> None:
        self._sum, self._sum_and_slope = compiler(_sum), compiler(_sum_and_slope)

    def __call__(self, model: Any, batch: Rows) -> torch.Tensor:
        wanted = batch[1].flatten()
        if head := self._head:
            # The head gives the loss in place of the logits, so that DeepSpeed sees all of it come from the model.
            vars(head)["forward"] = lambda hidden: _HeadAndLoss.apply(  # type: ignore[no-untyped-call]
                hidden.flatten(0, 1), head.weight, head.bias, wanted, self._sum_and_slope, torch.is_grad_enabled()
            )
            try:
                total = self._output(model, batch)
            finally:
                del head.forward
        elif self._in_pieces:
            logits = self._output(model, batch).flatten(0, 1)
            size = _rows_in_a_piece(logits.shape[1], logits.device)
            pieces = zip(logits.split(size), wanted.split(size), strict=True)
            total = torch.stack([checkpoint(self._sum, *piece, use_reentrant=False) for piece in pieces]).sum()
        else:
            total = _sum(self._output(model, batch).flatten(0, 1), wanted)
        return total / (wanted != IGNORED).sum().clamp(min=1)

    def _output(self, model: Any, batch: Rows) -> torch.Tensor:
        output = model(batch[0], **self._options, **({"position_ids": batch[2]} if len(batch) > 2 else {}))
        logits = getattr(output, "logits", output)
        if not (isinstance(logits, torch.Tensor) and (self._head or logits.shape[:-1] == batch[0].shape)):
            found = f"the shape {list(logits.shape)}" if torch.is_tensor(logits) else f"a {type(logits).__name__}"
            raise TypeError(
                f"The model must return the logits of every token, as [batch, length, vocabulary], and gave {found}. "
                "Or have the factory return a `loss` of the model and `(inputs, targets)` too."
            )
        return logits


def plain_head(model: Any, device: torch.device) -> torch.nn.Linear | None:
    """The linear layer whose output is the logits, unless the model caps or scales that."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        return None
    made: list[tuple[torch.Tensor, torch.Tensor]] = []
    with torch.no_grad(), head.register_forward_hook(lambda _, __, output: made.append((output, output.clone()))):
        output = model(torch.tensor([[1, 0]], device=device), use_cache=False)
    logits = getattr(output, "logits", output)
    untouched = len(made) == 1 and made[0][0] is logits and logits._version == made[0][1]._version
    return head if untouched and logits.shape[:2] == (1, 2) else None


def _rows_in_a_piece(vocabulary: int, device: torch.device) -> int:
    """A multiple of 128, which suits the matrix units."""
    return max(1, PIECE[device.type] // vocabulary // 128) * 128


def _sum(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.float(), wanted, ignore_index=IGNORED, reduction="sum")


def _sum_and_slope(logits: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slope of a row that is not learnt is of no use, and it is cheaper to drop it further on."""
    logs = logits.float().log_softmax(1)
    total = functional.nll_loss(logs, wanted, ignore_index=IGNORED, reduction="sum")
    right = torch.arange(logits.shape[1], device=logits.device) == wanted[:, None]
    return total, logs.exp_().add_(right, alpha=-1).to(logits.dtype)


def _product(left: torch.Tensor, right: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
    """For fp32 on a CPU torch would take MKL, which on AMD's has half the speed of oneDNN."""
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkl.is_available():
        made: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return made if onto is None else onto.add_(made)
    return left @ right if onto is None else onto.addmm_(left, right)


class _HeadAndLoss(torch.autograd.Function):
    """Each piece's gradients are taken while its logits are at hand, so none is kept and none is made twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        wanted: torch.Tensor,
        sum_and_slope: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
        learning: bool,
    ) -> torch.Tensor:
        size, total = _rows_in_a_piece(len(weight), hidden.device), hidden.new_zeros((), dtype=torch.float32)
        for_hidden, for_weight, for_bias = (learning and needed for needed in context.needs_input_grad[:3])
        of_hidden, of_weight, of_bias = torch.empty_like(hidden) if for_hidden else None, None, None
        for at in range(0, len(hidden), size):
            rows, targets = hidden[at : at + size], wanted[at : at + size]
            logits = _product(rows, weight.T)
            piece, slope = sum_and_slope(logits if bias is None else logits.add_(bias), targets)
            total += piece
            learnt = (targets != IGNORED)[:, None].to(rows.dtype)
            if of_hidden is not None:
                torch.mul(_product(slope, weight), learnt, out=of_hidden[at : at + size])
            if for_weight:
                of_weight = _product(slope.T, rows * learnt, of_weight)
            if for_bias:
                of_bias = _product(learnt.T, slope, of_bias)
        of_bias = None if of_bias is None else of_bias[0]
        context.save_for_backward(of_hidden, of_weight, of_bias)
        return total

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if each is None else each.mul_(scale) for each in context.saved_tensors), None, None, None
