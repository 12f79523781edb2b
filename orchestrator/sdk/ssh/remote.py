"""The laptop's end: a `Station` whose methods run in a cluster's own installation."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.errors import ConflictError, UnreachableError
from orchestrator.progress import Progress, unwatched
from orchestrator.sdk.ssh.entries import SshEntry
from orchestrator.sdk.ssh.openssh import SshHost, SshProcess
from orchestrator.sdk.ssh.release import release
from orchestrator.sdk.ssh.wire import ACTOR, Signature, WireCutError, load_error

log = logging.getLogger(__name__)
LAUNCHER = ".local/share/trainonce/bin/trainonce"  # below the home, where `cluster add` puts it
# One line that sh, csh and fish all read alike. Slurm and modules are often on the PATH of a login shell alone.
# Its start-up files get neither our input nor our output.
_USUAL = (
    f"sh -c 'test -x ~/{LAUNCHER} && exec ~/{LAUNCHER} endpoint; "
    """exec bash -lc "exec trainonce endpoint <&7 >&8 7<&- 8>&-" 7<&0 8>&1 </dev/null >&2'"""
)
_AT_ONCE, _LOOKS_AT_ONCE = 6, 3  # sshd allows 10 sessions on a connection
_IDLE = 300.0  # seconds; the other end waits twice as long
_SLOWEST_LOOK = 30.0


@dataclass(frozen=True)
class Hello:
    release: str
    python: str


class Remote:
    """Each call has a process there to itself, which is kept for the next. It is safe for threads."""

    def __init__(self, entry: SshEntry, answer: Callable[[Any], Any] = lambda _: None) -> None:
        """`answer` is for what the cluster asks in the middle of a call."""
        self.entry, self.host = entry, SshHost(entry.name, entry.host)
        self.hello: Hello | None = None
        self.warns = True  # of a release that differs
        self._answer = answer
        self._idle: list[tuple[SshProcess, float, bytes]] = []
        self._turns = threading.Semaphore(_AT_ONCE)
        self._looks = threading.Semaphore(_LOOKS_AT_ONCE)  # which must not wait behind copies, or calls that hang

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def retire(self) -> None:
        """After an installation. No process of this machine, such as `serve`, calls the old one again."""
        self.close()
        if stamp := self.entry.installed:
            stamp.parent.mkdir(mode=0o700, exist_ok=True)
            stamp.write_text(secrets.token_hex(8))

    def greet(self, patience: float | None = None) -> Hello:
        with self._process(patience):
            assert self.hello is not None
            return self.hello

    def require_our_release(self, what: str) -> None:
        if (theirs := self.greet().release) != release():
            raise ConflictError(f"{self._differs(theirs)} Until then, {what}.")

    def call(self, patience: float | None, method: str, *arguments: Any, **options: Any) -> Any:
        """With `patience`, it gives up on a cluster that has not taken the call within so many seconds."""
        if method == "read_files":
            return self._exchange(patience, method, arguments, options)
        try:
            next(self._exchange(patience, method, arguments, options))
        except StopIteration as end:
            return end.value
        raise self.host.unreachable("it sends data that nobody has asked for")

    def _exchange(
        self, patience: float | None, method: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Generator[bytes, None, Any]:
        with self._process(patience) as process:
            from orchestrator.schemas.station import Station  # while the other end starts

            signature, wire = Signature(getattr(Station, method)), process.wire
            given = dict(signature.parameters.bind(None, *arguments, **options).arguments)
            progress: Progress = given.pop("progress", unwatched)
            blocks: Iterable[bytes] | None = given.pop("blocks", None)
            del given["self"]
            call = {"method": method, "arguments": signature.dump(given), "paths": self.entry.paths}
            wire.send_json("call", {**call, "actor": ACTOR.get()})
            if blocks is not None:
                for block in filter(None, blocks):
                    wire.send("data", block)
                wire.send("data")
            wire.receive(patience)  # it says at once that it has taken the call
            while (frame := wire.receive(patience and _SLOWEST_LOOK))[0] not in ("done", "error"):
                if frame[0] == "data":
                    yield frame[1]
                elif frame[0] == "question":
                    wire.send_json("answer", self._answer(json.loads(frame[1])))
                elif frame[0] == "progress":
                    progress(*json.loads(frame[1]))
                else:
                    log.warning("%s: %s", self.entry.name, json.loads(frame[1]))
        if frame[0] == "error":
            raise load_error(json.loads(frame[1]))
        try:
            return None if method == "read_files" else signature.load({"return": json.loads(frame[1])})["return"]
        except ValueError:
            self.require_our_release("its answers cannot be read")
            raise

    @contextmanager
    def _process(self, patience: float | None) -> Iterator[SshProcess]:
        with self._looks if patience else self._turns:
            stamp = self._stamp()
            process = self._reuse(stamp) or self._start(patience)
            try:
                yield process
            except BaseException as error:
                try:
                    if isinstance(error, WireCutError):
                        raise self.host.unreachable(self.host.why_cut(process), cut=True) from None
                    if isinstance(error, TimeoutError):
                        raise self.host.unreachable("it has stopped answering", cut=True) from None
                    raise
                finally:
                    process.close()
            self._idle.append((process, time.time(), stamp))  # a clock that goes on while a laptop sleeps

    def _stamp(self) -> bytes:
        with suppress(OSError):
            return self.entry.installed.read_bytes() if self.entry.installed else b""
        return b""

    def _reuse(self, stamp: bytes) -> SshProcess | None:
        while True:
            try:
                process, since, then = self._idle.pop()
            except IndexError:
                return None
            if then == stamp and time.time() - since < _IDLE and not process.wire.has_closed():
                return process
            process.close()

    def _start(self, patience: float | None) -> SshProcess:
        process = self.host.start(f"{self.entry.command} endpoint" if self.entry.command else _USUAL, patience)
        ours = release()
        try:
            said = json.loads(process.wire.receive(patience and _SLOWEST_LOOK)[1])
        except (WireCutError, TimeoutError) as error:
            with process:
                raise self._did_not_start(process, ended=isinstance(error, WireCutError)) from None
        first, self.hello = self.hello is None, Hello(said["release"], said["python"])
        if first and self.warns and self.hello.release != ours:
            log.warning("%s", self._differs(self.hello.release))
        return process

    def _did_not_start(self, process: SshProcess, *, ended: bool) -> UnreachableError:
        if not ended or process.status() == 255:
            return self.host.unreachable(self.host.why_cut(process) if ended else "trainonce is slow to start there")
        name, why = self.entry.name, self.host.why_cut(process)
        mend = "Mend its `ssh.command`, or take that out and install" if self.entry.command else "Install"
        return self.host.unreachable(
            f"trainonce does not start there ({why}). {mend} it with `trainonce cluster upgrade {name}`"
        )

    def _differs(self, theirs: str) -> str:
        name = self.entry.name
        return f"{name} has trainonce {theirs}, and this is {release()}. Run `trainonce cluster upgrade {name}`."


class RemoteStation:
    """Has every method of `Station`."""

    def __init__(self, remote: Remote, patience: float | None = None) -> None:
        self._remote, self._patience = remote, patience

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._remote.call, self._patience, method)
