"""Which commands may start while their checkpoint is being verified: those that are known to wait for the verdict."""

from collections.abc import Callable

from orchestrator.model.history import History
from orchestrator.model.records import Ending, spec_in
from trainonce.hooks.observer.files import key_of
from trainonce.saving import kept
from trainonce.saving.checkpoints import Checkpoints, Choice
from trainonce.saving.seal import member


def will_attach(history: History, *, hooked: bool) -> bool:
    """The ranks did in the last job that trained."""
    trained = _last_as_now(history, lambda ending: bool(ending.startup_seconds))
    return history.spec.trainer is not None or (hooked and trained is not None)


def will_be_held(history: History, checkpoints: Checkpoints, choice: Choice, *, hooked: bool) -> bool:
    """By the observer, as it saw the first training process of this very command write this checkpoint."""
    saved = _last_as_now(history, lambda ending: ending.pace is not None)  # only a job that saved has a pace
    if hooked or not (history.spec.is_briefed and saved and saved.sealed == choice.update):
        return False
    if not (choice.path and choice.seal):
        return False
    if note := kept.read_note(choice.path):
        return bool(note.program) and note.stage == 1
    generators = kept.folder_beside(checkpoints.output) / kept.GENERATORS
    sizes = {name.partition("-")[0] for name in checkpoints.storage.names(generators)}  # spares opening every file
    likely = (name for name, file in choice.seal.files.items() if str(file["size"]) in sizes)
    return any((generators / key_of(member(choice.path, name))).exists() for name in likely)


def _last_as_now(history: History, counts: Callable[[Ending], bool]) -> Ending | None:
    """Of the last such job here, unless the arm has been amended since that was queued."""
    last = next((each for each in reversed(history.allocations_here) if each.ending and counts(each.ending)), None)
    return last.ending if last and not any(map(spec_in, history.requests[last.intent.requests :])) else None
