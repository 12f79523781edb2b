"""The cluster's end: takes calls on its standard input, one at a time, for as long as ssh keeps that open."""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from orchestrator.errors import ImpossibleError
from orchestrator.sdk.ssh.release import release
from orchestrator.sdk.ssh.wire import ACTOR, FrameKind, Signature, Wire, WireCutError, dump_error
from trainonce.errors import TrainonceError

_IDLE = 600.0  # seconds; a laptop that was shut says no goodbye
_PROGRESS_EVERY = 0.2
Ask = Callable[[Any], Any]


def serve_calls(open_station: Callable[[Ask], object]) -> None:
    """The station is given the way to ask the caller something, in JSON's values."""
    wire = Wire(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # no program that we start may take from the wire, or print to it
    os.dup2(2, 1)
    with suppress(WireCutError, TimeoutError):
        wire.send_json("hello", {"release": release(), "python": sys.executable})
        _Endpoint(wire, open_station).run()


class _Endpoint(logging.Handler):
    def __init__(self, wire: Wire, open_station: Callable[[Ask], object]) -> None:
        super().__init__()
        self._wire, self._open_station = wire, open_station
        self._station: object = None
        self._sending = threading.Lock()
        self._told = ("", 0.0)
        logging.getLogger().handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(WireCutError):
            self._send("log", record.getMessage())

    def run(self) -> None:
        while True:
            call = json.loads(self._wire.receive(_IDLE)[1])
            self._send("taken", None)
            blocks = self._blocks() if call["method"] == "receive_files" else iter(())
            outcome: tuple[FrameKind, Any]
            try:
                outcome = "done", self._carry_out(call, blocks)
            except (TrainonceError, OSError) as error:
                outcome = "error", dump_error(error)
            except WireCutError:
                raise
            except Exception:
                outcome = "error", dump_error(ImpossibleError(f"trainonce has failed there:\n{traceback.format_exc()}"))
            deque(blocks, 0)  # the caller listens only once it has sent them all
            self._send(*outcome)

    def _carry_out(self, call: dict[str, Any], blocks: Iterator[bytes]) -> Any:
        from orchestrator.schemas.station import Station

        if self._station is None:
            for name, path in call["paths"].items():
                os.environ[name] = os.path.expanduser(os.path.expandvars(path))
            self._station = self._open_station(self._ask)
        if (method := call["method"]).startswith("_") or not hasattr(Station, method):
            raise ImpossibleError(
                f"The cluster's trainonce cannot do `{method}`. Run `trainonce cluster upgrade NAME`."
            )
        ACTOR.set(call.get("actor"))
        signature = Signature(getattr(Station, method))
        ours = {"progress": self._progress, "blocks": blocks}
        ours = {name: each for name, each in ours.items() if name in signature.parameters.parameters}
        result = getattr(self._station, method)(**signature.load(call["arguments"]), **ours)
        if method != "read_files":
            return signature.dump({"return": result})["return"]
        for block in result:
            self._wire.send("data", block)
        return None

    def _blocks(self) -> Iterator[bytes]:
        while block := self._receive():
            yield block

    def _receive(self) -> bytes:
        try:
            return self._wire.receive(_IDLE)[1]
        except TimeoutError:
            raise WireCutError("the caller has gone silent") from None

    def _ask(self, question: Any) -> Any:
        self._send("question", question)
        return json.loads(self._receive())

    def _progress(self, what: str, done: int, total: int) -> None:
        """A step that has no total is never dropped. It may be a line of a command's output."""
        if not total or what != self._told[0] or time.monotonic() - self._told[1] > _PROGRESS_EVERY:
            self._told = what, time.monotonic()
            self._send("progress", [what, done, total])

    def _send(self, kind: FrameKind, value: Any) -> None:
        with self._sending:
            self._wire.send_json(kind, value)
