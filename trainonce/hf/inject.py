"""Wraps `Trainer.train` when, and only if, a process imports it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HOOK_VARIABLE = "TRAINONCE_HOOK"
_TARGET = "transformers.trainer"


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _TARGET:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _TARGET:  # a zip's loader serves all its modules
                    _patch(module.Trainer)

            loader.exec_module = execute_and_patch
        return spec


def _patch(trainer_class: Any) -> None:
    original = trainer_class.train

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        from trainonce.hf.start import train_hooked

        return train_hooked(self, resume_from_checkpoint, lambda start: original(self, start, *arguments, **options))

    trainer_class.train = train
