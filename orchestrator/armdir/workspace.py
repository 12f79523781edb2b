"""What a command finds around it: its copy of the code, its links, and what git ignores."""

import filecmp
import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from orchestrator.armdir import ignored, snapshots
from orchestrator.armdir.folders import make_store, store_once
from orchestrator.armdir.pythonpath import keep_site_in_scripts
from orchestrator.errors import listed
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.paths import ArmPaths, AttemptPaths, shared_folder
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json


def restore_code(history: History) -> str | None:
    """Put back what a purge has taken, and return what to tell the user. Raises if the arm cannot run."""
    said = [snapshots.restore(history)]
    if _work_of(history).is_dir() and (back := _archive_of(history).put_back()):
        said.append(f"Files that git ignores were gone, as after a purge, and have been put back: {listed(back)}.")
    return " ".join(filter(None, said)) or None


def provide_work_folder(history: History, links: Mapping[str, str], elsewhere: Path | None = None) -> Path:
    """One copy for the whole attempt, so that what a script leaves in it is there for the next chunk."""
    spec, attempt, work = history.spec, _attempt_of(history), elsewhere or _work_of(history)

    def fill(target: Path) -> None:
        if spec.snapshot:
            shutil.copytree(spec.code_folder, target, symlinks=True, copy_function=_copy_writable, dirs_exist_ok=True)
            keep_site_in_scripts(target)

    store_once(work, fill, private=True)
    links = {**(spec.snapshot.links if spec.snapshot else {}), **links}
    if spec.snapshot and spec.code and spec.edition > 1:
        skipped = [*(Path(spec.code, name) for name in (*links, *spec.snapshot.left_out)), spec.directory.parent]
        ignored.Ignored(Path(spec.code), work).provide(spec.code_folder, skipped)
        if elsewhere is None:
            _archive_of(history).keep()
    for name, destination in links.items():
        link = work / name
        for parent in reversed(Path(name).parents[:-1]):  # or the link would be made in the user's own folder
            if (work / parent).is_symlink() and (work / parent).readlink() == Path(spec.code or "", parent):
                (work / parent).unlink()
        if link.is_symlink() and link.exists() and link.readlink() == Path(destination):
            continue  # a set-up may be using it
        if link.is_symlink():
            link.unlink()
        elif _holds_only_what_we_provided(link, work, spec):
            shutil.rmtree(link)
        elif link.exists():
            raise TrainonceError(
                f"links.{name} cannot be made: the code has a file or folder of that name. Rename one of them."
            )
        if not destination:  # {{checkpoint}}, before there is one
            continue
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(destination)
        if attempt.output in Path(destination).parents and not Path(destination).suffix and not link.exists():
            Path(destination).mkdir(parents=True, exist_ok=True)  # a script cannot make a folder through a dead link
    return work


def clear_work_folder(history: History, work: Path) -> None:
    """Of an evaluation. Only what its command has written stays, since there may be hundreds of these."""
    code, provided = history.spec.code_folder, ignored.untouched_copies(work)
    for parent, folders, files in os.walk(work, topdown=False):
        for path in (Path(parent, name) for name in (*files, *folders)):
            original = code / path.relative_to(work)
            with suppress(OSError):  # such as a folder that is not empty
                ours = path.is_symlink() or path in provided or path.parent.name == "__pycache__"
                if ours or (path.is_file() and original.is_file() and filecmp.cmp(path, original, shallow=False)):
                    path.unlink()
                elif path.is_dir():
                    path.rmdir()


def _attempt_of(history: History) -> AttemptPaths:
    return ArmPaths(history.spec.directory).attempt(history.attempt)


def _work_of(history: History) -> Path:
    return _attempt_of(history).work(history.spec.code_digest)


def spare_archive(history: History) -> Path | None:
    """Of the small files that git ignores."""
    home = None if history.spec.rehearse_until else history.site.spares
    return home and home / "code" / f"ignored-{hash_json([history.arm.id, str(_work_of(history))])[:32]}.zip"


def _archive_of(history: History) -> ignored.Archive:
    return ignored.Archive(_work_of(history), spare_archive(history))


def _holds_only_what_we_provided(folder: Path, work: Path, spec: ArmSpec) -> bool:
    """Of what git ignores, for which the user has since named a link."""
    if not folder.is_dir() or (spec.code_folder / folder.relative_to(work)).exists():
        return False
    ours = ignored.untouched_copies(work)
    return all(path.is_symlink() or path.is_dir() or path in ours for path in folder.rglob("*"))


def _copy_writable(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    os.chmod(target, os.stat(source).st_mode | stat.S_IWUSR)


def link_to_an_arm(root: Path, arm_id: str) -> Path:
    return shared_folder(root, "arms", arm_id.replace("-", ""))


def plain_path(history: History) -> Path:
    """The arm's folder as a script is told of it. Hydra and others split `--out=PATH` at a grid's `lr=1e-4` too."""
    spec = history.spec
    if "=" not in spec.name or spec.edition == 1:
        return spec.directory
    make_store(Path(spec.root), "arms")
    link, target = link_to_an_arm(Path(spec.root), history.arm.id), Path("../..", spec.campaign, spec.name)
    if link.is_symlink() and link.readlink() != target:  # it has been renamed
        link.unlink(missing_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(target)
    return link
