"""Which checkpoint an attempt goes on from, also after a job that died before it had read its script's log."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from orchestrator.armdir import logs
from orchestrator.armdir.curve import read_curve
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import read_journal
from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Outcome
from orchestrator.rules.audit import Audit
from trainonce.chunk.account import Account, Auditor
from trainonce.chunk.events import LoggedFailure, LoggedUpdate
from trainonce.chunk.pacing import Cadence, Pacer
from trainonce.chunk.watched import Manner, WatchedScript
from trainonce.contract import Contract
from trainonce.entries import FreshEntry, ResumedEntry
from trainonce.errors import ContractError
from trainonce.saving.checkpoints import Choice, Doubt, Judge, choose
from trainonce.saving.kept import read_note
from trainonce.saving.pattern import Found, kept_place
from trainonce.saving.seal import seal_path


def choose_checkpoint(directory: ArmDirectory, candidates: Sequence[Found], shape: Judge) -> Choice:
    """Where a hook seals each save, one with no seal may lack what the script adds last."""
    choice = choose(candidates, None if directory.hooked() else shape, directory.doubt())
    if choice.unsealed and (doubt := _unheard(directory, shape)) and doubt.after < choice.update:
        return choose(candidates, shape, doubt)
    return choice


def replay(
    lines: Iterable[LoggedFailure | LoggedUpdate],
    start: Found | None,
    sealed: Collection[Found],
    audit: Auditor | None = None,
    *,
    lenient: bool = False,
) -> Doubt | None:
    """What a supervisor would have made of these lines, in a job that resumed from `start` and `sealed` those."""
    contract = Contract({}, (lambda _: None) if lenient else None)
    account = Account(Choice(start), contract, Pacer(Cadence()), audit, emit=lambda _: None)
    account.sealed_here.update(sealed)
    account.newest = max(sealed, key=lambda found: found.update, default=start)
    script = WatchedScript(account, Manner(), 0.0)
    with suppress(ContractError):
        for line in lines:
            script.hear(line)
    return account.doubt


def _unheard(directory: ArmDirectory, shape: Judge) -> Doubt | None:
    history = directory.history()
    allocation, update = _last_to_train(directory, history)
    if allocation is None or (allocation.ending and allocation.ending.outcome is Outcome.REFUSED):
        return None  # what it refused is in quarantine, so whatever has no seal is a person's doing
    spec, output = history.spec, directory.paths.attempt(history.attempt).output
    sealed = [found for found in shape.pattern.find(output) if seal_path(found.path).exists() and found.update > update]
    start = Found(update, output, "") if update else None
    curve = read_curve(directory, history, allocation.number, Choice(start))
    note = read_note(kept_place(output, update).path)
    slack = note.slack if note else 0
    doubts = (
        replay(
            logs.watched_in(directory.allocation(allocation.number).log(process), spec),
            start,
            sealed,
            Audit(
                update, curve, lengthened=history.lengthened_at == update, slack=slack, turns=history.turns_at(update)
            ),
            lenient=spec.policy.on_mismatch == "warn",
        )
        for process in range(spec.processes_in(allocation.intent.resources))
    )
    return min(filter(None, doubts), key=lambda doubt: doubt.after, default=None)


def _last_to_train(directory: ArmDirectory, history: History) -> tuple[Allocation | None, int]:
    """With the update that it resumed from."""
    for allocation in reversed(history.allocations):
        for entry, _ in read_journal(directory.allocation(allocation.number).journal):
            if isinstance(entry, FreshEntry | ResumedEntry):
                return allocation, entry.update if isinstance(entry, ResumedEntry) else 0
    return None, 0
