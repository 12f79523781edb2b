"""Clusters that a laptop reaches through real sshds on loopback. Each has an ordinary user with private storage.

The test's own process is the laptop. Its `ssh` has a configuration of its own, and every connection passes a `Relay`.
"""

import json
import os
import queue
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from support.centre import ANN, BEN, THEIR_GROUP, for_all_to_see
from support.needs import missing
from support.sandbox import Sandbox
from support.waiting import until

USERS = {"newton": ANN, "leo": BEN, "mars": 2}
SSHD = "/usr/sbin/sshd"
_LOGIN = """
mount --bind "$1/passwd" /etc/passwd && mount --bind "$1/shadow" /etc/shadow && mount --bind "$1/profile" /etc/profile
mkdir -p /run/sshd && touch "$1/ready" && exec sleep infinity
"""
_CANCEL_ALL = """
import trainonce
with trainonce.connect("local") as lab:
    if names := [arm.full_name for arm in lab.status() if arm.active and arm.state != "handed_off"]:
        lab.cancel(*names, now=True)
        lab.wait(*names, timeout=60)
"""


class Relay:
    """Listens on loopback, and starts an sshd for each connection. `delay` is the seconds that each way takes."""

    def __init__(self, command, delay=0.0):
        self.delay, self.connections, self.bytes_in, self.bytes_out = delay, 0, 0, 0
        self.mode = "up"  # or "down", which refuses, or "silent", which takes connections and passes nothing on
        self.cut_after = None  # bytes, either way, after which it cuts once
        self._command, self._open = command, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        while self._open:
            with suppress(OSError, IndexError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.mode == "down":
                    client.close()
                else:
                    threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        ours, theirs = socket.socketpair()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._open += [client, ours]
        self.connections += 1
        with client, ours, theirs, subprocess.Popen(self._command, stdin=theirs, stdout=theirs):
            theirs.close()
            back = threading.Thread(target=self._pass, args=(ours, client, "bytes_out"), daemon=True)
            back.start()
            self._pass(client, ours, "bytes_in")
            back.join()

    def _pass(self, source, target, counter):
        on_the_way = queue.SimpleQueue()

        def deliver():
            with suppress(OSError):
                while (item := on_the_way.get())[1]:
                    time.sleep(max(0, item[0] - time.monotonic()))
                    target.sendall(item[1])
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

        (postman := threading.Thread(target=deliver, daemon=True)).start()
        with suppress(OSError):
            while data := source.recv(1 << 20):
                setattr(self, counter, getattr(self, counter) + len(data))
                if self.cut_after is not None and self.bytes_in + self.bytes_out > self.cut_after:
                    self.cut_after = None
                    self.cut()
                elif self.mode != "silent":
                    on_the_way.put((time.monotonic() + self.delay, data))
        on_the_way.put((0, b""))
        postman.join()


class RemoteCluster:
    """`home` is the user's. With `installed`, a login shell there has this checkout's trainonce on its PATH."""

    def __init__(self, name, key, *, slurm=False, nodes=1, installed=True, delay=0.0, sshd=()):
        self.name, self.uid, self._stack = name, USERS[name], ExitStack()
        self.folder = folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{name}-")))
        folder.chmod(0o755)
        self.home, self.scratch = folder / "home", folder / "scratch"
        self.root = self.scratch / "runs"
        for each in (self.home, self.scratch):
            each.mkdir(0o700)
            os.chown(each, self.uid, THEIR_GROUP)
        kept = [line for line in Path("/etc/passwd").read_text().splitlines() if line.split(":")[2] != str(self.uid)]
        (folder / "passwd").write_text("\n".join([*kept, f"me:x:{self.uid}:{THEIR_GROUP}::{self.home}:/bin/bash\n"]))
        (folder / "shadow").write_text("me:*:19000::::::\n")
        (folder / "profile").touch()
        (stage := folder / "stage").mkdir()
        script = "\n".join(shlex.join(map(str, each)) for each in for_all_to_see(stage)) + _LOGIN
        host = subprocess.Popen(["unshare", "-m", "sh", "-ec", script, "sh", folder])
        self._stack.callback(host.wait)
        self._stack.callback(host.kill)
        until(lambda: (folder / "ready").exists() or host.poll() is not None, f"{name}'s mounts")
        assert host.poll() is None
        self._enter = ["nsenter", f"--mount=/proc/{host.pid}/ns/mnt"]
        entries = (word for number in range(nodes) for word in ("--enter", f"n{number + 1}={host.pid}"))
        self.slurm = slurm and self._stack.enter_context(closing(Sandbox("--nodes", str(nodes), *entries)))
        path = [*self.slurm._path] if slurm else []
        path += [*[str(Path(sys.executable).parent)] * installed, "/usr/bin", "/bin"]
        variables = {
            "PATH": os.pathsep.join(path),
            "SLURM_CONF": self.slurm.conf if slurm else str(folder / "shadow"),
            "SCRATCH": self.scratch,
            **{
                name: os.environ[name]
                for name in ("TRAINONCE_LEASE_TTL", "TRAINONCE_POLL_INTERVAL")
                if name in os.environ
            },
        }
        (folder / "profile").write_text("".join(f"export {k}={shlex.quote(str(v))}\n" for k, v in variables.items()))
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "host"], check=True)
        shutil.copy(f"{key}.pub", folder / "authorized")
        (folder / "authorized").chmod(0o644)
        usual = (f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/authorized", "StrictModes no", "UsePAM no")
        (folder / "sshd_config").write_text("\n".join([*sshd, *usual, "PasswordAuthentication no", ""]))
        self.relay = Relay([*self._enter, SSHD, "-i", "-f", folder / "sshd_config", "-E", folder / "sshd.log"], delay)
        self._stack.callback(self.relay.close)
        self._stack.callback(self._end_local_jobs)

    def close(self):
        self._stack.close()

    @property
    def entry(self):
        return {"ssh": self.name, "root": "$SCRATCH/runs", "scheduler": "slurm" if self.slurm else "local"}

    def write(self, path, text):
        """Below the home, unless the path is absolute."""
        self.run('mkdir -p "$(dirname "$1")" && cat >"$1"', self.home / path, input=text)
        return self.home / path

    def run(self, line, *arguments, input=None):
        """As its user, in a login shell, and not through sshd."""
        user = ["setpriv", f"--reuid={self.uid}", f"--regid={THEIR_GROUP}", "--clear-groups"]
        command = [*self._enter, *user, "bash", "-lc", f"cd; {line}", "bash", *map(str, arguments)]
        environment = {"HOME": str(self.home), "PATH": os.defpath, "USER": "me"}
        done = subprocess.run(command, env=environment, input=input or "", capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _end_local_jobs(self):
        if not self.slurm and (self.home / ".local/share/trainonce/local").exists():
            self.run('python3 -c "$1"', _CANCEL_ALL)


class Laptop:
    """Sets up the user's OpenSSH in `folder`. Put `bin` first on the PATH."""

    def __init__(self, folder, home):
        if os.geteuid() or not (os.path.exists(SSHD) and shutil.which("ssh")):
            missing(
                "sshd, or the right to start it for other users,",
                "sudo apt-get install openssh-server, and run as root",
            )
        self.folder, self.home, self.bin, self.key = folder, home, folder / "bin", folder / "key"
        self.clusters, self.config, self._stack = {}, folder / "config", ExitStack()
        self.bin.mkdir(parents=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        (self.bin / "ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {shlex.quote(str(self.config))} "$@"\n'
        )
        (self.bin / "ssh").chmod(0o755)
        self.configure()

    def close(self):
        self._stack.close()

    def start(self, name, **options):
        """It is in ssh's configuration and known hosts, and not yet in `clusters.yaml`."""
        self.clusters[name] = cluster = self._stack.enter_context(closing(RemoteCluster(name, self.key, **options)))
        with (self.folder / "known_hosts").open("a") as known:
            known.write(f"{name} {(cluster.folder / 'host.pub').read_text()}")
        self.configure()
        return cluster

    def configure(self, *lines):
        """`lines` come first, so they win. No name leads anywhere but to loopback."""
        hosts = (f"Host {name}\n Port {each.relay.port}\n HostKeyAlias {name}" for name, each in self.clusters.items())
        usual = (
            *("Host *", "HostName 127.0.0.1", "Port 1", "User me", f'IdentityFile "{self.key}"', "IdentitiesOnly yes"),
            *(
                "IdentityAgent none",
                f'UserKnownHostsFile "{self.folder}/known_hosts"',
                "GlobalKnownHostsFile /dev/null",
            ),
            "KexAlgorithms curve25519-sha256",
        )
        self.config.write_text("\n".join([*lines, *hosts, *usual, ""]))

    def register(self, **more):
        """Write `clusters.yaml`, with more keys by cluster."""
        self.home.mkdir(exist_ok=True)
        entries = {name: {**each.entry, **more.get(name, {})} for name, each in self.clusters.items()}
        (self.home / "clusters.yaml").write_text(json.dumps(entries))
