"""Tensors that stay on disk until they are written."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from orchestrator.checkpoints.layouts.safetensors_file import Entry
from orchestrator.checkpoints.layouts.spans import BLOCK, Span
from trainonce.errors import TrainonceError

# torch's and NumPy's name of a type -> its name in safetensors, and its size.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "complex64": ("C64", 8),
    "bool": ("BOOL", 1),
    **{f"int{8 * size}": (f"I{8 * size}", size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (f"U{8 * size}", size) for size in (1, 2, 4, 8)},
}
WIDTHS = dict(DTYPES.values())
_WORDS: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}


class WeightsError(TrainonceError):
    """A checkpoint's weights cannot be written."""


def refusal(cause: str) -> WeightsError:
    return WeightsError(
        f"{cause}. Convert it with the framework's own tool; the `after` key of the campaign file runs such a "
        "command when an arm completes."
    )


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    size: int
    pieces: Callable[[], Iterable[tuple[int, bytes]]]  # runs of its bytes in row-major order, each with its offset


def in_order(dtype: str, shape: tuple[int, ...], blocks: Callable[[], Iterable[bytes]]) -> Tensor:
    return Tensor(dtype, shape, math.prod(shape) * WIDTHS[dtype], lambda: _numbered(blocks()))


def from_entry(entry: Entry) -> Tensor:
    return Tensor(entry.dtype, entry.shape, entry.data.size, lambda: _numbered(entry.data.blocks()))


def _numbered(blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    offset = 0
    for block in blocks:
        yield offset, block
        offset += len(block)


@dataclass(frozen=True)
class View:
    """A torch tensor: a window on a storage that others may share."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: Span  # from its first element to its last

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def tensor(self) -> Tensor:
        return in_order(self.dtype, self.shape, self.blocks)

    def is_contiguous(self) -> bool:
        dense = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return not self.elements or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def blocks(self) -> Iterator[bytes]:
        if self.is_contiguous():
            yield from self.storage.blocks()
            return
        gathered = bytearray()
        for run in self._runs():
            gathered += run
            if len(gathered) >= BLOCK:
                yield bytes(gathered)
                gathered.clear()
        yield bytes(gathered)

    def _runs(self) -> Iterator[bytes]:
        """Mapped, because a row of a transposed matrix touches the whole storage."""
        *outer, (length, step) = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        span, width = self.storage, WIDTHS[self.dtype]
        with (
            span.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
            memoryview(mapped)[span.start : span.start + span.size].cast(_WORDS[width]) as words,
        ):
            for index in itertools.product(*(range(n) for n, _ in outer)):
                row = sum(at * stride for at, (_, stride) in zip(index, outer, strict=True))
                for done in range(0, length, BLOCK // width):
                    first, count = row + done * step, min(BLOCK // width, length - done)
                    if step:
                        yield words[first : first + (count - 1) * step + 1 : step].tobytes()
                    else:
                        yield words[first : first + 1].tobytes() * count
