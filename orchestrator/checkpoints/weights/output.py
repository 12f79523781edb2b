"""The folder that is being written."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints.weights.tensors import WIDTHS, Tensor, WeightsError
from trainonce.storage import sync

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
