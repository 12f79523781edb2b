"""Frames between two processes over a pair of pipes, and the values in them.

A frame is a line with MARK, its kind and its length, and then that many bytes. Whatever else is in the stream, such as
what a start-up file prints, is passed over.
"""

import functools
import inspect
import json
import os
import selectors
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any, Literal, get_type_hints

from pydantic import TypeAdapter

from orchestrator import errors
from trainonce import errors as basic_errors
from trainonce.errors import TrainonceError

MARK = "trainonce-frame"
BLOCK = 1 << 18
FrameKind = Literal["shell", "hello", "call", "taken", "progress", "log", "question", "answer", "data", "done", "error"]
ACTOR: ContextVar[str | None] = ContextVar("actor", default=None)  # whose calls these are, if not the user's own
_LONGEST_HEAD = 100
_PIECE = 4096 - _LONGEST_HEAD  # Linux puts so much into a pipe at once


class WireCutError(Exception):
    """The other end has gone, or has said nothing for too long."""


class Wire:
    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing
        self._buffer, self._pieces = bytearray(), list[bytes]()
        self.noise = b""  # the end of what was passed over

    def send(self, kind: FrameKind, payload: bytes = b"") -> None:
        """A start-up file's background job may print into the middle of a long write. Files have their digests."""
        last = 0 if kind == "data" else max(0, len(payload) - 1) // _PIECE * _PIECE
        for start in range(0, last, _PIECE):
            self.write(f"{MARK} piece {_PIECE}\n".encode() + payload[start : start + _PIECE])
        self.write(f"{MARK} {kind} {len(payload) - last}\n".encode() + payload[last:])

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._writing, rest) :]
        except OSError as error:
            raise WireCutError(error.strerror) from None

    def send_json(self, kind: FrameKind, value: Any) -> None:
        self.send(kind, json.dumps(value).encode())

    def receive(self, within: float | None = None) -> tuple[str, bytes]:
        """Raises TimeoutError if no frame has begun within so many seconds. It may then be called again."""
        while (frame := self._frame(within))[0] == "piece":
            self._pieces.append(frame[1])
        pieces, self._pieces = self._pieces, []
        return (frame[0], b"".join([*pieces, frame[1]])) if pieces else frame

    def _frame(self, within: float | None) -> tuple[str, bytes]:
        buffer, deadline = self._buffer, None if within is None else time.monotonic() + within
        while (start := buffer.find(MARK.encode())) < 0 or (end := buffer.find(b"\n", start)) < 0:
            self._pass_over(max(0, len(buffer) - _LONGEST_HEAD))
            self._read(deadline)
        match bytes(buffer[start:end]).split():
            case [_, kind, length] if length.isdigit():
                self._pass_over(start)
                first = end + 1 - start
            case _:  # as when a shell traces its commands
                self._pass_over(end + 1)
                return self._frame(deadline and max(0.0, deadline - time.monotonic()))
        while len(buffer) < first + int(length):
            self._read(None)
        payload = bytes(memoryview(buffer)[first : first + int(length)])
        del buffer[: first + int(length)]
        return kind.decode(errors="replace"), payload

    def has_closed(self) -> bool:
        """Between calls, when nothing is on its way."""
        try:
            self.receive(0)
        except TimeoutError:
            return False
        except WireCutError:
            pass
        return True

    def _pass_over(self, count: int) -> None:
        self.noise = (self.noise + self._buffer[:count])[-4000:]
        del self._buffer[:count]

    def _read(self, deadline: float | None) -> None:
        if deadline is not None:
            with selectors.DefaultSelector() as waiting:
                waiting.register(self._reading, selectors.EVENT_READ)
                if not waiting.select(deadline - time.monotonic()):
                    raise TimeoutError
        if not (data := os.read(self._reading, BLOCK)):
            self._pass_over(len(self._buffer))
            raise WireCutError("the connection has closed")
        self._buffer += data


class Signature:
    """Turns a method's arguments and its result into JSON's values and back, by its annotations."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.parameters = inspect.signature(method)
        self._types = get_type_hints(method)

    def dump(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _adapter(self._types[name]).dump_python(value, mode="json") for name, value in values.items()}

    def load(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _adapter(self._types[name]).validate_python(value) for name, value in values.items()}


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def dump_error(error: Exception) -> dict[str, Any]:
    problems = error.problems if isinstance(error, errors.SpecError) else []
    kinds = [kind.__name__ for kind in type(error).__mro__]
    return {"kinds": kinds, "message": str(error), "problems": [*map(asdict, problems)]}


def load_error(said: Mapping[str, Any]) -> TrainonceError:
    if said["problems"]:
        return errors.SpecError(errors.Problem(**each) for each in said["problems"])
    kinds = (getattr(module, name, None) for name in said["kinds"] for module in (errors, basic_errors))
    known = (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, TrainonceError))
    return next(known, errors.UnavailableError)(said["message"])
