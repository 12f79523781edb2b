"""The script's ModelCheckpoints: they write in the background, and keep their folder and their best across jobs."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainonce.hooks.briefing import briefing
from trainonce.hooks.session import Session
from trainonce.hooks.wrapping import Call, after, mentions, wrapped, written_by_the_user

_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric")
_ABOUT_FILES = re.compile(r"model_path|best_k|dirpath|ckpt|checkpoint_callback|^_?(after_)?save_checkpoint$")
_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


class OwnSaves:
    def __init__(self, trainer: Any, session: Session) -> None:
        self.made = False  # since this was last cleared
        self._trainer = trainer
        self._session = session
        self._callbacks = [each for each in trainer.callbacks if hasattr(each, "best_k_models")]
        self._deferring = self._ours = False
        self._written: set[str] = set()
        self._gone: set[str] = set()  # as far as the callbacks know
        self._doomed: dict[str, Call] = {}

    @contextmanager
    def followed(self) -> Iterator[None]:
        """For the training loop alone. What comes after it finds every file as it would have."""
        strategy, background = self._trainer.strategy, self._session.background
        reader = self._reader() if self._callbacks else None
        if reader:
            self._session.remark(f"Training waits for ModelCheckpoint's saves, since {reader} may read the files.")
        with ExitStack() as stack:
            stack.enter_context(wrapped(strategy.checkpoint_io, "save_checkpoint", self._write))
            stack.enter_context(wrapped(strategy, "load_checkpoint", after(background.wait)))
            for callback in self._callbacks:
                stack.enter_context(wrapped(callback, "_save_checkpoint", functools.partial(self._save, not reader)))
                stack.enter_context(wrapped(callback, "file_exists", self._exists))
                if not reader:
                    stack.enter_context(wrapped(callback, "_remove_checkpoint", self._remove))
            try:
                yield
            except SystemExit:
                self.remove_what_is_due()
                raise
        background.wait()
        self.remove_what_is_due()

    @contextmanager
    def saving_ours(self, *, background: bool) -> Iterator[None]:
        self._deferring, self._ours = background, True
        try:
            yield
        finally:
            self._deferring = self._ours = False

    def remove_what_is_due(self) -> None:
        for remove in self.take_what_is_due():
            remove()

    def take_what_is_due(self) -> list[Call]:
        """The checkpoint that a job would resume from may still call these its best."""
        due, self._doomed = list(self._doomed.values()), {}
        return due

    def _reader(self) -> str | None:
        trainer = self._trainer
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False) or getattr(logger, "_log_model_checkpoints", False):
                return type(logger).__name__
        kinds = map(type, (trainer.lightning_module, *trainer.callbacks, *trainer.loggers))
        return mentions((each for kind in kinds for each in written_by_the_user(kind, _LIBRARIES)), _ABOUT_FILES)

    def _save(self, in_background: bool, call: functools.partial[Any]) -> Any:
        path, background = str(call.args[1]), self._session.background
        self.made, self._deferring = True, in_background
        self._written.add(path)
        self._gone.discard(path)
        self._doomed.pop(path, None)
        background.begin(self._trainer.global_step)
        try:
            return call()
        finally:
            self._deferring = False
            background.start()

    def _write(self, call: functools.partial[Any]) -> Any:
        plugin = self._trainer.strategy.checkpoint_io
        given = dict(zip(("checkpoint", "path"), call.args, strict=False)) | call.keywords
        path = os.path.abspath(given["path"])
        plain = type(plugin).__name__ == "TorchCheckpointIO" and "://" not in str(given["path"])
        if self._deferring and (plain or self._ours):
            return self._session.background.write(path, given["checkpoint"], functools.partial(_write_whole, path))
        if self._ours:  # a plug-in might write it elsewhere, or later
            return _write_whole(path, given["checkpoint"])
        self._session.background.wait()
        return call()

    def _exists(self, call: functools.partial[Any]) -> bool:
        return (call() and str(call.args[0]) not in self._gone) or str(call.args[0]) in self._written

    def _remove(self, call: functools.partial[Any]) -> None:
        path = str(call.args[1])
        self._written.discard(path)
        self._gone.add(path)
        self._doomed[path] = call

    # Across jobs

    def take(self) -> dict[str, Any]:
        brief = briefing()
        return {
            "folders": brief and [os.path.realpath(brief.output), os.path.realpath(brief.work)],
            "callbacks": [
                {name: vars(each)[name] for name in _UNSAVED if name in vars(each)} for each in self._callbacks
            ],
            "present": sorted((self._listing() | self._written) - self._gone),
            "doomed": sorted(self._doomed),
        }

    @contextmanager
    def restoring(self, saved: dict[str, Any]) -> Iterator[None]:
        """Lightning forgets a callback's best if its folder is another, as it is with a version or the time in it."""

        def load(callback: Any, call: functools.partial[Any]) -> Any:
            state = _moved(call.args[0], saved["folders"])
            if state.get("dirpath") and os.path.isdir(state["dirpath"]):
                callback.dirpath = state["dirpath"]
            return call.func(state)

        with ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(wrapped(callback, "load_state_dict", functools.partial(load, callback)))
            yield
        for callback, attributes in zip(self._callbacks, saved["callbacks"], strict=False):
            vars(callback).update(_moved(attributes, saved["folders"]))
        # What a job wrote after this checkpoint will be written again, and must not make that a second version.
        later = self._listing() - set(_moved(saved["present"], saved["folders"]))
        self._gone = set(self._trainer.strategy.broadcast(later))
        for path in self._gone.intersection(_moved(saved["doomed"], saved["folders"])):
            self._doomed[path] = functools.partial(self._trainer.strategy.remove_checkpoint, path)

    def _listing(self) -> set[str]:
        found: set[str] = set()
        for folder in {str(each.dirpath) for each in self._callbacks if each.dirpath}:
            with suppress(OSError):
                found.update(os.path.join(folder, name) for name in os.listdir(folder))
        return found


def _write_whole(path: str, state: Any) -> None:
    draft = Path(path).with_name(f".{Path(path).name}.part")
    draft.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("wb") as file:
        sys.modules["torch"].save(state, file)
    draft.replace(path)


def _moved(value: Any, folders: list[str] | None) -> Any:
    """With its paths as they are now, after a move to another cluster or a change of the code."""
    if isinstance(value, dict):
        return {_moved(key, folders): _moved(each, folders) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, folders) for each in value]
    if isinstance(value, (str, Path)) and folders and (brief := briefing()):
        for was, now in zip(folders, (brief.output, brief.work), strict=True):
            if Path(value).is_relative_to(was):
                return str(Path(os.path.realpath(now), Path(value).relative_to(was)))
    return value
