"""How ranks and nodes talk to the process that leads an allocation: typed calls, as JSON lines over TCP.

Files would serve for a stop request, but not for the agreement on it: a new file can stay invisible
to another node for a minute, and ranks must agree at every update.
"""

from __future__ import annotations

import hmac
import json
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainonce.errors import ContractError, SupersededError, TrainonceError

ADDRESS_VARIABLE = "TRAINONCE_SUPERVISOR"
Message = dict[str, Any]
Metrics = dict[str, float | str | None]  # JSON has no NaN or infinity, so those are JavaScript's words for them
_encode = json.JSONEncoder(allow_nan=False).encode
_GREETING_LIMIT = 4096
_GREETING_TIMEOUT = 60.0
_ERRORS = {error.__name__: error for error in (ContractError, SupersededError)}


@dataclass
class Attach:
    rank: int
    world_size: int
    node: int
    versions: dict[str, str]


@dataclass
class Attached:
    checkpoint: str | None
    update: int
    output: str
    later: bool  # the arm's one training loop is over


@dataclass
class Declare:
    rank: int
    terms: dict[str, Any]


@dataclass
class Begin:
    """Answered by a Verdict, which is `last` if nothing is left to train."""

    rank: int
    total: int | None
    block: int
    versions: dict[str, str]


@dataclass
class Decide:
    """An update has ended."""

    rank: int
    update: int
    metrics: Metrics


@dataclass(frozen=True)
class Verdict:
    save: bool = False
    last: bool = False


@dataclass
class ReportMetrics:
    rank: int
    update: int
    metrics: Metrics


@dataclass
class ReportRandomness:
    rank: int
    update: int
    states: dict[str, str]


@dataclass
class StageSave:
    rank: int
    update: int
    background: bool


@dataclass
class Staged:
    folder: str
    background: bool


@dataclass
class FilesWritten:
    rank: int
    update: int
    gpu_memory: int


@dataclass
class Lister:
    list: bool  # whether this rank is the one that syncs and lists its node's files


@dataclass
class FilesSynced:
    rank: int
    update: int
    files: list[str]
    known: dict[str, dict[str, Any]]  # those that were hashed as they were written
    seconds: float
    stall: float | None  # how long training waited, if it went on meanwhile
    in_place: str | None  # the folder, if the script chose it
    asked: bool  # the script would not have saved by itself


@dataclass
class Committed:
    exit: bool  # nothing that is trained from here on would be kept


@dataclass
class Locate:
    rank: int
    folder: str


@dataclass
class Located:
    known: bool  # a checkpoint in that folder would be found
    pattern: str


@dataclass
class Rotate:
    """Keep only so many of the script's own saves, as it would have."""

    rank: int
    limit: int | None


@dataclass
class Conclude:
    """The script ends its training by its own decision."""

    rank: int


@dataclass
class StartOver:
    """Before their first save, all ranks go back to update 1, and will declare these terms anew."""

    rank: int
    terms: list[str]


@dataclass
class LaterUpdate:
    """Of a loop after the one that is followed: a sign of life, and no more."""

    rank: int


@dataclass
class Warn:
    rank: int
    message: str


@dataclass
class Refuse:
    rank: int
    reason: str


RankCall = (
    Attach
    | Declare
    | Begin
    | Decide
    | ReportMetrics
    | ReportRandomness
    | StageSave
    | FilesWritten
    | FilesSynced
    | Locate
    | Rotate
    | Conclude
    | StartOver
    | LaterUpdate
    | Warn
    | Refuse
)
Reply = Attached | Verdict | Staged | Lister | Committed | Located | None
_CALLS: dict[str, type[RankCall]] = {
    "attach": Attach,
    "declare": Declare,
    "begin": Begin,
    "decide": Decide,
    "report": ReportMetrics,
    "randomness": ReportRandomness,
    "stage": StageSave,
    "written": FilesWritten,
    "synced": FilesSynced,
    "locate": Locate,
    "rotate": Rotate,
    "conclude": Conclude,
    "start_over": StartOver,
    "later_update": LaterUpdate,
    "warn": Warn,
    "refuse": Refuse,
}
_NAMES = {call: name for name, call in _CALLS.items()}


