"""Wraps the Trainer's ways into training when, and only if, a process imports it."""

from __future__ import annotations

import functools
from typing import Any

from trainonce.patches.importing import when_imported

HOOK_VARIABLE = "TRAINONCE_HOOK"


def install() -> None:
    when_imported("transformers.trainer", lambda module: _patch(module.Trainer))


def _patch(trainer_class: Any) -> None:
    original = trainer_class.train

    @functools.wraps(trainer_class.hyperparameter_search)
    def hyperparameter_search(self: Any, *arguments: Any, **options: Any) -> Any:
        from trainonce.hooks.hf.start import refuse_search

        refuse_search(self)

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        from trainonce.hooks.hf.start import train_hooked

        return train_hooked(self, resume_from_checkpoint, lambda start: original(self, start, *arguments, **options))

    trainer_class.train, trainer_class.hyperparameter_search = train, hyperparameter_search
