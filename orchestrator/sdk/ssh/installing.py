"""The laptop's end of installing this very trainonce on a cluster, with no root there and perhaps no package index."""

import hashlib
import inspect
import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import BadInputError, ImpossibleError, UnreachableError
from orchestrator.progress import Progress
from orchestrator.sdk.ssh import bootstrap, pythons, wheels
from orchestrator.sdk.ssh.openssh import SshProcess
from orchestrator.sdk.ssh.release import release
from orchestrator.sdk.ssh.remote import Remote
from orchestrator.sdk.ssh.wheels import ClusterPlatform
from orchestrator.sdk.ssh.wire import BLOCK, WireCutError

MAX_SETUP_LINES, MAX_LINE = 20, 1000
_MISSING = re.compile(r"No matching distribution found for (\w[\w.,<>=!~*+\[\]-]*)")


def check_options(python: str | None, setup: Sequence[str]) -> None:
    if len(setup) > MAX_SETUP_LINES:
        raise BadInputError(f"Give at most {MAX_SETUP_LINES} of --setup. Put more in a file there, and `source` that.")
    for flag, text in (*(("--setup", line) for line in setup), *([("--python", python)] if python is not None else [])):
        if not (text.strip() and text.isprintable() and len(text) <= MAX_LINE):
            raise BadInputError(f"{flag} must be one line of 1 to {MAX_LINE} characters.")


def install(remote: Remote, python: str | None, setup: Sequence[str], progress: Progress) -> ClusterPlatform:
    """For an entry with a `command` of its own, into the Python that this starts."""
    name = remote.entry.name
    if remote.entry.command:
        python = remote.greet().python
    with remote.host.start(pythons.LINE) as process, tempfile.TemporaryDirectory(prefix="trainonce-") as folder:
        try:
            platform = _Delivery(remote, process, Path(folder), progress).run(python, setup)
        except WireCutError:
            why = f"{remote.host.why_cut(process)}. The installation is not finished, so run this again"
            raise remote.host.unreachable(why, cut=True) from None
        finally:
            remote.retire()
    try:
        found = remote.greet().release
    except UnreachableError as error:
        raise ImpossibleError(f"trainonce was installed, but then: {error}") from None
    if found != release():
        raise ImpossibleError(
            f"{release()} was installed on {name}, but {found} starts there. Take it off the PYTHONPATH of your login."
        )
    return platform


class _Delivery:
    def __init__(self, remote: Remote, process: SshProcess, folder: Path, progress: Progress) -> None:
        self._entry, self._process, self._folder, self._progress = remote.entry, process, folder, progress
        self._name, self._wire = remote.entry.name, process.wire
        self._sent: set[Path] = set()

    def run(self, python: str | None, setup: Sequence[str]) -> ClusterPlatform:
        self._progress(f"Looking for a Python on {self._name}", 0, 0)
        self._wire.write(pythons.search(inspect.getsource(bootstrap), python, setup))
        self._await_python(python)
        platform = ClusterPlatform(**self._ask("begin", theirs=bool(self._entry.command)))
        ours = wheels.our_wheel(self._folder)
        wheels.repack("pip", self._folder)
        self._send(f"Sending trainonce to {self._name}")
        self._provide(platform)
        self._progress(f"Installing trainonce {release()} on {self._name}", 0, 0)
        self._ask("finish", wheel=ours.name, release=release(), setup=setup)
        return platform

    def _await_python(self, python: str | None) -> None:
        said: list[tuple[str, str]] = []
        while (frame := self._wire.receive())[0] != "hello":
            kind, text = frame[0], frame[1].decode(errors="replace")
            if kind == "error":
                raise self._failure(json.loads(text))
            if kind == "setup":
                why = " ".join(self._process.last_words()) or "it says nothing"
                raise BadInputError(f"--setup {text!r} fails on {self._name}: {why}. Mend it, and run this again.")
            if kind == "none" and self._entry.command:
                raise self._failure(f"{python} does not run without the rest of that command")
            if kind == "none":
                oldest = ".".join(map(str, pythons.OLDEST))
                raise ImpossibleError(
                    f"{self._name} needs Python {oldest} or newer, with venv, sqlite3 and ssl. "
                    + pythons.advice(said, python)
                )
            said.append((kind, text))

    def _provide(self, platform: ClusterPlatform) -> None:
        """The libraries that it has will do, or else those of its own index, or else those of ours."""
        needed = platform.needs(wheels.our_requirements())
        self._progress(f"Installing the libraries on {self._name}, for {platform}", 0, 0)
        if any(self._ask("require", requirements=needed, index=index) is None for index in (False, True)):
            return
        self._progress(f"{self._name} cannot fetch them, so this machine does", 0, 0)
        wanted = [*needed]
        while True:
            wheels.download(wanted, platform, self._folder)
            self._send(f"Sending the libraries to {self._name}")
            self._progress(f"Installing them on {self._name}", 0, 0)
            if (objection := self._ask("require", requirements=needed, index=False)) is None:
                return
            # pip has judged the libraries' own markers by this machine.
            if not (missing := _MISSING.search(objection)) or missing[1] in wanted:
                raise self._failure(objection)
            wanted.append(missing[1])

    def _send(self, what: str) -> None:
        files = {path: path.read_bytes() for path in sorted({*self._folder.glob("*.whl")} - self._sent)}
        listing = [(path.name, len(data), hashlib.sha256(data).hexdigest()) for path, data in files.items()]
        whole = b"".join(files.values())
        with suppress(WireCutError):  # if it has ended for a full disk, it has said so
            self._request("receive", files=listing)
            for start in range(0, len(whole), BLOCK):
                self._progress(what, start, len(whole))
                self._wire.write(whole[start : start + BLOCK])
        self._answer()
        self._sent.update(files)

    def _ask(self, step: str, **arguments: Any) -> Any:
        self._request(step, **arguments)
        return self._answer()

    def _request(self, step: str, **arguments: Any) -> None:
        self._wire.write(json.dumps({"step": step, **arguments}).encode() + b"\n")

    def _answer(self) -> Any:
        kind, payload = self._wire.receive()
        if kind == "error":
            raise self._failure(json.loads(payload))
        return json.loads(payload)

    def _failure(self, why: str) -> ImpossibleError:
        mend = (
            f"Install {release()} there yourself, or take `ssh.command` out of its entry and run "
            f"`trainonce cluster upgrade {self._name}` for an installation of its own."
            if self._entry.command
            else "What was installed before is as it was. Mend that, and run this again."
        )
        return ImpossibleError(f"trainonce cannot be installed on {self._name}: {why.rstrip('.')}. {mend}")
