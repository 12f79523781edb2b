"""Shared storage on which writes are atomic and authoritative, and what other hosts wrote shows late."""

import errno
from collections import ChainMap
from dataclasses import dataclass, field

_READ = 0.1  # there are many reads, and faults around writes matter more


@dataclass
class Entry:
    record: dict | None  # None for a folder
    hosts: set = field(default_factory=set)  # that see it already
    visible_at: float = 0.0
    before: "Entry | None" = None  # what the others see until then


class Disk:
    def __init__(self, world, on_write):
        self.world = world
        self.entries = {}
        self.logs = {}  # by output folder: where the last script with no hook began, and its lines
        self.flaws = {}  # by path: what is wrong with the weights of a checkpoint
        self.purged = {}  # the entries that a purge has taken, by name
        self.failing_until = 0.0
        self.on_write = on_write

    def put(self, name, record, host):
        lag = self.world.weather.stale and self.world.weather.stale * self.world.random.random()
        self.entries[name] = Entry(record, {host}, self.world.now + lag, self.entries.get(name))

    def make_folder(self, path, host):
        name = str(path)
        while name and name not in self.entries:
            self.put(name, None, host)
            name = name.rpartition("/")[0]

    def seen(self, name, host):
        entry = self.entries.get(name)
        while entry is not None and entry.visible_at > self.world.now and host not in entry.hosts:
            self.world.faults["stale read"] += 1
            entry = entry.before
        return entry


class Mount:
    """The interface of trainonce.storage.Storage, for one process."""

    def __init__(self, disk, process, patient=True):
        self._disk = disk
        self._process = process
        self._host = process.host
        self._patient = patient

    def patiently(self, work):
        return work()

    def impatient(self):
        return Mount(self._disk, self._process, patient=False)

    def _step(self, weight=1.0):
        self._process.step(weight)
        while (left := self._disk.failing_until - self._disk.world.now) > 0:
            if not self._patient:
                raise OSError(errno.EIO, "Input/output error")
            self._process.sleep(left + self._disk.world.random.random())

    def create(self, path, record, outline=None):
        self._step()
        name = self._inside_a_folder(path)
        created = name not in self._disk.entries
        if created:
            self._write(name, dict(record))
        else:
            self._disk.entries[name].hosts.add(self._host)
        self._step()
        return created

    def replace(self, path, record, outline=None, private=False):
        self._step(_READ)
        self._disk.put(self._inside_a_folder(path), dict(record), self._host)
        self._step(_READ)

    def write_text(self, path, text):
        self._step()

    def read(self, path):
        self._step(_READ)
        entry = self._disk.seen(str(path), self._host)
        return None if entry is None else entry.record

    def exists(self, path):
        self._step(_READ)
        return self._disk.seen(str(path), self._host) is not None

    def names(self, folder):
        self._step(_READ)
        prefix = f"{folder}/"
        inside = (name for name in self._disk.entries if name.startswith(prefix) and "/" not in name[len(prefix) :])
        return [name[len(prefix) :] for name in inside if self._disk.seen(name, self._host)]

    def make_folder(self, path):
        self._step(_READ)
        self._disk.make_folder(path, self._host)

    def move(self, source, target):
        self._step()
        name = self._inside_a_folder(target)
        if str(source) not in self._disk.entries:
            raise FileNotFoundError(errno.ENOENT, "no such file", str(source))
        entries, prefix = self._disk.entries, f"{source}/"
        if any(each.startswith(f"{name}/") for each in entries):
            raise OSError(errno.ENOTEMPTY, "not empty", name)
        below = {each.removeprefix(prefix): entries.pop(each) for each in list(entries) if each.startswith(prefix)}
        self._write(name, entries.pop(str(source)).record)
        for each, entry in below.items():  # they show when their folder does
            entries[f"{name}/{each}"] = Entry(entry.record, {self._host}, entries[name].visible_at)
        self._step()

    def remove(self, path):
        self._step()
        prefix = f"{path}/"
        for name in [name for name in self._disk.entries if f"{name}/".startswith(prefix)]:
            del self._disk.entries[name]

    def _write(self, name, record):
        self._disk.put(name, record, self._host)
        was = self._disk.purged.pop(name, None)
        if was is None or was.record != record:
            self._disk.on_write(self._process, name, record, was)

    def _inside_a_folder(self, path):
        name = str(path)
        if name.rpartition("/")[0] not in self._disk.entries:
            raise FileNotFoundError(errno.ENOENT, "no such folder", name)
        return name


class Truth:
    """Storage as it is, for the checks."""

    def __init__(self, disk):
        self._entries = ChainMap(disk.entries, disk.purged)

    def read(self, path):
        entry = self._entries.get(str(path))
        return entry and entry.record