def read_call(line: bytes) -> RankCall:
    try:
        fields = json.loads(line.decode())
        return _CALLS[fields.pop("do")](**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise TrainonceError(
            "The script has imported another release of trainonce than its job runs. Let it find the job's own "
            "copy, which comes first on PYTHONPATH."
        ) from None


def write_reply(reply: Reply | Exception) -> bytes:
    if isinstance(reply, Exception):
        return _line({"error": str(reply), "type": type(reply).__name__})
    return _line({} if reply is None else vars(reply))


def _line(message: Mapping[str, Any]) -> bytes:
    return _encode(message).encode() + b"\n"


class ChannelClosedError(TrainonceError):
    """The other end has gone."""


class Channel:
    def __init__(self, connection: socket.socket, address: str = "") -> None:
        self._address = address
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = connection
        self._lines = connection.makefile("rb")

    @classmethod
    def connect(cls, address: str, role: str) -> Channel:
        """`address` is SECRET@HOST:PORT."""
        secret, _, place = address.partition("@")
        host, _, port = place.rpartition(":")
        try:
            connection = socket.create_connection((host, int(port)), timeout=_GREETING_TIMEOUT)
        except OSError as error:
            raise ChannelClosedError(f"The supervisor at {place} cannot be reached: {error}.") from None
        channel = cls(connection, address)
        try:
            channel.ask({"secret": secret, "role": role})
        except ChannelClosedError:
            channel.close()
            raise
        connection.settimeout(None)
        return channel

    def another(self, role: str) -> Channel:
        """To the same place, for a second thread."""
        return Channel.connect(self._address, role)

    def send(self, message: Mapping[str, Any]) -> None:
        try:
            self._socket.sendall(_line(message))
        except OSError as error:
            raise ChannelClosedError(f"The connection to the supervisor is gone: {error}.") from None

    def receive(self, limit: int = -1) -> Message:
        try:
            message = json.loads(self._lines.readline(limit).decode())
        except (OSError, ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ChannelClosedError("The connection to the supervisor is gone, so training must stop.")
        return message

    def ask(self, message: Mapping[str, Any]) -> Message:
        self.send(message)
        reply = self.receive()
        if "error" in reply:
            raise _ERRORS.get(reply["type"], TrainonceError)(reply["error"])
        return reply

    def call(self, call: RankCall) -> Message:
        return self.ask({"do": _NAMES[type(call)], **vars(call)})

    def hand_over(self) -> socket.socket:
        """For a reader that outlasts this channel. Nothing is buffered while the other end waits for an answer."""
        return self._socket.dup()

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


class Hub:
    """Accepts the callers that know the secret, and serves each in a thread, by its role."""

    def __init__(self, bind: str, advertise: str, roles: Mapping[str, Callable[[Channel], None]]) -> None:
        self._roles = roles
        self._closed = threading.Event()
        self._secret = secrets.token_hex(16)
        self._listener = socket.create_server((bind, 0), backlog=4096)
        self.address = f"{self._secret}@{advertise}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, name="hub", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits in accept
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:  # the caller has gone again, or descriptors have run out for the moment
                self._closed.wait(0.05)
            else:
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        try:
            connection.settimeout(_GREETING_TIMEOUT)
            greeting = channel.receive(_GREETING_LIMIT)
            if hmac.compare_digest(json.dumps(greeting.get("secret")), json.dumps(self._secret)):
                connection.settimeout(None)
                channel.send({})
                self._roles[greeting["role"]](channel)
        except ChannelClosedError:
            pass
        finally:
            channel.close()
