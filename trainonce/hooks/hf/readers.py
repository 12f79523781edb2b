"""Who may read a Trainer's checkpoint as soon as it is saved, so that it cannot be written in the background."""

from __future__ import annotations

import re
from typing import Any

from trainonce.hooks.wrapping import mentions, written_by_the_user

_LIBRARIES = ("transformers", "trl")
_ABOUT_SAVES = re.compile(r"^(on_save|save_model|_save(_optimizer_and_scheduler)?)$|checkpoint(?!ing)|output_dir")


def of_the_saves(trainer: Any) -> str | None:
    if trainer.args.push_to_hub:
        return "push_to_hub"
    for callback in trainer.callback_handler.callbacks:
        if _uploads(callback):
            return type(callback).__name__
    kinds = map(type, (trainer, *trainer.callback_handler.callbacks))
    return mentions((each for kind in kinds for each in written_by_the_user(kind, _LIBRARIES)), _ABOUT_SAVES)


def _uploads(callback: Any) -> bool:
    kinds = [kind for kind in type(callback).__mro__ if "on_save" in vars(kind) and kind.__name__ != "TrainerCallback"]
    if not kinds:
        return False
    if kinds[0].__name__ == "WandbCallback":
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    return kinds[0].__name__ != "MLflowCallback" or bool(getattr(callback, "_log_artifacts", True))
