"""What a command finds around it: its copy of the code, its links, and `trainonce` on its path."""

import os
import shutil
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import trainonce
from orchestrator.job.ignored import Ignored, untouched_copies
from orchestrator.job.pythonpath import keep_site_in_scripts
from orchestrator.spec.models import ArmSpec
from orchestrator.spec.snapshot import store_once
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.layout import AttemptPaths, shared_folder

_SITE_CUSTOMIZE = "from trainonce import startup\n\nstartup.run(__file__)\n"
_TRAINER_MAIN = "from trainer.main import main\n\nmain()\n"


@dataclass(frozen=True)
class Runtime:
    """A copy of our own code under the root: nodes and containers see it, and an upgrade does not touch it."""

    site: Path  # for PYTHONPATH; holds `trainonce` and nothing else of ours
    trainer: Path  # Python runs this folder, so the user's own trainer.py is never on the path


def provide_runtime(root: Path) -> Runtime:
    installed = Path(trainonce.__file__).parent.parent
    files = {"site/sitecustomize.py": _SITE_CUSTOMIZE, "builtin/__main__.py": _TRAINER_MAIN}
    for package, place in (("trainonce", "site"), ("trainer", "builtin")):
        for source in (installed / package).rglob("*.py"):
            files[f"{place}/{source.relative_to(installed).as_posix()}"] = source.read_text(encoding="utf-8")

    def fill(target: Path) -> None:
        for name, text in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_text(text, encoding="utf-8")

    folder = shared_folder(root, "runtime", hash_json(files))
    store_once(folder, fill)
    return Runtime(folder / "site", folder / "builtin")


def provide_work_folder(spec: ArmSpec, attempt: AttemptPaths, links: Mapping[str, str]) -> Path:
    """One copy for the whole attempt, so that what a script leaves in it is there for the next chunk."""
    work = attempt.work(spec.code_digest)

    def fill(target: Path) -> None:
        if spec.snapshot:
            shutil.copytree(spec.code_folder, target, symlinks=True, copy_function=_copy_writable, dirs_exist_ok=True)
            keep_site_in_scripts(target)

    store_once(work, fill, private=True)
    links = {**(spec.snapshot.links if spec.snapshot else {}), **links}
    if spec.snapshot and spec.code and spec.edition > 1:
        skipped = [*(Path(spec.code, name) for name in (*links, *spec.snapshot.left_out)), spec.directory.parent]
        Ignored(Path(spec.code), work).provide(spec.code_folder, skipped)
    for name, destination in links.items():
        link = work / name
        for parent in reversed(Path(name).parents[:-1]):  # or the link would be made in the user's own folder
            if (work / parent).is_symlink() and (work / parent).readlink() == Path(spec.code or "", parent):
                (work / parent).unlink()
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


def _holds_only_what_we_provided(folder: Path, work: Path, spec: ArmSpec) -> bool:
    """Of what git ignores, for which the user has since named a link."""
    if not folder.is_dir() or (spec.code_folder / folder.relative_to(work)).exists():
        return False
    ours = untouched_copies(work)
    return all(path.is_symlink() or path.is_dir() or path in ours for path in folder.rglob("*"))


def _copy_writable(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    os.chmod(target, os.stat(source).st_mode | stat.S_IWUSR)
