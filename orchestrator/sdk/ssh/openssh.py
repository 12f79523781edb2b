"""Starting a command on another host with the `ssh` on the PATH, over a connection that is shared and stays open."""

import atexit
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from orchestrator.errors import BadInputError, UnreachableError
from orchestrator.sdk.ssh.wire import MARK, Wire, WireCutError

CONNECT_TIMEOUT = 15
_SHARED = {
    "ClearAllForwardings": "yes",  # so no port is opened, whatever the user's configuration does for a login
    "RemoteCommand": "none",
    "PermitLocalCommand": "no",
    "ControlMaster": "auto",
}
# Ours apply only where the user's configuration has ssh's own default.
_DEFAULTS = {
    "controlpersist": ("no", "8h"),
    "serveraliveinterval": ("0", "10"),
    "connecttimeout": ("none", str(CONNECT_TIMEOUT)),
}
# A jump host's ssh stays in our process group, and Ctrl-C or a closed terminal would end the shared connection with it.
_SHIELD = 'trap "" INT HUP; exec ssh "$@"'
# What `ssh -v` says of each host on the way: it has answered, it has let us in, it has taken the command.
_STEPS = re.compile(
    r"^(?:debug1: (?P<answered>Remote protocol version)|(?P<admitted>Authenticated to)"
    r"|debug1: (?P<started>Sending command|mux_client_request_session: master session id))",
    re.MULTILINE,
)
_SLOWEST_STEP = 30.0  # seconds, for a host that is known to be up
_SLOWEST_SHELL = 120.0
_SPEAK = f"printf '%s shell 0\\n' {MARK}"  # which is no frame in the trace of `set -x`
_VERBOSE = re.compile(r"debug\d: |OpenSSH_|Authenticated (to|using) |Transferred: |Bytes per second")
_HEAD_START = 1.0  # seconds that a login has to itself before the next one begins, unless its host has answered
_terminal = threading.Lock()  # one login at a time may ask for a password


