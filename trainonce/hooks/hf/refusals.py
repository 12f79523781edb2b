"""What an arm cannot follow: more than one training loop in its folder. Each is stopped before it overwrites a save."""

from __future__ import annotations

from typing import Any, NoReturn

from trainonce.hooks.session import Session


def search(session: Session) -> NoReturn:
    session.refuse(
        "The script calls hyperparameter_search(), whose trials are many runs, and an arm is one. Give each trial an "
        "arm of its own, with `params`. Or set `hook: false` and submit again: the search then runs as under sbatch, "
        "and must fit in one job."
    )


def second_loop(session: Session, trainer: Any) -> NoReturn:
    session.refuse(
        f"train() was called a second time in one job, and would save over the first one's checkpoints in "
        f"{trainer.args.output_dir}. Nothing was overwritten. Give the later stage another output_dir, such as "
        "{{output}}/stage-2, or an arm of its own. Then submit with `--accept REASON`, which goes on from the "
        "checkpoint."
    )


def smaller_batch(session: Session, trainer: Any, was: int, saved: int) -> NoReturn:
    each = max(1, trainer._train_batch_size // max(1, trainer.args.n_gpu))
    session.refuse(
        f"A batch of {was} ran out of memory after update {saved} had been saved with it, and auto_find_batch_size "
        f"would go back and train with {trainer._train_batch_size}, over the checkpoints. Update {saved} is kept. "
        "Ask for a larger GPU with `amend --set resources.gpu_type=TYPE` and resume, or set "
        f"per_device_train_batch_size to {each} or less and submit with `--restart`."
    )
