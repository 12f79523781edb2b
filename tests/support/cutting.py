"""Cutting a laptop's connection at each step of a command in turn."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from orchestrator.sdk.ssh.remote import Remote
from orchestrator.sdk.ssh.wire import Wire, WireCutError


class Cutter:
    """A step is a call of a cluster. It is cut as the cluster takes it, asks back or answers, as `frames` say."""

    def __init__(self, laptop, frames=("taken", "question")):
        self.cuts = []
        self._laptop, self._frames, self._lock = laptop, frames, threading.Lock()

    @contextmanager
    def once(self, only=lambda cluster, method: True):
        """Cuts the first step that has not been cut yet, until the block ends. Yields a list, which then holds it."""
        done, seen, calls = [], Counter(), {}
        process, send, receive = Remote._process, Wire.send, Wire.receive

        @contextmanager
        def named(remote, patience):
            with process(remote, patience) as opened:
                calls[opened.wire] = remote.entry.name, None
                yield opened

        def sending(wire, kind, payload=b""):
            if kind == "call":
                calls[wire] = calls[wire][0], json.loads(payload)["method"]
            send(wire, kind, payload)

        def receiving(wire, within=None):
            frame = receive(wire, within)
            if frame[0] in self._frames and only(*calls[wire]):
                with self._lock:
                    seen[kind := (*calls[wire], frame[0])] += 1
                    if not done and (step := (*kind, seen[kind])) not in self.cuts:
                        self.cuts.append(step)
                        done.append(step)
                        self._laptop.clusters[step[0]].relay.mode = "down"
                        self._laptop.clusters[step[0]].relay.cut()
                        raise WireCutError("cut")
            return frame

        with (
            mock.patch.object(Remote, "_process", named),
            mock.patch.object(Wire, "send", sending),
            mock.patch.object(Wire, "receive", receiving),
        ):
            try:
                yield done
            finally:
                for cluster, *_ in done:
                    self._laptop.clusters[cluster].relay.mode = "up"

    def everywhere(self, command, check):
        """Runs the command again and again, until it has no step left to cut. Returns what it then said."""
        while True:
            with self.once() as done:
                said = command()
            check()
            if not done:
                return said

    @property
    def methods(self):
        return {method for _, method, *_ in self.cuts}
