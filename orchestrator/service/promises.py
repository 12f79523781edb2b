"""Which promises hold for an arm, as far as its settings and code show, and what would add the others."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from orchestrator.model.arm import ArmSpec
from orchestrator.schemas.views import Promise
from orchestrator.service.outputs import uses_its_output_folder
from orchestrator.spec.identity.snapshot import CodeTree

_IMPORT = re.compile(r"^\s*(?:from|import) .*", re.MULTILINE)
_USES_US = re.compile(r"(?:from|import) .*\btrainonce\b")
# Lightning has a Trainer too, and its scripts often import a model from transformers.
_USES_HF = re.compile(
    r"from (?:transformers|trl)[\w.]* import (?:\([^)]*|.*)Trainer\b|\b(?:transformers|trl)\.[\w.]*Trainer\b"
)
_NOTHING_KNOWN = (
    "the command names no script that we can see using trainonce.attach() or the HF Trainer; "
    "describe any other with checkpoints.path, stop.by and watch.update"
)
_BY_CHECKPOINT = (
    "the updates after the script's last save are redone; set stop.by to a signal or a file that makes it save"
)
_ELSEWHERE = "nothing tells the script to save in its output folder; pass it {{output}}, or use `links`"
_NO_LOG = "set watch.update, with groups for the update, the loss and the rate"
_EXACT = "needs a script that saves all its state, on deterministic kernels"


def promises_for(spec: ArmSpec, code: CodeTree | None, shared: tuple[str, str] | None) -> list[Promise]:
    """`shared` is a path that it writes to, and another arm that does too."""
    stops = valid = checked = None
    if not _is_hooked(spec, code):
        described = spec.checkpoints.path or spec.checkpoints.require or spec.resume_args or spec.watch.update
        stops = None if spec.stop.by != "checkpoint" else _BY_CHECKPOINT if described else _NOTHING_KNOWN
        valid = None if described else _NOTHING_KNOWN
        checked = None if spec.watch.update else _NO_LOG if described else _NOTHING_KNOWN
        sources = "".join(_sources(code, spec.science.get("files", {})) if code and described else ())
        if described and not (uses_its_output_folder(spec) or "TRAINONCE_OUTPUT" in sources):
            stops = valid = checked = _ELSEWHERE
        elif described and not (spec.checkpoints.path or spec.checkpoints.require or "checkpoint-" in sources):
            stops = valid = checked = "nothing shows that it saves as checkpoint-N; set checkpoints.path"
        elif shared:
            stops = valid = checked = "it shares an output path with another arm"
    lacking = {
        "one trainer at a time": None,
        "no daemon needed": None,
        "nothing lost at a planned stop": stops,
        "only valid checkpoints": valid,
        "a resume is checked": checked,
        "the weights of an unbroken run": None if spec.trainer else _EXACT,
    }
    return [Promise(name=name, holds=note is None, note=note) for name, note in lacking.items()]


def _is_hooked(spec: ArmSpec, code: CodeTree | None) -> bool:
    if spec.trainer is not None or "trainonce.attach" in str(spec.command):
        return True
    if code is None or spec.watch.update or spec.stop.by != "checkpoint":
        return False
    return any(
        _USES_US.search(text) or (spec.hook and _USES_HF.search(text))
        for text in _sources(code, spec.science.get("files", {}))
    )


def _sources(code: CodeTree, named: Iterable[str]) -> Iterator[str]:
    """The scripts that the command names, and those which they import or name in turn."""
    unseen = {name: PurePosixPath(name) for name in code.files if name.endswith((".py", ".sh"))}
    waiting = [name for name in named if unseen.pop(name, None)]
    while waiting:
        name = waiting.pop()
        yield (text := (code.folder / name).read_text(encoding="utf-8", errors="replace"))
        words = set(re.findall(r"\w+", " ".join(_IMPORT.findall(text)) if name.endswith(".py") else text))
        found = [
            other
            for other, path in unseen.items()
            if (path.parent.name if path.stem.startswith("__") else path.stem) in words
        ]
        waiting += [other for other in found if unseen.pop(other)]
