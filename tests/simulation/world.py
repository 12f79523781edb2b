"""Time, processes and the faults that can strike between any two of their steps."""

import heapq
import itertools
import logging
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from unittest import mock

from greenlet import getcurrent, greenlet

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.clock import Clock

TTL = 10.0
_join = lru_cache(1 << 14)(PurePath.__truediv__)


@dataclass(frozen=True)
class Weather:
    """How likely each fault is, in one schedule."""

    crash: float = 0.0
    delay: float = 0.0
    stale: float = 0.0  # the longest that a new file stays invisible to other hosts, in seconds
    silence: float = 0.0  # the scheduler gives no answer
    lie: float = 0.0  # it gives a wrong one


class World:
    def __init__(self, seed, verbose=False):
        self.random = random.Random(seed)
        self.weather = Weather()
        self.now = 0.0
        self.violations = []
        self.faults = Counter()
        self.verbose = verbose
        self._agenda = []
        self._order = itertools.count()
        self._threads = []
        self._main = getcurrent()

    def chance(self, probability):
        return probability > 0 and self.random.random() < probability

    def say(self, text):
        if self.verbose:
            print(f"{self.now:9.3f}  {text}")

    def violate(self, promise, detail):
        self.say(f"VIOLATION: {promise}: {detail}")
        self.violations.append((promise, detail))

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def run(self, until):
        """Until that time, a violation, or nothing more is going to happen."""
        while self._agenda and self._agenda[0][0] <= until and not self.violations:
            self.now, _, action = heapq.heappop(self._agenda)
            action()

    @contextmanager
    def playing(self):
        """Tokens follow from the seed. Most of the time would go on making the same paths and records again."""
        parsed, parse = {}, ArmDirectory._parse

        def parse_once(directory, path, record, model):
            if id(record) not in parsed:
                parsed[id(record)] = record, parse(directory, path, record, model)
            directory._known[str(path)] = parsed[id(record)][1]
            directory.records[str(path)[len(str(directory.paths.folder)) + 1 :]] = record
            return parsed[id(record)][1]

        logging.disable(logging.CRITICAL)
        try:
            with (
                mock.patch("secrets.token_hex", lambda size: self.random.randbytes(size).hex()),
                mock.patch.object(PurePath, "__truediv__", _join),
                mock.patch.object(ArmDirectory, "_parse", parse_once),
            ):
                yield
        finally:
            for thread in filter(None, self._threads):
                thread.throw()
            logging.disable(logging.NOTSET)


class Process(Clock):
    """Also its own clock. Hosts disagree about the time of day, and each has its own monotonic origin."""

    def __init__(self, world, name, host, on_exit=None):
        self.world = world
        self.name = name
        self.host = host
        self.dead = False
        self.frozen_until = 0.0
        self.mortal = True
        self._skew = hash_of(host) % 7 - 3
        self._on_exit = on_exit

    def now(self):
        return 1000 + self.world.now + self._skew

    def monotonic(self):
        return 500 * self._skew + self.world.now

    def start(self, function, last=True):
        """Run a thread. The process ends with the one that is `last`."""

        def body():
            function()
            if last:
                self.end(crashed=False)

        thread = greenlet(body, parent=self.world._main)
        self.world._threads.append(thread)
        self.world.after(0, lambda: self._wake(thread))
        return self

    def end(self, crashed):
        if not self.dead:
            self.dead = True
            if self._on_exit:
                self._on_exit(crashed)

    def sleep(self, seconds):
        thread = getcurrent()
        self.world.after(seconds, lambda: self._wake(thread))
        self.world._main.switch()

    def step(self, weight=1.0):
        """Called around every operation. The process may die here, or stall for up to several TTLs."""
        world = self.world
        draw = world.random.random() / weight
        if draw < world.weather.crash and self.mortal:
            world.say(f"{self.name} crashes")
            world.faults["crash"] += 1
            self.end(crashed=True)
            world._main.switch()
        elif draw < world.weather.crash + world.weather.delay:
            world.faults["delay"] += 1
            self.sleep(world.random.choice((0.01, 0.01, 0.3, 2, 2, TTL, 3 * TTL)) * world.random.random())

    def _wake(self, thread):
        if self.dead:
            return
        if self.frozen_until > self.world.now:
            self.world.after(self.frozen_until - self.world.now + 1e-6, lambda: self._wake(thread))
        else:
            thread.switch()


class Bell:
    """Wakes the one thread that waits at it."""

    def __init__(self, process):
        self._process = process
        self._sleeper = []

    def wait(self, seconds=None):
        self._sleeper = sleeper = [getcurrent()]
        if seconds is not None:
            self._wake(sleeper, seconds)
        self._process.world._main.switch()

    def ring(self):
        if self._sleeper:
            self._wake(self._sleeper, 0)

    def _wake(self, sleeper, seconds):
        self._process.world.after(seconds, lambda: sleeper and self._process._wake(sleeper.pop()))


def hash_of(text):
    return sum(text.encode())  # hash() differs from run to run
