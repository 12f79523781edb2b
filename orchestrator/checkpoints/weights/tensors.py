"""Tensors that stay on disk until they are written, and the folder that they are written to."""

import itertools
import json
import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.checkpoints.layouts.spans import BLOCK, ByteSpan
from orchestrator.checkpoints.layouts.tensor_files import Entry
from trainonce.errors import TrainonceError
from trainonce.storage import sync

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
    storage: ByteSpan  # from its first element to its last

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


MODEL = "model.safetensors"
_WRAPPERS = ("module.", "_orig_mod.", "_forward_module.")


@dataclass(frozen=True)
class Written:
    files: list[str]  # relative to the folder
    source: str  # what in the checkpoint the weights were taken from
    notes: list[str]


@dataclass
class Output:
    folder: Path
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def copy(self, source: Path, name: str) -> None:
        target = self._begin(name)
        shutil.copyfile(source, target)
        sync(target)

    def write(self, tensors: Mapping[str, Tensor], name: str = MODEL, framework: str = "pt") -> None:
        if not any(tensor.size for tensor in tensors.values()):
            raise WeightsError("its weights are empty placeholders. Export a checkpoint that holds the whole model.")
        tensors = self._unwrapped(tensors) if framework == "pt" else tensors
        # The widest first, so that every tensor is aligned.
        ordered = sorted(tensors.items(), key=lambda pair: -WIDTHS.get(pair[1].dtype, 1))
        header: dict[str, object] = {"__metadata__": {"format": framework}}
        end = 0
        for key, tensor in ordered:
            header[key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
            end += tensor.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self._begin(name).open("wb") as file:
            start = file.write(len(text).to_bytes(8, "little") + text)
            for key, tensor in ordered:
                written = 0
                for offset, data in tensor.pieces():
                    file.seek(start + offset)
                    written += file.write(data)
                if written != tensor.size:
                    raise WeightsError(f"{key} has {written} of its {tensor.size} bytes. Run `trainonce verify` on it.")
                start += tensor.size
            file.flush()
            os.fsync(file.fileno())

    def discard(self) -> None:
        for top in {self.folder / name.partition("/")[0] for name in self.files}:
            if top.is_dir():
                shutil.rmtree(top)
            else:
                top.unlink(missing_ok=True)

    def _begin(self, name: str) -> Path:
        self.files.append(name)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def _unwrapped(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        while prefix := next((each for each in _WRAPPERS if all(key.startswith(each) for key in tensors)), None):
            self.notes.append(f"The prefix {prefix!r}, which a training wrapper adds, was taken off every name.")
            tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
        return tensors
