"""The cluster's end of an installation. Its text is run there by `python -c`, so it needs the standard library alone.

A request is a line of JSON, and then the bytes of the files that it lists. A new environment is made beside the one in
use, and takes its place in one rename. Arms record the path of the link, so that never changes.
"""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import venv
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = "trainonce-frame"
FOLDER = ".local/share/trainonce"  # below the home
_LAUNCHER = f"""#!/bin/sh
# Written anew by each `trainonce cluster upgrade`. Your own lines go in ../setup.sh.
# Start-up files get neither our input nor our output, and setup.sh none of our arguments.
exec bash -lc '
trainonce_folder=$1; shift; trainonce_words=("$@"); set --
. ~/{FOLDER}/setup.sh 7<&- 8>&-
cd "$trainonce_folder"
exec ~/{FOLDER}/venv/bin/python -P -m orchestrator.cli "${{trainonce_words[@]}}" <&7 >&8 7<&- 8>&-
' trainonce "$PWD" "$@" 7<&0 8>&1 </dev/null >&2
"""
_SETUP = "# bash reads this before each trainonce command here. Load modules and export variables in it.\n"
_TRIAL = """
import orchestrator.cli.main, orchestrator.sdk.fleet.station, orchestrator.service.service
from orchestrator.sdk.ssh.release import release
print(release())
"""
_PLACE = "import importlib.util as u; found = u.find_spec('trainonce'); print(found.origin if found else '')"


class StepError(Exception):
    pass


