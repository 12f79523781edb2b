"""Copies a bundle into a staging folder beside the arm's new place, verifying every byte on the way."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from orchestrator.armdir import snapshots
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import make_store, require_space, store_once
from orchestrator.armdir.privacy import make_private
from orchestrator.armdir.pythonpath import keep_site_in_scripts
from orchestrator.checkpoints.shape import shape_of
from orchestrator.errors import ImpossibleError
from orchestrator.handoff import copying
from orchestrator.handoff.bundle import FOR_PEOPLE, Bundle, damaged
from orchestrator.handoff.copying import CopyMeter
from orchestrator.handoff.receive.path_map import PathMap
from orchestrator.handoff.secrets import fill_in_file
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.paths import ArmPaths
from orchestrator.progress import Progress
from trainonce.hashing import hash_file
from trainonce.saving.checkpoints import Checkpoints, PlainMover
from trainonce.saving.pattern import Found, kept_place
from trainonce.saving.seal import find_problems, read_seal
from trainonce.storage import FORMAT, Record, Storage, sync

_LFS = b"version https://git-lfs"


class _Listed(Storage):
    """A bundle's records: those that it lists, and only if they are as they were."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self._bundle = bundle

    def read(self, path: Path, newest: int = FORMAT) -> Record | None:
        name = path.relative_to(self._bundle.folder).as_posix()
        if name not in self._bundle.sums:
            return None
        if problem := _problem(self._bundle, name, hash_file(path) if path.is_file() else None):
            raise damaged(self._bundle.folder, [problem])
        return super().read(path, newest)


def read_history(bundle: Bundle) -> History:
    history = ArmDirectory(bundle.folder / "arm", _Listed(bundle)).attempts()[-1].history()
    if history.handed_off != bundle.record.handoff:
        raise damaged(bundle.folder, ["its history does not end with its hand-off"])
    return history


