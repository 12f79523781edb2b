"""What will follow an arm's script, as far as its source shows, and which promises hold under that."""

import enum
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import is_told_to_resume
from orchestrator.schemas.views import Promise
from orchestrator.service.submit.command import uses_its_output_folder
from trainonce.hooks.accelerate import prefix_in
from trainonce.hooks.observer.flags import flag_in

_IMPORT = re.compile(r"^\s*(?:from|import) .*", re.MULTILINE)
_USES_US = re.compile(r"(?:from|import) .*\btrainonce\b")
# Lightning has a Trainer too, and its scripts often import a model from transformers.
_USES_HF = re.compile(
    r"from (?:transformers|trl)[\w.]* import (?:\([^)]*|.*)Trainer\b|\b(?:transformers|trl)\.[\w.]*Trainer\b"
)
_USES_LIGHTNING = re.compile(r"^\s*(?:from|import) (?:pytorch_)?lightning\b", re.MULTILINE)
_FITS = re.compile(r"\.fit\(|LightningCLI\b")
_ON_FABRIC = re.compile(r"\bFabric\(")  # whose scripts often have a `fit` of their own
_USES_ACCELERATE = re.compile(r"\.save_state\(|\.load_state\(")
_STEPS = re.compile(r"\.(?:backward|zero_grad)\(")
_SAVES = re.compile(r"\b(?:torch|fabric|dcp|accelerator)\.save\b|\b(?:save_(?:state|file|checkpoint)|async_save)\(")

_NOTHING_KNOWN = (
    "the command names no script that we can see using torch or trainonce.attach(); "
    "describe any other with checkpoints.path, stop.by and watch.update"
)
_BY_CHECKPOINT = (
    "the updates after the script's last save are redone; set stop.by to a signal or a file that makes it save"
)
_AT_ITS_SAVES = "a job ends at the last of the script's own saves that fits, and a preemption loses what came after one"
_NEVER_SAVES = "nothing shows that the script saves a checkpoint"
_ELSEWHERE = "nothing tells the script to save in its output folder; pass it {{output}}, or use `links`"
_SHARED = "it shares an output path with another arm"
_UNTIL_THEN = "so its first job runs to the limit"
_NO_LOG = "set watch.update, with groups for the update, the loss and the rate"
_EXACT = "needs a script that saves all its state, on deterministic kernels"
_RESCALED = "another number of ranks adds up the same gradients in another order, and draws other random numbers"
_ANY_SIZE = "trainonce.attach(any_world_size=True)"
_flag_in, _prefix_in = functools.lru_cache(16)(flag_in), functools.lru_cache(16)(prefix_in)


class Follower(enum.Enum):
    CALLS = "trainonce's own calls"
    TRAINER = "the Trainer hook"
    LIGHTNING = "the Lightning hook"
    ACCELERATE = "the Accelerate hook"
    OBSERVER = "the observer"


