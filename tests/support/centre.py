"""A computing centre on this one host: ordinary users, login hosts, and storage that each host mounts for itself.

Every mount caches attributes and missing names, and keeps its own locks. The test itself sees the storage as it is.
"""

import atexit
import ctypes
import io
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from support.commands import Command
from support.lab import Lab, Said, checked
from support.needs import missing
from support.sandbox import Sandbox
from support.waiting import until

ANN, BEN, THEIR_GROUP = 65534, 1, 100  # accounts that every Debian has
_MOUNT = """
echo "127.0.0.1 localhost $1 $(hostname)" >"$4.hosts" && mount --bind "$4.hosts" /etc/hosts || exit
case $1 in login*) hostname "$1" ;; esac
[ "$1" = login-blind ] && mount -t tmpfs none "$2" && touch "$4.ready" && exec sleep infinity
(until mountpoint -q "$2"; do sleep 0.02; done; touch "$4.ready") &
FAULTS=$4 LD_PRELOAD=$5 exec bindfs -f -o "nonempty,attr_timeout=$3,entry_timeout=$3,negative_timeout=$3" "$2" "$2"
"""


class Centre:
    def __init__(self, *options, nodes=2, cache=6, version="24.11"):
        if os.geteuid() or not (shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK)):
            missing("FUSE, or the right to mount it for other users,", "sudo apt-get install bindfs, and run as root")
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="centre-")))
        self.folder.chmod(0o755)
        self.storage = self.folder / "scratch"
        self.storage.mkdir()
        self._cache, self._hosts = cache, {}
        (stage := self.folder / "stage").mkdir()
        self._script = "umask 022\n" + "\n".join(shlex.join(map(str, each)) for each in for_all_to_see(stage)) + _MOUNT
        source = Path(__file__).with_name("faults.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", self.folder / "faults.so", source, "-ldl"], check=True)
        self.nodes = [f"n{number + 1}" for number in range(nodes)]
        entries = (word for node in self.nodes for word in ("--enter", f"{node}={self.host(node)}"))
        self.slurm = self._stack.enter_context(
            closing(Sandbox("--nodes", str(nodes), *entries, *options, version=version))
        )

    def close(self):
        self._stack.close()

    def host(self, name):
        """The process whose mounts are that host's. `login-blind` lacks the storage."""
        if name not in self._hosts:
            faults = self.folder / name
            arguments = [name, self.storage, str(self._cache), faults, self.folder / "faults.so"]
            self._hosts[name] = process = subprocess.Popen(
                ["unshare", "-mu", "sh", "-c", self._script, "sh", *arguments]
            )
            self._stack.callback(process.wait)
            self._stack.callback(process.kill)
            until(lambda: Path(f"{faults}.ready").exists() or process.poll() is not None, f"{name} to mount")
            assert process.poll() is None
        return self._hosts[name].pid

    @contextmanager
    def failing(self, number, kind="all", hosts=()):
        """By default on all nodes."""
        files = [self.folder / host for host in hosts or self.nodes]
        for file in files:
            file.write_text(f"{number} {kind}")
        try:
            yield
        finally:
            for file in files:
                file.unlink()

    def lab(self, name="ann", uid=ANN):
        return Member(self, name, uid)


class Member(Lab):
    """A user whose commands run on `host`. The script's notes are not on the storage, and never fail."""

    def __init__(self, centre, name, uid):
        (folder := centre.storage / name).mkdir()
        super().__init__(folder, "slurm")
        self.centre, self.uid, self.host = centre, uid, "login1"
        self.notes = centre.folder / f"notes-{name}"
        self.notes.mkdir()
        self.variables = {"TRAINONCE_HOME": str(self.home), "HOME": str(folder)}
        for path in (folder, self.project, self.notes):
            os.chown(path, self.uid, THEIR_GROUP)

    def start(self, *arguments, host=None):
        variables = {**os.environ, **self.centre.slurm.variables, **self.variables}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        return Command(*arguments, env=variables, first=partial(_log_in, self.centre.host(host or self.host), self.uid))

    def cli(self, *arguments, expect=0):
        status, said = self.start(*arguments).result()
        out, _, err = said.partition("\0")
        return checked(Said(status, out, err), expect)

    def service(self, port=0):
        return self._serving(self.start("serve", "--port", port, host="login1"))


def for_all_to_see(stage):
    """Commands that show Python and the checkout in a host's own mounts, if they lie in a folder such as /root."""
    closed = {}
    for needed in {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])}:
        if above := [each for each in needed.parents if not each.stat().st_mode & stat.S_IXOTH]:
            closed.setdefault(above[-1], []).append(needed)
    for folder, inside in closed.items():
        yield ["mount", "--rbind", folder, stage]
        yield ["mount", "-t", "tmpfs", "-o", "mode=755", "none", folder]
        for needed in sorted(inside):
            yield ["mount", "--rbind", "--mkdir", stage / needed.relative_to(folder), needed]
        yield ["umount", "--lazy", stage]


def _log_in(host, uid):
    """What is printed as an error follows the rest, after a NUL."""
    for kind in ("uts", "mnt"):
        with open(f"/proc/{host}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.setgroups([THEIR_GROUP])
    os.setgid(THEIR_GROUP)
    os.setuid(uid)
    os.umask(0o022)
    sys.stderr = errors = io.StringIO()

    def tell():
        print(f"\0{errors.getvalue()}", end="", flush=True)
        sys.stderr = sys.__stderr__

    atexit.register(tell)
