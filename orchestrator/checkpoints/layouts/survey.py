"""One look at one checkpoint: what its name says, its files, and what has been found so far."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import tensor_files
from orchestrator.checkpoints.layouts.collector import collector_paused
from orchestrator.checkpoints.layouts.spans import ByteSpan, DamageError, Scan, UncheckedError
from orchestrator.checkpoints.layouts.tensor_files import ZIP_MAGIC, TorchFile, read_torch_file

GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
MAX_RANKS = 1 << 20  # a larger count is damage, and must not be turned into a list of names
_LARGEST_JSON = 128 << 20
_NAMED = 4


@dataclass
class Survey:
    """Files go by their names relative to `folder`. A `prefix` is such a name with a final slash, or empty."""

    folder: Path
    name: str
    files: dict[str, int]  # name -> size
    expected_update: int | None = None
    expected_world_size: int | None = None
    quick: bool = False
    update: int | None = None  # what the contents say
    world_size: int | None = None
    judged: bool = True
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    scans: dict[str, list[Iterable[Scan]]] = field(default_factory=dict)  # made only when their file is read
    examined: set[str] = field(default_factory=set)

    def under(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]

    def span(self, name: str) -> ByteSpan:
        return ByteSpan(self.folder / name, 0, self.files[name])

    def require(self, names: Iterable[str], why: str = "") -> bool:
        lacking = [name for name in dict.fromkeys(names) if name not in self.files]
        self.problems += [f"{name} is missing{why}" for name in lacking[:_NAMED]]
        if len(lacking) > _NAMED:
            self.problems.append(f"{len(lacking) - _NAMED} more files are missing, up to {lacking[-1]}")
        return not lacking

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turns damage into a problem with that file. Any other OSError is no verdict, and passes."""
        self.examined.add(name)
        try:
            yield
        except UncheckedError as error:
            self.warnings.append(f"{name} {error}")
        except DamageError as error:
            self.problems.append(f"{name} {error}" if self.files.get(name) != 0 else f"{name} is empty")
        except GONE:
            self.problems.append(f"{name} vanished while it was read")

    def scan(self, name: str, scans: Iterable[Scan]) -> None:
        if not self.quick:
            self.scans.setdefault(name, []).append(scans)

    def json(self, name: str) -> Any:
        """The value in a file that the layout needs; None if that fails, which is noted. Likewise `tensors`."""
        if self.require([name]):
            with self.reading(name):
                return read_json(self.span(name))
        return None

    def tensors(self, name: str, *, needed: bool = True) -> Any:
        """Check a torch.save or safetensors file, and give what is pickled in it or its entries."""
        opened = self.open(name, needed=needed)
        return opened.value if isinstance(opened, TorchFile) else opened

    def open(self, name: str, *, needed: bool = True) -> TorchFile | dict[str, tensor_files.Entry] | None:
        """Unless it is `needed`, a file that cannot be judged leaves the verdict on the rest alone."""
        if not self.require([name]):
            return None
        again = name in self.examined
        with self.reading(name):
            span = self.span(name)
            head = span.head(16)
            if name.endswith(".safetensors") or tensor_files.looks_like_safetensors(head):
                entries = tensor_files.read_safetensors(span)
                self.scan(name, () if again else tensor_files.entry_scans(entries))
                return entries
            if head.startswith(ZIP_MAGIC):
                file = read_torch_file(span)
                self.scan(name, () if again else file.scans())
                if file.caveat and needed:
                    self.warnings.append(f"{name} {file.caveat}")
                    self.judged = self.judged and "data.pkl" in file.records
                return file
            if not (head.startswith(b"\x80") and len(head) > 2):
                raise DamageError("is cut short or overwritten: it does not begin as a torch.save file does")
            self.warnings.append(f"{name} is a plain pickle or in torch's legacy format, which cannot be checked")
            self.judged = self.judged and not needed
        return None

    def note_update(self, name: str, update: int | None) -> None:
        self.update = update
        if None not in (update, self.expected_update) and update != self.expected_update:
            self.problems.append(f"{name} is of update {update}, not {self.expected_update}")

    def note_world_size(self, name: str, world_size: int) -> None:
        """With more ranks than expected no file is lacking, so the checkpoint is still whole."""
        self.world_size, expected = world_size, self.expected_world_size
        if expected not in (None, world_size):
            said = f"{name} records a world size of {world_size}, not {expected}"
            (self.problems if world_size < (expected or 0) else self.warnings).append(said)


def ranks(value: Any) -> int | None:
    return value if type(value) is int and 0 < value <= MAX_RANKS else None


@collector_paused()
def read_json(span: ByteSpan) -> Any:
    if span.size > _LARGEST_JSON:
        raise UncheckedError("is too large to be checked as JSON")
    text = span.read()
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            return [json.loads(line) for line in text.splitlines() if line.strip()]  # a log, with a value a line
    except (ValueError, RecursionError):
        raise DamageError("is cut short or garbled: it is not valid JSON") from None


TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
_STATED = re.compile(
    r"^checkpoint-(\d+)$|(?<![a-z])(?:(?:global)?step|iter|iteration|update)[-_=]?(\d+)(?![a-z\d]|\.\d)"
    r"|_s(\d+)\.(?:pth?|safetensors)$",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"(?:^|[-_.]|_s|steps|ckpt|checkpoint)(\d+)$")
_COUNTS_SOMETHING_ELSE = re.compile(r"(?:epoch|rank|seed|hpc_ckpt|of|state|=\d+)[-_.]\d+$", re.IGNORECASE)
_SUFFIX = re.compile(r"(\.(pt|pth|ckpt|bin|tar|pkl|safetensors)|\.orbax-checkpoint-tmp.*)+$")


def stated_update(name: str) -> int | None:
    """The number in a name that says it counts updates, so that contents can be held against it."""
    match = _STATED.search(name) or _STATED.search(_SUFFIX.sub("", name))
    return int(match[match.lastindex or 0]) if match else None


def likely_update(name: str) -> int | None:
    """Also a bare number, as in `400` or `model_400.pt`, which might count epochs."""
    stated, stem = stated_update(name), _SUFFIX.sub("", name)
    match = None if stated is not None or _COUNTS_SOMETHING_ELSE.search(stem) else _LAST_NUMBER.search(stem)
    return int(match[1]) if match else stated