class Outlook:
    def __init__(self, spec: ArmSpec, source: str) -> None:
        self._spec = spec
        self._source = source
        self._follower = self._find_the_follower()

    @property
    def saves_on_request(self) -> bool:
        hooked = self._follower in (Follower.CALLS, Follower.TRAINER, Follower.LIGHTNING)
        return hooked or (self._follower is Follower.ACCELERATE and self._saves_on_request())

    def notes(self) -> list[str]:
        if self._follower in (None, Follower.CALLS):
            return []
        assert self._follower is not None
        said = f"Its script will be followed by {self._follower.value}"
        if self._follower in (Follower.TRAINER, Follower.LIGHTNING) or is_told_to_resume(self._spec):
            return [f"{said}."]
        if flag := _flag_in(self._source):
            return [f"{said}, and resumed with {flag}."]
        return [f"{said}. It must find its checkpoint by itself, {_UNTIL_THEN}. Or else set resume_args."]

    def promises(self, *, shares_a_path: bool) -> list[Promise]:
        stops = valid = checked = None
        if self._follower is None:
            stops, valid, checked = self._of_a_described_script(shares_a_path=shares_a_path)
        elif self._follower in (Follower.ACCELERATE, Follower.OBSERVER):
            if shares_a_path or not _has(_SAVES, self._source):
                stops = valid = checked = _SHARED if shares_a_path else _NEVER_SAVES
            elif self._spec.stop.by == "checkpoint" and not self._saves_on_request():
                stops = _AT_ITS_SAVES
        lacking = {
            "one trainer at a time": None,
            "no daemon needed": None,
            "nothing lost at a planned stop": stops,
            "only valid checkpoints": valid,
            "a resume is checked": checked,
            "the weights of an unbroken run": _RESCALED
            if self._spec.changes_ranks
            else None
            if self._spec.trainer
            else _EXACT,
        }
        return [Promise(name=name, holds=note is None, note=note) for name, note in lacking.items()]

    def why_its_ranks_are_fixed(self) -> str | None:
        """None also where only a job can tell."""
        follower, spec = self._follower, self._spec
        if follower is Follower.CALLS:
            unasked = "trainonce.attach(" in self._source and "any_world_size" not in self._source
            return f"its script has not allowed that. If it can, call {_ANY_SIZE}" if unasked else None
        if follower in (Follower.ACCELERATE, Follower.OBSERVER):
            how = f"is only followed by {follower.value}"
        elif follower is None and (spec.is_described or not spec.hook):
            how = "has no hook"
        else:
            return None
        return f"its script {how}, so nothing could keep its global batch. Have it do so, and call {_ANY_SIZE}"

    def _find_the_follower(self) -> Follower | None:
        spec, source = self._spec, self._source
        if spec.trainer is not None or "trainonce.attach" in str(spec.command):
            return Follower.CALLS
        may_attach = not spec.watch.update and spec.stop.by == "checkpoint"
        if may_attach and _has(_USES_US, source):
            return Follower.CALLS
        if may_attach and spec.hook and _has(_USES_HF, source):
            return Follower.TRAINER
        if not spec.is_briefed or spec.is_described:
            return None
        if _has(_USES_LIGHTNING, source) and _has(_FITS, source) and not _has(_ON_FABRIC, source):
            return Follower.LIGHTNING
        if _has(_STEPS, source):
            return Follower.ACCELERATE if _has(_USES_ACCELERATE, source) else Follower.OBSERVER
        return None

    def _saves_on_request(self) -> bool:
        spec, source = self._spec, self._source
        resumes = is_told_to_resume(spec) or _flag_in(source)
        return bool(_prefix_in(source) and resumes and not spec.checkpoints.path)

    def _of_a_described_script(self, *, shares_a_path: bool) -> tuple[str | None, str | None, str | None]:
        spec, source, saves = self._spec, self._source, self._spec.checkpoints
        if not (saves.path or saves.require or spec.resume_args or spec.watch.update):
            return _NOTHING_KNOWN if spec.stop.by == "checkpoint" else None, _NOTHING_KNOWN, _NOTHING_KNOWN
        if not (uses_its_output_folder(spec) or "TRAINONCE_OUTPUT" in source):
            return (_ELSEWHERE,) * 3
        if not (saves.path or saves.require or "checkpoint-" in source):
            return ("nothing shows that it saves as checkpoint-N; set checkpoints.path",) * 3
        if shares_a_path:
            return (_SHARED,) * 3
        return _BY_CHECKPOINT if spec.stop.by == "checkpoint" else None, None, None if spec.watch.update else _NO_LOG


def sources_in(folder: Path, named: Iterable[str], files: Iterable[str] | None = None) -> str:
    """`files` are those of the folder that are code, if not all are."""
    if files is None:
        files = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return "\n".join(_sources(folder, named, files))


@functools.lru_cache(256)
def _has(pattern: re.Pattern[str], source: str) -> bool:
    """A grid's arms share their source, which may be large."""
    return pattern.search(source) is not None


def _sources(folder: Path, named: Iterable[str], files: Iterable[str]) -> Iterator[str]:
    """The scripts that the command names, and those which they import or name in turn."""
    unseen = {name: PurePosixPath(name) for name in files if name.endswith((".py", ".sh"))}
    waiting = [name for name in named if unseen.pop(name, None)]
    while waiting:
        name = waiting.pop()
        yield (text := (folder / name).read_text(encoding="utf-8", errors="replace"))
        words = set(re.findall(r"\w+", " ".join(_IMPORT.findall(text)) if name.endswith(".py") else text))
        found = [
            other
            for other, path in unseen.items()
            if (path.parent.name if path.stem.startswith("__") else path.stem) in words
        ]
        waiting += [other for other in found if unseen.pop(other)]
