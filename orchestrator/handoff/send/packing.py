"""Writes a bundle. A run that is cut short leaves a folder that nobody can adopt, and the next run fills it up."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluation_directories
from orchestrator.armdir.folders import nearest_existing, require_space
from orchestrator.armdir.privacy import make_private
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from orchestrator.handoff import bundle, copying
from orchestrator.handoff.bundle import BundledCheckpoint, BundledInput, BundleRecord
from orchestrator.handoff.copying import CopyMeter
from orchestrator.handoff.secrets import Secrets, is_a_key_file
from orchestrator.handoff.send.contents import Contents, Kind, name_in_bundle
from orchestrator.handoff.send.departure import settled_allocations
from orchestrator.handoff.send.readme import readme
from orchestrator.model.records import Handoff
from orchestrator.progress import Progress
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_file, hash_json
from trainonce.saving.checkpoints import Choice
from trainonce.saving.digests import RunningDigest, SealedFile, digest_of, piece_size_of
from trainonce.saving.seal import member, seal_path, write_seal
from trainonce.storage import FORMAT, Storage, sync


def handoff_in(out: Path) -> str | None:
    """The id of the hand-off whose bundle, finished or not, is in a folder."""
    with suppress(TrainonceError, LookupError, TypeError, OSError):
        for name in (bundle.UNFINISHED, bundle.RECORD):
            if record := Storage().read(out / name):
                return str(record["handoff"]["id"])
    return None


def check_out(out: Path, directory: ArmDirectory, handoff_id: str | None) -> None:
    if out.is_relative_to(directory.paths.folder):
        raise BadInputError(f"{out} is inside the arm's own directory. Name another folder.")
    taken = out.exists() and (not out.is_dir() or any(not name.startswith(".") for name in os.listdir(out)))
    if taken and (handoff_id is None or handoff_in(out) != handoff_id):
        raise ConflictError(f"{out} exists and is not an empty folder. Name another. Nothing was changed.")
    existing = nearest_existing(out)
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BadInputError(
            f"{existing} is not a folder that you can write to. Nothing was changed. Name another --out."
        )


class Packer:
    def __init__(
        self, directory: ArmDirectory, handoff: Handoff, secrets: Secrets, contents: Contents, choices: list[Choice]
    ) -> None:
        self.notes: list[str] = []
        self._directory = directory
        self._handoff = handoff
        self._out = Path(handoff.out)
        self._secrets = secrets
        self._contents = contents
        self._choices = choices
        self._sums: dict[str, str] = {}
        self._checkpoints: list[BundledCheckpoint] = []
        self._masked: list[str] = []
        self._in_code: set[str] = set()
        self._linking = False

    def copy_files(self, progress: Progress, *, linking: bool = False) -> dict[str, str]:
        """Return the digests so far. A bundle that stays below the root and is soon gone may link its checkpoints."""
        saved, self._linking = sum(choice.seal.size for choice in self._choices if choice.seal), linking
        total = self._contents.size + saved
        there = saved if linking else sum(map(copying.size_of, self._out.rglob("*")))
        require_space(self._out, total - there, "Run this again with more room, or with another --out.")
        self._out.mkdir(parents=True, exist_ok=True)
        make_private(self._out)  # not every secret can be found
        Storage().replace(self._out / bundle.UNFINISHED, {"handoff": {"id": self._handoff.id}})
        meter = CopyMeter(progress, "Packing" if linking else "Copying", total)
        for choice in self._choices:
            self._copy_checkpoint(choice, meter)
        for name, (path, kind) in self._contents.files.items():
            self._copy_file(name, path, kind, meter)
        return self._sums

    def finish(self, updates: Iterable[str]) -> None:
        """For when the bundle is on record, so that its history says so too."""
        self._copy_records()
        history, contents = self._directory.history(), self._contents
        spec = self._secrets.scrub({"spec": history.spec.stored()})["spec"]
        record = BundleRecord(
            handoff=self._handoff,
            listing="",
            checkpoints=self._checkpoints,
            inputs=contents.inputs,
            versions=self._choices[0].seal.versions if self._choices and self._choices[0].seal else {},
            withheld=self._secrets.wanted_by(spec, self._in_code),
            masked=self._masked,
            notes=self.notes,
            executable=[
                name for name, (path, _) in contents.files.items() if name in self._sums and path.stat().st_mode & 0o100
            ],
            links=contents.links,
            empty_folders=contents.empty_folders,
        )
        self._write_record(bundle.SPEC, spec)
        self._write(bundle.UPDATES, updates)
        self._write(bundle.README, [self._secrets.scrub(readme(history, record, self._choices, self.notes))])
        self._write_record(bundle.RECORD, {**record.model_dump(mode="json"), "listing": hash_json(self._sums)})
        for folder in {parent for name in self._sums for parent in Path(name).parents}:
            sync(self._out / folder)
        bundle.write_sums(self._out, self._sums)
        (self._out / bundle.UNFINISHED).unlink(missing_ok=True)

    def _copy_checkpoint(self, choice: Choice, meter: CopyMeter) -> None:
        found, seal = choice.found, choice.seal
        assert found is not None
        assert seal is not None
        paths: dict[Path, SealedFile | None] = {member(found.path, name): file for name, file in seal.files.items()}
        for path, sealed in {**paths, **({} if choice.unsealed else {seal_path(found.path): None})}.items():
            name = name_in_bundle(self._directory, path)
            # The bundle lists plain sums, which say nothing of a digest of pieces.
            pieces = RunningDigest(size) if sealed and (size := piece_size_of(sealed)) else None
            if secrets := self._copy(name, path, meter, *([pieces.update] if pieces else []), linking=self._linking):
                self._leave_out(name)
                raise ConflictError(
                    f"{path} holds the value of {secrets[0]}, and a checkpoint cannot be changed on the "
                    "way. To send it "
                    f"all the same, add --not-secret {secrets[0]}. Or reclaim the arm, edit the file, and `reseal`."
                )
            if sealed and digest_of(sealed) != (digest_of(pieces.file) if pieces else self._sums[name]):
                raise ImpossibleError(f"{path} changed while it was being copied. Run this again.")
        names = [name_in_bundle(self._directory, path) for path in (*paths, seal_path(found.path))]
        if choice.unsealed:
            write_seal(self._out / name_in_bundle(self._directory, found.path), seal)
            self._sums[names[-1]] = hash_file(self._out / names[-1])
        self._checkpoints.append(BundledCheckpoint(update=found.update, name=found.name, files=names, kept=found.kept))

    def _copy_file(self, name: str, path: Path, kind: Kind, meter: CopyMeter) -> None:
        if kind == "log":
            self._sums[name] = copying.write(self._out / name, self._secrets.mask(path, log=path.suffix == ".log"))
        elif is_a_key_file(path) and kind != "input":
            self.notes.append(f"{name} was left out, as such files hold secrets.")
        elif secrets := self._copy(name, path, meter):
            self._leave_out(name)
            if kind != "input" and copying.is_text(path):
                self._sums[name] = copying.write(self._out / name, self._secrets.mask(path, log=False))
                self._masked.append(name)
                self._in_code.update(secrets if kind == "code" else ())
                self.notes.append(f"{', '.join(secrets)} was withheld from {name}.")
            else:
                self.notes.append(f"{name} was left out, as it holds {', '.join(secrets)}.")
            for key, each in self._contents.inputs.items():
                if each.place and f"{name}/".startswith(f"{each.place}/"):
                    self._contents.inputs[key] = BundledInput(digest=each.digest, place=None)

    def _copy(self, name: str, path: Path, *watchers: Callable[[bytes], None], linking: bool = False) -> list[str]:
        """Return the names of the secrets that it holds."""
        scanner = self._secrets.scanner()
        self._sums[name] = (copying.link if linking else copying.copy)(path, self._out / name, *watchers, scanner)
        return sorted(scanner.found)

    def _leave_out(self, name: str) -> None:
        del self._sums[name]
        (self._out / name).unlink()

    def _copy_records(self) -> None:
        directory = self._directory
        paths = [directory.paths.record, *map(directory.paths.request, range(1, len(directory.history().requests) + 1))]
        for attempt in directory.attempts():
            paths.append(directory.paths.attempt(attempt.attempt).contract)
            for each in (attempt.allocation(each.number) for each in settled_allocations(attempt.history())):
                paths += [each.intent, each.submitted, each.started, each.outcome]
            for evaluation in evaluation_directories(attempt, attempt.history()):
                paths += [evaluation.own.due, evaluation.own.result]
        for path in paths:
            if record := directory.storage.read(path):
                self._write_record(name_in_bundle(directory, path), self._secrets.scrub(record))

    def _write_record(self, name: str, record: dict[str, Any]) -> None:
        self._write(name, [json.dumps({"format": FORMAT, **record}, indent=1), "\n"])

    def _write(self, name: str, texts: Iterable[str]) -> None:
        self._sums[name] = copying.write(self._out / name, (text.encode(errors="replace") for text in texts))
