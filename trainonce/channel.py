"""How ranks and nodes talk to the process that leads an allocation: JSON lines over TCP.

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
from typing import Any

from trainonce.errors import ContractError, SupersededError, TrainonceError

ADDRESS_VARIABLE = "TRAINONCE_SUPERVISOR"
Message = dict[str, Any]
_encode = json.JSONEncoder(allow_nan=False).encode
_GREETING_LIMIT = 4096
_GREETING_TIMEOUT = 60.0
_ERRORS = {error.__name__: error for error in (ContractError, SupersededError)}


def as_line(message: Mapping[str, Any]) -> bytes:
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
            self._socket.sendall(as_line(message))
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
