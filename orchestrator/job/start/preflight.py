"""Where a chunk starts from: the checks before any command runs, and setting aside what failed them."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Journal
from orchestrator.armdir.resuming import choose_checkpoint
from orchestrator.armdir.user_files import digest_input
from orchestrator.checkpoints import origin
from orchestrator.checkpoints.layouts.hf import recorded_terms
from orchestrator.checkpoints.originals import find_damaged, is_in_place, put_back, resume_path
from orchestrator.checkpoints.pointers import all_name, not_understood, point, promote_copies, repoint
from orchestrator.checkpoints.shape import below_output
from orchestrator.errors import listed
from orchestrator.job.start.verification import Check
from orchestrator.model.arm import ArmSpec, Branch
from orchestrator.model.history import History
from orchestrator.model.reasons import Reason
from trainonce import entries
from trainonce.contract import LENGTH, SCIENCE, WORLD_SIZE, Contract
from trainonce.errors import ContractError
from trainonce.hashing import hash_files, hash_json
from trainonce.pieces import PieceHasher
from trainonce.saving.checkpoints import Checkpoints, Choice, choose
from trainonce.saving.kept import read_note
from trainonce.saving.pattern import Found
from trainonce.saving.seal import find_problems, read_seal, seal_path


def checks_of_inputs(spec: ArmSpec) -> list[Check]:
    def is_unchanged(name: str, hasher: PieceHasher) -> bool:
        return digest_input(spec.all_inputs()[name], partial(hash_files, hasher=hasher)) == spec.input_digest(name)

    return [partial(is_unchanged, name) for name in spec.all_inputs()]


class Preflight:
    def __init__(self, directory: ArmDirectory, history: History, checkpoints: Checkpoints, journal: Journal) -> None:
        self._directory = directory
        self._history = history
        self._checkpoints = checkpoints
        self._write = journal.write
        self._settled: Choice | None = None
        self._damaged: list[str] = []  # of the script's own files

    def check(self) -> tuple[Choice, Contract]:
        """Changes no checkpoint. Raises ContractError to refuse, and OSError for what cannot be read."""
        spec = self._history.spec
        warn = self._warn if spec.policy.on_mismatch == "warn" else None
        self._check_inputs(warn)
        self._directory.storage.make_folder(self._checkpoints.output)
        if not self._directory.hooked():
            promote_copies(self._checkpoints)
        choice = self._choose()
        if choice.seal is None and (spec.start_from or spec.branch) and not choice.rejected and not self._ever_sealed():
            self._branch_off(spec.branch) if spec.branch else self._take_in(Path(spec.start_from or ""))
            choice = self._choose()
        if choice.seal is None:
            self._refuse_to_start_over(choice)
        self._damaged = find_damaged(self._checkpoints, choice)
        return choice, self._contract(choice, warn)

    def hope(self, inputs: list[Check]) -> tuple[Choice, Contract, list[Check]] | None:
        """If sizes show nothing amiss: what `check` will come to, provided that the hashing of these checks passes."""
        spec, directory = self._history.spec, self._directory
        if spec.policy.on_mismatch == "warn" or directory.doubt():
            return None
        directory.storage.make_folder(self._checkpoints.output)
        if not directory.hooked():
            promote_copies(self._checkpoints)
        checks = [*inputs]
        choice = Choice()
        if newest := next(iter(self._checkpoints.find()), None):
            if find_problems(newest.path, newest.update, quick=True):
                return None
            choice = Choice(newest, read_seal(newest.path))
            checks.append(lambda hasher: not find_problems(newest.path, newest.update, hasher=hasher))
            checks.append(lambda hasher: not find_damaged(self._checkpoints, choice, hasher))
        elif spec.start_from or spec.branch or self._ever_sealed():
            return None
        there = all(os.path.exists(source.path) for source in spec.all_inputs().values())
        return (choice, self._contract(choice, None), checks) if there else None

    def _contract(self, choice: Choice, warn: Callable[[str], None] | None) -> Contract:
        spec = self._history.spec
        sealed = choice.seal.contract if choice.seal else {}
        if sealed.get(SCIENCE) in spec.accepted:
            sealed = {**sealed, SCIENCE: spec.digest}
        if self._history.lengthened_at == choice.update:
            sealed = {name: value for name, value in sealed.items() if name not in LENGTH}
        if self._history.turns_at(choice.update):
            sealed = {name: value for name, value in sealed.items() if name in (WORLD_SIZE, SCIENCE)}
        contract = Contract(sealed, warn)
        contract.declare({SCIENCE: spec.digest})
        return contract

    def settle_early(self, choice: Choice) -> bool:
        """Whether `commit` has nothing to move. It then leaves the script's files alone, so the script may start."""
        found, checkpoints, declared = choice.found, self._checkpoints, self._declared_pointers()
        assert found is not None
        if read_note(found.path):
            own = replace(found, path=resume_path(found.path, checkpoints.places))
            settled = is_in_place(checkpoints, found) and all_name(checkpoints, own, declared, only_declared=True)
        else:
            settled = all_name(checkpoints, found, declared)
        if settled:
            self.set_aside({}, found)  # which only clears our own notes
            self._settled = choice
        return settled

    def commit(self, choice: Choice, contract: Contract) -> None:
        """For when every node has passed the gate: only now is anything moved."""
        repointed = [] if choice is self._settled else self.set_aside(choice.rejected, choice.found, self._damaged)
        requests = len(self._history.requests)
        if choice.found is None or choice.seal is None:
            self._write(entries.FreshEntry(message="Starting from update 1.", requests=requests))
            return
        found = choice.found
        if choice.unsealed:
            self._checkpoints.seal_in_place(
                found.path, replace(choice.seal, contract={**choice.seal.contract, **contract.terms})
            )
        if (newest := max([self._history.last_sealed, *(each.update for each in choice.rejected)])) > found.update:
            message = f"Fell back to {found.name}. Updates up to {newest} will be trained again."
            self._write(entries.FellBackEntry(message=message, update=found.update))
        message = f"Resuming from {found.name}." + (f" Pointed {', '.join(repointed)} at it." if repointed else "")
        path, size = str(found.path), choice.seal.size
        self._write(entries.ResumedEntry(message=message, update=found.update, path=path, size=size, requests=requests))

    def set_aside(
        self, rejected: Mapping[Found, list[str]], chosen: Found | None, damaged: Collection[str] = ()
    ) -> list[str]:
        """They must include all that are in doubt, since that record ends here. Return the pointers that changed."""
        for found, problems in rejected.items():
            self._reject(found, problems, self._checkpoints.set_aside(found))
        declared = self._declared_pointers()
        if done := put_back(self._checkpoints, chosen, damaged):
            since = f"as they were at update {chosen.update}" if chosen else "with no checkpoint"
            self._write(
                entries.Remark(kind="put_back", message=f"To leave the script's files {since}: {listed(done)}.")
            )
        if chosen and read_note(chosen.path):
            own = replace(chosen, path=resume_path(chosen.path, self._checkpoints.places))
            self._directory.clear_doubt()
            return point(self._checkpoints, own, declared)
        repointed = repoint(self._checkpoints, chosen, declared) if chosen or rejected else []
        for name in not_understood(self._checkpoints, chosen, declared) if chosen and rejected else ():
            self._warn(f"{name} may name a checkpoint that was set aside. If it is read, put it in checkpoints.latest.")
        self._directory.clear_doubt()
        return repointed

    def _declared_pointers(self) -> dict[str, str]:
        spec = self._history.spec
        return {below_output(spec, name): text for name, text in spec.checkpoints.latest.items()}

    def _check_inputs(self, warn: Callable[[str], None] | None) -> None:
        spec = self._history.spec
        for name, source in spec.all_inputs().items():
            if (found := digest_input(source)) != (recorded := spec.input_digest(name)):
                change = (
                    f"The input {name} ({source.path}) has changed since the arm was submitted: "
                    f"its digest was {recorded[:12]} and is now {found[:12]}."
                )
                if warn is None:
                    raise ContractError(f"{change} Put it back or `amend --accept REASON`, and resume; or restart.")
                warn(change)

    def _choose(self) -> Choice:
        choice = choose_checkpoint(self._directory, self._checkpoints.find(), self._checkpoints.shape)
        if choice.unsealed and choice.path and choice.seal and self._history.spec.changes_ranks:
            terms = {**recorded_terms(choice.path), **choice.seal.contract}  # they tell its global batch
            return replace(choice, seal=replace(choice.seal, contract=terms))
        return choice

    def _take_in(self, source: Path) -> None:
        spec = self._history.spec
        place, original = origin.take_in(source, self._checkpoints, observed=spec.is_briefed and not spec.is_described)
        if original.rejected:
            self._warn(f"Fell back to update {place.update} of {source}: {original.describe_rejected()}.")
        self._write(entries.TakenInEntry(message=f"Copied {original.path} to {place.name}.", update=place.update))

    def _branch_off(self, link: Branch) -> None:
        told, site = self._history.origin, self._history.site
        assert told is not None
        assert told.checkpoint is not None
        saved, source = told.checkpoint, Path(link.directory, told.checkpoint.path)
        while not seal_path(source).exists() and abs(time.time() - told.time) < site.visible_within:
            time.sleep(0.5)
        choice = choose([Found(saved.update, source, source.name)])
        if choice.seal is None or hash_json(choice.seal.files) != saved.seal:
            why = choice.describe_rejected() if source.exists() else "it is gone"
            why = f"whose checkpoint cannot be used ({why or 'it has been changed'}). Restore it, and resume."
            raise ContractError(Reason.NO_ORIGIN.words(origin=link.origin, why=why))
        linked = (told.linked and self._history.spec.hook) or read_note(source) is not None
        place = origin.copy_in(choice, self._checkpoints, linked=linked, pointers=True, asked=True)
        message = f"Took update {saved.update} of {link.parent} as {place.name}."
        self._write(entries.TakenInEntry(message=message, update=place.update))

    def _ever_sealed(self) -> int | None:
        # Journals too: a job on a lost node can save after its outcome was written for it.
        journals = (self._directory.sealed_by(a.number) for a in self._history.allocations if a.started)
        return self._history.sealed or next(filter(None, journals), None)

    def _refuse_to_start_over(self, choice: Choice) -> None:
        sealed, doubt = self._ever_sealed(), choice.doubt
        suspects = [found for found in choice.rejected if not (doubt and found.update > doubt.after)]
        first_save_was_cut_off = len(suspects) == 1 and not seal_path(suspects[0].path).exists()
        if not (sealed or self._history.spec.start_from or self._history.spec.branch) and (
            not suspects or first_save_was_cut_off
        ):
            return
        for found, problems in choice.rejected.items():
            self._reject(found, problems, None)
        if choice.rejected:
            cause = f"No checkpoint is valid ({choice.describe_rejected()})"
        else:
            cause = f"Update {sealed} was saved, yet no checkpoint is there now"
        raise ContractError(Reason.NO_CHECKPOINT.words(cause=cause))

    def _reject(self, found: Found, problems: list[str], moved_to: Path | None) -> None:
        message = f"{found.name} is invalid: {'; '.join(problems)}.{' It was moved to quarantine.' if moved_to else ''}"
        was, path = str(found.path), str(moved_to or found.path)
        self._write(entries.RejectedEntry(message=message, update=found.update, was=was, path=path, problems=problems))

    def _warn(self, message: str) -> None:
        self._write(entries.Remark(kind="warning", message=message))