class SshProcess:
    """A shell line that runs on the other host. Its input and output are `wire`."""

    def __init__(self, arguments: list[str]) -> None:
        self._files = ExitStack()
        self._errors = self._files.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors.fileno()}
        self._process = subprocess.Popen(["sh", "-c", _SHIELD, "ssh", *arguments], **pipes)  # type: ignore[call-overload]
        self._files.enter_context(self._process)
        self.wire = Wire(self._process.stdout.fileno(), self._process.stdin.fileno())
        atexit.register(self._process.terminate)

    def __enter__(self) -> "SshProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self._process.terminate)
        self._process.terminate()
        self._files.close()

    def end_input(self) -> None:
        self._process.stdin.close()

    def log(self) -> str:
        size = os.fstat(self._errors.fileno()).st_size
        return os.pread(self._errors.fileno(), 1 << 18, max(0, size - (1 << 18))).decode(errors="replace")

    def said(self) -> list[str]:
        """What ssh and the remote shell have written as errors, in whole lines."""
        lines = (line.strip() for line in self.log().split("\n")[:-1])
        return [line for line in lines if line and not _VERBOSE.match(line)]

    def last_words(self) -> list[str]:
        self.status()
        return [_plain(line)[-400:].rstrip(".") for line in self.said()[-1:]]

    def status(self) -> int | None:
        """Once its output has ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        status: int | None = self._process.returncode
        return status


class SshHost:
    """`prompts` is whether ssh may ask for a password, a code or trust in a new key."""

    def __init__(self, name: str, host: str) -> None:
        self.name, self.host = name, host
        self.prompts = _has_a_terminal() or bool(os.environ.get("SSH_ASKPASS"))
        self.has_let_us_in = False
        self._login = threading.Lock()

    def start(self, line: str, patience: float | None = None) -> SshProcess:
        """`line` is fixed text, or the user's own `command`. All else goes over the wire, once the shell has spoken.

        With `patience`, a host that has not answered in so many seconds counts as unreachable.
        """
        if not self._login.acquire(timeout=patience or -1):
            raise self.unreachable("a login is still under way")
        with ExitStack() as turns:
            turns.callback(self._login.release)
            if self.is_connected():
                turns.close()
                return self._await_the_shell(self._launch(line, "-o", "BatchMode=yes"), patience, None)
            turn = turns.enter_context(ExitStack())
            if on_a_terminal := self.prompts and _has_a_terminal():
                turn.enter_context(_terminal)
            process = self._launch(line, *([] if self.prompts else ["-o", "BatchMode=yes"]))
            return self._await_the_shell(process, patience, turn if on_a_terminal else None)

    def is_connected(self) -> bool:
        """Whether the shared connection is open. Asking sends nothing to the host."""
        return self._ssh("-O", "check", *self._options).returncode == 0

    def disconnect(self) -> None:
        """Let the shared connection end with its last use, unless it is the user's own."""
        if "controlpath" not in self._configuration:
            self._ssh("-O", "stop", *self._options)

    def unreachable(self, why: str, *, cut: bool = False) -> UnreachableError:
        error = UnreachableError(f"{self.name} cannot be reached: {why.rstrip('.')}.")
        error.cluster, error.cut = self.name, cut
        return error

    def why_cut(self, process: SshProcess) -> str:
        process.status()
        said = " ".join(map(_plain, process.said()[-2:]))[-400:].rstrip(".") or "the connection has closed"
        unasked = not self.prompts and re.search("Permission denied|Host key verification", said)
        return f"{said}. To log in, run `trainonce cluster list` in a terminal" if unasked else said

    def _launch(self, line: str, *options: str) -> SshProcess:
        return SshProcess([*options, *self._options, "-v", "-T", "-x", "--", self.host, f"{_SPEAK}; {line}"])

    def _await_the_shell(self, process: SshProcess, patience: float | None, turn: ExitStack | None) -> SshProcess:
        since, steps, shown, nudged = time.monotonic(), list[str | None](), 0, 0.0
        try:
            while True:
                with suppress(TimeoutError):
                    process.wire.receive(0.05)
                    self.has_let_us_in = True
                    return process
                if (taken := [step.lastgroup for step in _STEPS.finditer(process.log())]) != steps:
                    since, steps = time.monotonic(), taken
                waited, last = time.monotonic() - since, steps[-1] if steps else None
                if turn and steps:  # a second factor may come with instructions
                    said = process.said()
                    sys.stderr.writelines(f"{self.name}: {_plain(each)}\n" for each in said[shown:])
                    shown = len(said)
                elif turn and waited > _HEAD_START:
                    turn.close()
                if last == "started" and waited > _SLOWEST_SHELL:
                    raise self.unreachable(
                        "your shell there does not get past its start-up files. See that `ssh HOST true` ends"
                    )
                if last == "started" and waited > nudged + 1:  # a start-up file may be waiting for a line
                    nudged = waited
                    process.wire.write(b"\n")
                limit = patience and (_SLOWEST_STEP if last in ("answered", "started") else patience)
                if limit and waited > limit and not (self.prompts and last == "answered"):
                    raise self.unreachable(f"{self.host} has not answered within {limit:.0f} s")
        except BaseException as error:
            why = self.why_cut(process) if isinstance(error, WireCutError) else None
            process.close()
            if why:
                raise self.unreachable(why) from None
            raise

    @cached_property
    def _configuration(self) -> dict[str, str]:
        if shutil.which("ssh") is None:
            raise BadInputError(
                f"The cluster {self.name} is reached by `ssh`, which is not on the PATH. Install OpenSSH."
            )
        done = self._ssh("-G")
        if done.returncode:
            raise self.unreachable(done.stderr.strip())
        return dict(line.partition(" ")[::2] for line in done.stdout.splitlines())

    @cached_property
    def _options(self) -> list[str]:
        """A shared connection of the user's own is used, so a second factor that was given for it counts."""
        theirs = self._configuration
        options = {**_SHARED, **{key: ours for key, (unset, ours) in _DEFAULTS.items() if theirs.get(key) == unset}}
        options |= {} if "controlpath" in theirs else {"ControlPath": str(_sockets() / "%C")}
        return [word for key, value in options.items() for word in ("-o", f"{key}={value}")]

    def _ssh(self, *options: str) -> subprocess.CompletedProcess[str]:
        command = ["ssh", *options, "--", self.host]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def _sockets() -> Path:
    """Not in the home or TMPDIR: a socket's path may have only about 100 characters."""
    folder = Path(f"/tmp/trainonce-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise BadInputError(
            f"{folder} is not a folder of yours alone. Remove it, or set a ControlPath in ~/.ssh/config."
        )
    return folder


def _has_a_terminal() -> bool:
    """ssh asks on the controlling terminal, wherever input and output lead."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _plain(text: str) -> str:
    return "".join(character for character in text if character.isprintable())
