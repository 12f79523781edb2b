"""Copies of our own code under a root, where nodes see them and an upgrade does not touch them.

    .trainonce/runtime/DIGEST.zip    what an arm's jobs run: our three packages and submitit
    .trainonce/runtime/DIGEST/       what their scripts import, which each job unpacks from the code that it runs

The first is one file because it then appears whole, costs a shared file system one look-up in place of hundreds, and
is never purged in part.
"""

import functools
import hashlib
import importlib.util
import io
import marshal
import os
import sys
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import trainonce
from orchestrator.armdir.folders import make_store, put_file, store_once
from orchestrator.model.paths import shared_folder
from orchestrator.model.records import KINDS, Runtime
from trainonce.hashing import hash_json
from trainonce.storage import link, sync

_HOME = Path(trainonce.__file__).parent.parent  # a copy, or the folder that we are installed in
# Not by PYTHONPATH, which the user's processes would inherit. Python passes over a copy that is gone, and finds the
# installed code. Jobs of one release write this line for those of another, so it must keep working.
_RUN = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); "
    'runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)'
)
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)  # the head of a .pyc that is never compared with its source
_SITE_CUSTOMIZE = "from trainonce import startup\n\nstartup.run(__file__)\n"
_TRAINER_MAIN = "from trainer.main import main\n\nmain()\n"


def copy_of(runtime: Runtime, root: Path) -> Path:
    return shared_folder(root, "runtime", runtime.digest).with_suffix(".zip")


def module_command(python: str, copy: Path | None, module: str) -> list[str]:
    """Runs a module of the copy, or with none the installed one. -P keeps the working folder off the path."""
    return [python, "-P", "-c", _RUN, str(copy), module] if copy else [python, "-P", "-m", module]


def own_copy() -> Path | None:
    """The one that this process runs, unless it runs the installed code."""
    return _HOME if _HOME.is_file() else None


def installed_runtime() -> Runtime:
    return Runtime(digest=_digest(), level=max(kind.level for kind in KINDS.values()))


def store_runtime(root: Path) -> Runtime:
    """Make sure that the root has a copy of the installed code. It holds no secret, so a whole group may use it."""
    runtime = installed_runtime()
    copy = copy_of(runtime, root)
    if copy.exists():
        return runtime
    make_store(root, "runtime")
    draft = copy.with_name(f".new-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(_archive())
        sync(draft)
        link(draft, copy)  # never replaced: a job remembers where in the file each module lies
    finally:
        draft.unlink(missing_ok=True)
    sync(copy.parent)
    return runtime


@functools.cache
def _installed() -> dict[str, tuple[Path, bytes]]:
    """Read once, so that the digest and the archive agree even if a service outlives an upgrade."""
    submitit = importlib.util.find_spec("submitit")  # whose private methods we override
    assert submitit is not None
    assert submitit.origin is not None
    packages = [_HOME / "trainonce", _HOME / "orchestrator", _HOME / "trainer", Path(submitit.origin).parent]
    return {
        path.relative_to(package.parent).as_posix(): (path, path.read_bytes())
        for package in packages
        for path in sorted(package.rglob("*.py"))
    }


@functools.cache
def _digest() -> str:
    sources = {name: hashlib.sha256(source).hexdigest() for name, (_, source) in _installed().items()}
    return hash_json({"python": sys.implementation.cache_tag, "sources": sources})


@functools.cache
def _archive() -> bytes:
    """With compiled modules, as Python caches none for an archive, and every job would compile them again."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, (path, source) in _installed().items():
            compiled = importlib.util.MAGIC_NUMBER + _UNCHECKED + marshal.dumps(_compiled(name, path, source))
            archive.writestr(name, source, zipfile.ZIP_DEFLATED, compresslevel=1)
            archive.writestr(f"{name}c", compiled)
    return buffer.getvalue()


def _compiled(name: str, path: Path, source: bytes) -> CodeType:
    """From the installation's own cache, which saves a submit seconds."""
    unchanged = path.is_file() and path.read_bytes() == source
    code = SourceFileLoader(name, str(path)).get_code(name) if unchanged else None
    return _named(code or compile(source, name, "exec", dont_inherit=True), name)


def _named(code: CodeType, name: str) -> CodeType:
    """Or a traceback would quote the installed file, which may be another release's by then."""
    inner = tuple(_named(each, name) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=name, co_consts=inner)


@dataclass(frozen=True)
class ScriptRuntime:
    """Plain folders, for containers and for any Python."""

    site: Path  # for PYTHONPATH; holds `trainonce` and nothing else of ours
    trainer: Path  # Python runs this folder, so the user's own trainer.py is never on the path


def provide_script_runtime(root: Path) -> ScriptRuntime:
    files = {"site/sitecustomize.py": _SITE_CUSTOMIZE, "builtin/__main__.py": _TRAINER_MAIN}
    places = {"trainonce": "site", "trainer": "builtin"}
    files |= {f"{places[name.partition('/')[0]]}/{name}": text for name, text in _own_sources(tuple(places))}

    def fill(target: Path) -> None:
        for name, text in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_text(text, encoding="utf-8")

    folder = shared_folder(root, "runtime", hash_json([files, os.getuid()]))  # only its own user can mend it
    store_once(folder, fill)
    for name in (name for name in files if not (folder / name).exists()):  # after a purge
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        put_file(folder / name, files[name].encode())
    return ScriptRuntime(folder / "site", folder / "builtin")


def _own_sources(packages: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if copy := own_copy():
        with zipfile.ZipFile(copy) as archive:
            names = (name for name in archive.namelist() if name.endswith(".py") and name.partition("/")[0] in packages)
            yield from ((name, archive.read(name).decode()) for name in names)
    else:
        paths = (path for package in packages for path in (_HOME / package).rglob("*.py"))
        yield from ((path.relative_to(_HOME).as_posix(), path.read_text(encoding="utf-8")) for path in paths)