class Installer:
    """Its public methods are the requests."""

    def __init__(self, top: Path, wheels: Path) -> None:
        self._top, self._wheels = top, wheels
        self._link, self._draft = top / "venv", wheels.with_name(wheels.name.removeprefix("wheels-"))
        self._python = str(self._draft / "bin/python")
        self._in_place = False

    def begin(self, theirs: bool) -> dict[str, Any]:
        """With `theirs`, it installs into the Python that runs this, unless that is in our own environment."""
        self._in_place = theirs and Path(sys.prefix).resolve() != self._link.resolve()
        if self._in_place:
            self._python = sys.executable
            self._check_theirs()
        elif os.path.realpath(self._link / "bin/python") == os.path.realpath(sys.executable):
            shutil.copytree(self._link, self._draft, symlinks=True, copy_function=_link_or_copy)
        else:
            venv.EnvBuilder(symlinks=True).create(self._draft)
        return {
            "python": platform.python_version(),
            "machine": platform.machine(),
            "glibc": _glibc(),
            "has_slurm": bool(shutil.which("sbatch")),
        }

    def receive(self, files: list[tuple[str, int, str]]) -> None:
        damaged = []
        for name, size, digest in files:
            data = sys.stdin.buffer.read(size)
            if hashlib.sha256(data).hexdigest() != digest:
                damaged.append(name)
            (self._wheels / Path(name).name).write_bytes(data)
        if damaged:
            raise StepError(f"{damaged[0]} was damaged on the way")

    def require(self, requirements: list[str], index: bool) -> str | None:
        """What pip objects, if it fails."""
        source = ("--retries", "1", "--timeout", "4") if index else ("--isolated", "--no-index")
        try:
            self._pip(*source, "--only-binary", ":all:", "--find-links", str(self._wheels), "--", *requirements)
        except StepError as error:
            return str(error)
        return None

    def finish(self, wheel: str, release: str, setup: list[str]) -> None:
        self._pip("--isolated", "--no-index", "--no-deps", "--force-reinstall", str(self._wheels / wheel))
        if (found := self._run("-c", _TRIAL)) != release:
            raise StepError(f"what was installed calls itself {found}")
        if self._in_place:
            return
        for script in (each for each in (self._draft / "bin").iterdir() if not each.is_symlink() and each.is_file()):
            if bytes(self._draft) in (text := script.read_bytes()):
                _write(script, text.replace(bytes(self._draft), bytes(self._link)), script.stat().st_mode)
        self._add_to_setup(setup)
        before = self._link.resolve()
        if self._link.is_dir() and not self._link.is_symlink():
            before = self._link.rename(self._draft.with_name(f"before-{self._draft.name}"))
        (link := self._wheels / "link").symlink_to(self._draft.relative_to(self._top))
        link.replace(self._link)
        (self._top / "bin").mkdir(exist_ok=True)
        _write(self._top / "bin/trainonce", _LAUNCHER.encode(), 0o755)
        for each in self._draft.parent.iterdir():
            if each.name not in (self._draft.name, before.name):  # running jobs have files of the last one open
                shutil.rmtree(each, ignore_errors=True)

    def tidy(self) -> None:
        shutil.rmtree(self._wheels, ignore_errors=True)
        if self._link.resolve() != self._draft.resolve():
            shutil.rmtree(self._draft, ignore_errors=True)

    def _check_theirs(self) -> None:
        origin = self._run("-c", _PLACE)
        packages = Path(origin).parent.parent
        if not origin or not any(packages.glob("trainonce-*.dist-info")):
            raise StepError(f"pip has not installed the trainonce of {self._python}, which may be a checkout")
        if not os.access(packages, os.W_OK):
            raise StepError(f"you may not write to {packages}")

    def _add_to_setup(self, lines: list[str]) -> None:
        path = self._top / "setup.sh"
        old = path.read_bytes() if path.exists() else b""
        new = [line + b"\n" for line in map(str.encode, lines) if line not in old.split(b"\n")]
        if new or not path.exists():
            _write(path.resolve(), b"".join([old.removesuffix(b"\n") + b"\n" if old else _SETUP.encode(), *new]), 0o600)

    def _pip(self, *arguments: str) -> None:
        """The laptop's pip runs from its wheel, since Debian's Python comes with none."""
        pip = min(self._wheels.glob("pip-*.whl"), key=os.path.getmtime) / "pip"
        quiet = ("--quiet", "--no-input", "--disable-pip-version-check", "--no-cache-dir", "--no-warn-script-location")
        self._run(str(pip), "install", *quiet, *(() if self._in_place else ("--no-user",)), *arguments)

    def _run(self, *arguments: str) -> str:
        """A module's PYTHONPATH must not make a library seem installed."""
        done = subprocess.run(
            [self._python, "-E", "-P", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise StepError(done.stderr.strip()[-600:] or f"Python has ended with status {done.returncode}")
        return done.stdout.strip()


def _glibc() -> str | None:
    with suppress(ValueError, OSError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    return None


def _link_or_copy(source: str, target: str) -> None:
    """pip replaces files and never writes into one, so two environments can share them."""
    try:
        os.link(source, target)
    except OSError:  # AFS and some BeeGFS link only within a folder
        shutil.copy2(source, target)


def _write(path: Path, data: bytes, mode: int) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        file.write(data)
        file.flush()
        os.fchmod(file.fileno(), mode & 0o777)
        os.fsync(file.fileno())
    os.replace(file.name, path)


def _say(kind: str, value: Any) -> None:
    text = json.dumps(value)
    os.write(1, f"{MARK} {kind} {len(text)}\n{text}".encode())


def _serve() -> None:
    (top := Path.home() / FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
    (environments := top / "venvs").mkdir(exist_ok=True)
    with (top / "install.lock").open("a") as lock:
        with suppress(OSError):  # this file system has no locks
            fcntl.flock(lock, fcntl.LOCK_EX)  # one that was cut off may still be at work
        installer = Installer(top, Path(tempfile.mkdtemp(prefix="wheels-", dir=environments)))
        try:
            _say("hello", sys.executable)
            while line := sys.stdin.buffer.readline():
                request = json.loads(line)
                _say("done", getattr(installer, request.pop("step"))(**request))
        finally:
            installer.tidy()


if __name__ == "__main__":
    try:
        _serve()
    except (StepError, OSError) as error:
        _say("error", str(error)[-600:])
