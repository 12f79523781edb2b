"""A private Slurm cluster on this host."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.needs import missing
from support.waiting import until, until_dead

TOOL = Path(__file__).parents[1] / "tools" / "slurm-sandbox"
FIRST_JOB, SECOND_JOB = "2", "3"  # on a new cluster, where `submit` uses up an id to ask when a job would start


class Sandbox:
    def __init__(self, *options, version="24.11"):
        """22.05 is the system's own."""
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        needed = ("slurmctld", "slurmd", "sbatch", "munged", "ss", *["mariadbd"] * ("--accounting" in options))
        if not all(shutil.which(name, path=path) for name in needed):
            missing("Slurm", "sudo apt-get install slurmctld slurmd slurm-client munge iproute2 mariadb-server")
        self._path = []
        if version != "22.05":
            if not (programs := Path(sys.prefix, f"slurm-{version}")).joinpath("done").exists():
                missing(f"Slurm {version}", f"tests/tools/unpack-slurm {programs}")
            options, self._path = (*options, "--programs", programs), [str(programs / "bin")]
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # pytest's own paths are too long for a socket
        self.folder.chmod(0o755)
        self.conf = str(self.folder / "etc" / "slurm.conf")
        started = subprocess.run(
            [TOOL, "up", self.folder, *options], env=self.variables, capture_output=True, text=True
        )
        if "must resolve to 127.0.0.1" in started.stderr:
            missing("A host name that resolves to 127.0.0.1", "an entry in /etc/hosts")
        assert started.returncode == 0, started.stderr

    @property
    def variables(self):
        """Those that lead a user's commands here."""
        return {"SLURM_CONF": self.conf, "PATH": os.pathsep.join([*self._path, os.environ["PATH"]])}

    def close(self):
        subprocess.run([TOOL, "down", self.folder], env=self.variables, check=True)
        shutil.rmtree(self.folder)

    def run(self, *command):
        environment = {
            "PATH": os.pathsep.join([*self._path, os.defpath, os.environ["PATH"]]),
            "SLURM_CONF": self.conf,
        }
        done = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def daemon(self, name):
        """`name` is slurmctld or a node's."""
        return psutil.Process(int((self.folder / "run" / f"{name}.pid").read_text()))

    def signal(self, daemon, number):
        process = self.daemon(daemon)
        process.send_signal(number)
        if number == signal.SIGKILL:
            until_dead([process])

    def stop(self, daemon):
        subprocess.run([TOOL, "stop", self.folder, daemon], check=True)

    def start(self, daemon):
        subprocess.run([TOOL, "start", self.folder, daemon], env=self.variables, check=True)
        if daemon == "slurmctld":
            ping = {"env": self.variables, "capture_output": True}
            until(lambda: b"is UP" in subprocess.run(["scontrol", "ping"], **ping).stdout, "the controller")

    def preempt(self, nodes):
        """Queue a short job that displaces whatever runs in the preemptable partitions."""
        return self.run(
            "sbatch", "--parsable", "-p", "high", "--exclusive", "-N", str(nodes), "-o", "/dev/null", "--wrap", "true"
        )

    def queue(self):
        """The state of each live job, by id."""
        return dict(line.split() for line in self.run("squeue", "-h", "-a", "-o", "%i %T").splitlines())

    def empty(self):
        if jobs := self.queue():
            self.run("scancel", *jobs)
        until(lambda: not self.queue(), "an empty queue")

    def job(self, job_id):
        """What `scontrol show job` says."""
        words = self.run("scontrol", "show", "job", "-o", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)
