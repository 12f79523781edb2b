"""Helps the observer with an Accelerate loop: its `save_state` folders, saves at any update, its place in an epoch.

By itself such a script does not resume exactly in mid-epoch. The epoch's order is drawn when the epoch begins, and
`skip_first_batches` draws another from the state of the save. So some samples are seen twice, and others not at all.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainonce.hooks import fallback, randomness
from trainonce.hooks.briefing import source_of, tell
from trainonce.hooks.datasets import length_of
from trainonce.hooks.observer.adapter import carefully, observer
from trainonce.hooks.observer.flags import FOLDER_VARIABLE
from trainonce.hooks.observer.loop import Observer
from trainonce.hooks.observer.resuming import data_of
from trainonce.hooks.randomness import Randomness
from trainonce.hooks.schedules import OwnSchedule, steps_of
from trainonce.hooks.wrapping import wrap

_NEEDS = (
    "accelerator.Accelerator.save_state",
    "accelerator.Accelerator.load_state",
    "accelerator.Accelerator.prepare",
    "data_loader.DataLoaderShard.__iter__",
    "data_loader.DataLoaderDispatcher.__iter__",
    "data_loader.skip_first_batches",
    "utils.broadcast_object_list",
)
_AHEAD = 2  # batches
_WORKERS = "The loader has workers. What they draw at random in the rest of this epoch differs from an unbroken run's."
_NUMBERED = re.compile(r"""f["'](?:[^"'\n]*/)?([\w-]*[-_])\{[\w.]*(?:step|update|iter)\w*\}["']""")


def prefix_in(source: str) -> str | None:
    """How a script names the saves that it can resume from in mid-epoch, if it reads the update off that name."""
    if "skip_first_batches" in source and "load_state(" in source:
        for save in re.finditer(r"save_state\(", source):
            for prefix in reversed(_NUMBERED.findall(source, max(0, save.start() - 600), save.end() + 120)):
                if re.search(rf"""(replace|removeprefix)\(["']{prefix}["']|split\(["']{prefix[-1]}["']\)""", source):
                    return str(prefix)
    return None


def patch(module: Any) -> None:
    parts = {name: sys.modules.get(f"accelerate.{name}") for name in ("accelerator", "data_loader", "utils")}
    if missing := fallback.missing_from(type("Parts", (), parts), _NEEDS):
        wrap(module.Accelerator, "__init__", functools.partial(_step_back, missing))
        return
    loop, loaders = AcceleratedLoop(), sys.modules["accelerate.data_loader"]
    wrap(module.Accelerator, "prepare", loop.prepare)
    wrap(module.Accelerator, "save_state", loop.save_state)
    wrap(module.Accelerator, "load_state", _load_state)
    wrap(loaders.DataLoaderShard, "__iter__", loop.iterate)
    wrap(loaders.DataLoaderDispatcher, "__iter__", loop.iterate)
    module.skip_first_batches = wrap(loaders, "skip_first_batches", loop.skip)


def _step_back(missing: str, call: functools.partial[Any]) -> None:
    if observer():
        fallback.say_so("accelerate", missing)
    call()


def _load_state(call: functools.partial[Any]) -> Any:
    if not ((seer := observer()) and seer.brief.turns and not seer.resumption.over):
        return call()
    accelerator = call.args[0]
    own = OwnSchedule(accelerator._optimizers, accelerator._schedulers)
    result = call()
    own.put_back([steps_of(each, 0) for each in accelerator._schedulers], tell)
    return result


class _Epoch:
    def __init__(self, loader: Any, skipped: int) -> None:
        self.loader = loader
        self.number: int = getattr(loader, "iteration", 0)
        self.start: Any = None  # the observer's record of it
        self.position = self.skipped = skipped
        self.ahead: Randomness | None = None  # before the loader, which is one batch ahead, last loaded any


def _noting_the_state(batches: Iterator[Any], epoch: _Epoch) -> Iterator[Any]:
    epoch.ahead = Randomness()
    for batch in batches:
        yield batch
        epoch.ahead = Randomness()


class AcceleratedLoop:
    def __init__(self) -> None:
        self._accelerator: Any = lambda: None
        self._prefix: str | None = None
        self._parent: Path | None = None
        self._data: str | None = None  # of the loader that is trained on
        self._epoch: _Epoch | None = None
        self._epochs = 0  # that are over
        self._skipped: weakref.WeakKeyDictionary[Any, tuple[Any, int, Any]] = weakref.WeakKeyDictionary()

    def prepare(self, call: functools.partial[Any]) -> Any:
        if seer := observer():
            accelerator, caller = call.args[0], sys._getframe(2).f_code.co_filename
            self._accelerator = weakref.ref(accelerator)
            self._prefix = self._prefix or prefix_in(source_of(caller))
            renames = getattr(getattr(accelerator, "project_configuration", None), "automatic_checkpoint_naming", True)
            seer.can_save = bool(self._prefix and seer.brief.follows and not renames and not seer.brief.only_those)
            seer.can_save &= seer.resumes
        return call()

    def save_state(self, call: functools.partial[Any]) -> Any:
        if not ((seer := observer()) and seer.follows):
            return call()
        spell, epoch = seer.spell, self._epoch
        given = call.args[1] if call.args[1:] else call.keywords.get("output_dir")
        if right := self._right_name(seer, given):
            os.makedirs(str(given), exist_ok=True)  # the script may add a file of its own
            options = {name: value for name, value in call.keywords.items() if name != "output_dir"}
            given, call = right, functools.partial(call.func, call.args[0], right, *call.args[2:], **options)
        carefully(lambda seer: seer.announce(spell, given))
        folder = call()
        spell.folder = Path(os.path.abspath(str(folder or given)))
        self._parent = spell.folder.parent
        inside = epoch is not None and not getattr(epoch.loader, "end_of_dataloader", False)
        spell.facts["accelerate"] = {
            "epoch": self._epochs + (epoch is not None and not inside),
            "position": epoch.position if epoch and inside else 0,
            "start": epoch.start.plain() if epoch and inside and epoch.start else None,
            "ahead": epoch.ahead.plain() if epoch and inside and epoch.ahead else None,
            "data": self._data,
        }
        return folder

    def _right_name(self, seer: Observer, given: Any) -> str | None:
        """Some scripts count anew after a resume. They would write over earlier saves, and resume in their epochs."""
        numbered = re.fullmatch(rf"{re.escape(self._prefix or '')}(\d+)", os.path.basename(str(given)))
        resumed = self._prefix and seer.brief.checkpoint and seer.can_save
        if not (resumed and numbered and int(numbered[1]) < seer.update - 1):
            return None
        tell(f"After a resume the script numbers its saves too low. They are named {self._prefix}N by their updates.")
        return os.path.join(os.path.dirname(given), f"{self._prefix}{seer.update}")

    def skip(self, call: functools.partial[Any]) -> Any:
        given = dict(zip(("dataloader", "num_batches"), call.args, strict=False)) | call.keywords
        loader, count = given["dataloader"], given.get("num_batches", 0)
        if (saved := carefully(lambda seer: self._saved(seer, loader))) is None:
            return call()
        # Scripts work this out from the update, and forget that an epoch's last update may have fewer batches.
        if count > saved["position"] or (count < saved["position"] and saved["position"] - count < self._accumulation):
            count = saved["position"]
        elif count != saved["position"]:
            tell(f"The script skips {count} batches of its epoch, and had trained on {saved['position']}.")
        loader.iteration = saved["epoch"]
        rest = call.func(loader, count)
        earlier = call.func(loader, max(0, count - _AHEAD)) if count == saved["position"] and saved["ahead"] else None
        if count and getattr(getattr(loader, "base_dataloader", loader), "num_workers", 0):
            tell(_WORKERS, warning=False)
        self._skipped[rest] = loader, count, earlier
        return rest

    def iterate(self, call: functools.partial[Any]) -> Any:
        return self._batches(call.args[0], call) if observer() else call()

    @property
    def _accumulation(self) -> int:
        return int(getattr(self._accelerator(), "gradient_accumulation_steps", 1))

    def _saved(self, seer: Observer, loader: Any) -> dict[str, Any] | None:
        saved = None if seer.resumption.over else seer.resumption.facts.get("accelerate")
        return saved if saved and saved["data"] == data_of(loader) else None

    def _batches(self, loader: Any, begin: functools.partial[Any]) -> Iterator[Any]:
        whole, skipped, earlier = self._skipped.get(loader, (loader, 0, None))
        loader = loader if earlier is None else earlier
        saved = carefully(lambda seer: self._before_epoch(seer, loader, skipped))
        epoch, updates = _Epoch(loader, skipped), carefully(lambda seer: seer.updates_begun)
        trains = self._data == data_of(loader)
        if trains:
            self._save_between_batches(None, whole, starting=loader)
        try:
            batches = begin.func(loader)
            if saved and earlier is not None and skipped:
                self._catch_up(batches, skipped, saved["ahead"])
            for batch in _noting_the_state(batches, epoch):
                if epoch.position == skipped:
                    epoch.start = carefully(lambda seer: seer.last_pass)
                    if saved and skipped and earlier is None:
                        carefully(lambda seer: randomness.restore(seer.resumption.facts["randomness"]))
                epoch.position += 1
                if trains or self._data is None:
                    self._epoch = epoch
                yield batch
                if self._data is None and carefully(lambda seer: seer.updates_begun) != updates:
                    self._data, trains = data_of(loader), True
                if trains and not getattr(loader, "end_of_dataloader", False):
                    self._save_between_batches(epoch, whole)
            self._save_at_the_end(trains, epoch, whole)
        except GeneratorExit:  # the script has left its loop
            self._save_at_the_end(trains, epoch, whole)
            raise
        finally:
            if self._epoch is epoch:
                self._epoch, self._epochs = None, self._epochs + trains
                if trains and whole is not loader:
                    whole.iteration = epoch.number + 1

    def _catch_up(self, batches: Iterator[Any], skipped: int, ahead: Any) -> None:
        """Load the last batches before the save again, so that the next two get their own random augmentations."""
        if skipped > 1:
            next(batches, None)
            carefully(lambda _: randomness.restore(ahead))
        next(batches, None)
        carefully(lambda seer: randomness.restore(seer.resumption.facts["randomness"]))

    def _before_epoch(self, seer: Observer, loader: Any, skipped: int) -> dict[str, Any] | None:
        if saved := self._saved(seer, loader):
            self._data, self._epochs, loader.iteration = saved["data"], saved["epoch"], saved["epoch"]
            seer.resumption.next_pass = saved["start"] if skipped else None
            self._parent = Path(seer.brief.start or "").parent
        return saved

    def _save_between_batches(self, epoch: _Epoch | None, whole: Any, starting: Any = None) -> None:
        """By now the script has done all that belongs to an update."""
        if epoch and (seer := observer()) and seer.spell.folder:  # it may have evaluated since its save
            seer.spell.facts["randomness"] = Randomness()
        if self._save_if_wanted(epoch, whole):
            if starting is not None:
                carefully(lambda seer: seer.before_pass(getattr(starting, "base_dataloader", starting)))
            carefully(Observer.close_spell)

    def _save_at_the_end(self, trains: bool, epoch: _Epoch, whole: Any) -> None:
        """At `until`. The save is handed in when the script trains on or exits, so that it can write its ending."""
        if trains and (seer := observer()) and seer.at_its_end:
            self._save_if_wanted(None if getattr(epoch.loader, "end_of_dataloader", False) else epoch, whole)

    def _save_if_wanted(self, inside: _Epoch | None, whole: Any) -> bool:
        seer, accelerator = observer(), self._accelerator()
        if not (seer and seer.follows and accelerator and seer.save_wanted and seer.can_save and seer.between_updates):
            return False
        length = length_of(whole)
        if inside and length and seer.update * self._accumulation // length != self._epochs:
            return False  # the script would take it for a save of the next epoch
        usual = self._parent or Path(os.environ.get(FOLDER_VARIABLE) or seer.brief.output)
        said = [(str(usual / f"{self._prefix}{seer.update}"), seer.spell.folder is not None)]
        folder, saved = sys.modules["accelerate.utils"].broadcast_object_list(said)[0]
        seer.save_wanted = False
        if not saved:
            count, state = accelerator.project_configuration.iteration, Randomness()
            accelerator.save_state(folder)
            accelerator.project_configuration.iteration, seer.spell.asked = count, True
            randomness.restore(state.plain())
        return True