class Unpacker:
    def __init__(self, bundle: Bundle, history: History, stage: Path, progress: Progress) -> None:
        self.notes: list[str] = []
        self.directory = ArmDirectory(stage / "arm", attempt=history.attempt)
        self.own = f"adopted-{len(history.requests) + 1}"  # in the arm directory, for its code and inputs
        self._bundle = bundle
        self._name = history.spec.full_name
        self._paths = self.directory.paths.attempt(history.attempt)
        total = sum(copying.size_of(bundle.folder / name) for name in bundle.sums)
        there = sum(map(copying.size_of, stage.rglob("*")))
        require_space(stage.parent, total - there, "Make room, or choose another place with --set root=DIR.")
        self._meter = CopyMeter(progress, "Verifying and copying", total)

    def place(self, name: str) -> Path:
        top, _, below = name.partition("/")
        return self.directory.paths.folder / (below if top == "arm" else f"{self.own}/{name}")

    def copy_all_but_checkpoints(self, secrets: Mapping[str, str]) -> None:
        record = self._bundle.record
        later = {name for each in record.checkpoints for name in each.files}
        if problems := self._copy(name for name in self._bundle.sums if name not in later and name not in FOR_PEOPLE):
            raise damaged(self._bundle.folder, problems)
        for name in FOR_PEOPLE:  # a hub adds its own heading to a README
            path = self._bundle.folder / name
            if problem := _problem(self._bundle, name, hash_file(path) if path.is_file() else None):
                self.notes.append(f"{problem}. It is only there to be read.")
        for name in record.masked:
            copying.write(self.place(name), fill_in_file(self._bundle.folder / name, secrets))
            make_private(self.place(name))
        for name in record.empty_folders:
            self.place(name).mkdir(parents=True, exist_ok=True)
        for name in self._bundle.sums.keys() & record.executable:
            self.place(name).chmod(self.place(name).stat().st_mode | 0o111)

    def copy_checkpoints(self, *, linking: bool = False) -> list[Found]:
        """The valid ones, newest first. What is left of a damaged one stays in the bundle alone."""
        valid, faults = list[Found](), []
        for each in self._bundle.record.checkpoints:
            output = self._paths.output
            found = kept_place(output, each.update) if each.kept else Found(each.update, output / each.name, each.name)
            if problems := self._copy(each.files, copying.link if linking else copying.copy) or self._against_the_seal(
                found
            ):
                faults.append(f"{each.name} is damaged ({'; '.join(problems[:3])})")
                for path in (*map(self.place, self._bundle.sums.keys() & each.files), found.path):
                    Storage().remove(path)
            else:
                valid.append(found)
        if faults and not valid:
            raise ImpossibleError(
                f"The bundle has no valid checkpoint: {'; '.join(faults)}. Copy it again. Nothing was adopted."
            )
        if faults:
            newest = self._bundle.record.checkpoints[0].update
            result = f"Fell back to update {valid[0].update}: updates up to {newest} will be trained again."
            self.notes.append(f"{faults[0]}. {result if valid[0].update < newest else 'There is no fallback.'}")
        return valid

    def make_links(self, paths: PathMap) -> None:
        """Last, so that nothing is ever written through one."""
        for name, target in self._bundle.record.links.items():
            link = self.place(name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(paths(target))
            if name.startswith("arm/") and not self._leads_somewhere(link):
                self.notes.append(f"The link {link.name} leads to {target}, which did not come along.")

    def provide_code(self, spec: ArmSpec, home: Path | None) -> None:
        code, work = self.place("code"), self._paths.work(spec.code_digest)
        if spec.snapshot is None:
            return
        code.mkdir(parents=True, exist_ok=True)

        def fill(target: Path) -> None:
            _add_missing(code, target)

        make_store(Path(spec.root), "code")
        store_once(spec.code_folder, fill, private=True)
        fill(spec.code_folder)  # one that stayed behind may have been purged since
        snapshots.keep(spec.code_folder, snapshots.Listing.of(spec.code_folder), home)
        if work.exists():  # it holds what the script left there
            fill(work)
            keep_site_in_scripts(work)
        for name, target in spec.snapshot.links.items():
            if not os.path.lexists(code / name) and ".." not in Path(name).parts and not os.path.isabs(name):
                (code / name).parent.mkdir(parents=True, exist_ok=True)
                (code / name).symlink_to(target)

    def sync(self) -> None:
        for folder, _, _ in os.walk(self.directory.paths.folder):
            sync(Path(folder))

    def merge_into(self, here: ArmPaths, spec: ArmSpec, brought: list[Found]) -> None:
        """For an arm that comes back. Its older checkpoints stay, and those in the way go to quarantine."""
        paths, storage, shape = here.attempt(self.directory.attempt), Storage(), shape_of(spec)
        checkpoints = Checkpoints(paths.output, paths.staging, paths.quarantine, PlainMover(), shape)
        seals, newest = {each.name: read_seal(each.path) for each in brought}, brought[0].update if brought else 0
        for found in checkpoints.find():
            same = (
                found.name in seals
                and not find_problems(found.path, found.update, quick=True)
                and read_seal(found.path) == seals[found.name]
            )
            if not same and (found.name in seals or found.update > newest):
                checkpoints.set_aside(found)
        storage.remove(paths.doubt)
        storage.remove(here.folder / self.own)
        for name in storage.names(self.directory.paths.folder):
            if name == self.own or name.startswith("attempt-"):
                _move_over(self.directory.paths.folder / name, here.folder / name, spare="allocations")

    def _leads_somewhere(self, link: Path) -> bool:
        return link.exists() or self.place(f"arm/{os.readlink(link).rpartition(f'/{self._name}/')[2]}").exists()

    def _copy(self, names: Iterable[str], copy: Callable[..., str] = copying.copy) -> list[str]:
        problems = []
        for name in names:
            source = self._bundle.folder / name
            listed = name in self._bundle.sums and source.is_file()
            problems.append(
                _problem(self._bundle, name, copy(source, self.place(name), self._meter) if listed else None)
            )
        return list(filter(None, problems))

    def _against_the_seal(self, found: Found) -> list[str]:
        """Its bytes are those that were verified when the bundle was made."""
        return find_problems(found.path, found.update, quick=True)


def _problem(bundle: Bundle, name: str, digest: str | None) -> str | None:
    if digest is None:
        return f"{name} is missing"
    if digest == bundle.sums.get(name):
        return None
    with (bundle.folder / name).open("rb") as file:
        return (
            f"{name} is a Git LFS pointer: run `git lfs pull`"
            if file.read(len(_LFS)) == _LFS
            else f"{name} has changed"
        )


def _add_missing(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
        for name in os.listdir(source):
            _add_missing(source / name, target / name)
    elif not os.path.lexists(target):
        shutil.copy(source, target, follow_symlinks=False)


def _move_over(source: Path, target: Path, spare: str | None = None) -> None:
    if all(path.is_dir() and not path.is_symlink() for path in (source, target)):
        for name in set(os.listdir(source)) - {spare}:
            _move_over(source / str(name), target / str(name))
    else:
        if source.is_dir() or target.is_dir():
            Storage().remove(target)
        Storage().move(source, target)
