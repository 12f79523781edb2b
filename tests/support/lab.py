"""One user's installation: a home, a project folder, and the command line."""

import hashlib
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import psutil
import typer.main

from orchestrator.cli.main import main
from orchestrator.sdk import connection
from support.commands import Command
from support.waiting import until

SCRIPTS = Path(__file__).parent / "scripts"
TRAINONCE = [sys.executable, "-P", "-m", "orchestrator.cli"]
# Two ranks, over a file store, because torchrun's own would listen on every interface.
TORCHRUN = (
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nproc_per_node=2 --rdzv-backend=c10d "
    "--rdzv-conf store_type=file --rdzv-endpoint=$PWD/rendezvous-$MASTER_PORT"
)

_command_of = cache(typer.main.get_command)  # building every verb takes longer than most commands do


@dataclass
class Said:
    status: int
    out: str
    err: str


class Lab:
    def __init__(self, folder, cluster):
        self.folder = folder
        self.cluster = cluster
        self.home = folder / "home"
        self.project = folder / "project"
        self.notes = folder / "notes"  # the training script's own
        self.file = self.project / "campaign.yaml"
        self.project.mkdir()
        self.notes.mkdir()

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def campaign(self, **keys):
        """Write the campaign file: by default, one arm `a` of the campaign `c`."""
        return self.write(
            self.file.name, json.dumps({"campaign": "c", "cluster": self.cluster, "arms": {"a": {}}, **keys})
        )

    def tally(self, total=20, pace=0.0, launcher="python3", options="", **keys):
        shutil.copy(SCRIPTS / "tally.py", self.project)
        command = f"{launcher} tally.py {{{{params.notes}}}} --total {total} --pace {pace} {options}"
        return self.campaign(command=command, params={"notes": str(self.notes)}, **keys)

    def plain(self, options="", checkpoints=(), **keys):
        """An arm of a script with no hook, described in full."""
        shutil.copy(SCRIPTS / "plain.py", self.project)
        described = {
            "command": f"python3 plain.py {self.notes} {{{{output}}}} {options}",
            "checkpoints": {"path": "{update}", "require": "done", **dict(checkpoints)},
            "watch": {"update": r"step (?P<update>[\d,]+) loss (?P<loss>\S+) lr (?P<lr>\S+)", "fail": "going on cold"},
        }
        return self.campaign(**{**described, **keys})

    def cli(self, *arguments, expect=0):
        """In this process, which saves a second of imports for each command."""
        out, err, status = io.StringIO(), io.StringIO(), 0
        os.environ["PYTEST_CURRENT_TEST"] = "any"  # or it would be a change of environment for an arm that tests share
        with (
            mock.patch.object(sys, "argv", ["trainonce", *map(str, arguments)]),
            mock.patch.object(typer.main, "get_command", _command_of),
            mock.patch.object(connection, "POLL_INTERVAL", 1.5),  # each look takes CPU time from the jobs
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as end:
                status = end.code or 0
        return checked(Said(status, out.getvalue(), err.getvalue()), expect)

    def process(self, *arguments, expect=0):
        done = subprocess.run([*TRAINONCE, *map(str, arguments)], capture_output=True, text=True, timeout=300)
        return checked(Said(done.returncode, done.stdout, done.stderr), expect)

    def json(self, *arguments, expect=0):
        return json.loads(self.cli(*arguments, "--json", expect=expect).out)

    def submit(self, *arguments, expect=0):
        return self.cli("submit", self.file, *arguments, expect=expect)

    def show(self, arm="a"):
        return self.json("show", arm)

    def wait(self, state="completed", arm="a"):
        self.cli("wait", arm, "--timeout", "5m", expect=None)
        shown = self.show(arm)
        assert shown["state"] == state, self.story(arm)
        return shown

    def story(self, arm="a"):
        commands = (["events"], ["logs", "--tail", "40"], ["logs", "--supervisor"])
        return "\n".join(self.cli(*command, arm, expect=None).out for command in commands)

    def allocations(self, arm="a"):
        return self.show(arm)["attempts"][-1]["allocations"]

    def outcomes(self, arm="a"):
        return [each["outcome"] for each in self.allocations(arm) if each["outcome"] not in (None, "unused")]

    def events(self, kind, arm="a"):
        return [event["message"] for event in self.json("events", arm) if event["kind"] == kind]

    def checkpoints(self, status="valid", arm="a"):
        return [each["update"] for each in self.show(arm)["checkpoints"] if each["status"] == status]

    def record(self, rank=0):
        path = self.notes / "record.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if rank in (None, entry["rank"])]

    def trained(self, rank=0):
        return [entry["update"] for entry in self.record(rank)]

    def plant(self, name, only=""):
        (self.notes / name).write_text(only)

    def lift(self, name):
        (self.notes / name).unlink()

    def reached(self, name):
        until((self.notes / f"reached-{name}").exists, f"the script to reach {name}")

    def assert_weights(self, updates, arm="a", ranks=1):
        """The final weights are those of an unbroken run."""
        weights = ""
        for update in range(1, updates + 1):
            weights = hashlib.sha256(f"{weights}{update}".encode()).hexdigest()
        output = Path(self.show(arm)["output"])
        assert [(output / f"final-{rank}").read_text() for rank in range(ranks)] == [weights] * ranks

    def await_training(self, beyond=0, other_than=()):
        """Return the newest entry of the record, once one has the update and is from none of those jobs."""

        def newest():
            return next((e for e in self.record()[-1:] if e["update"] > beyond and e["job"] not in other_than), None)

        return until(newest, "training", timeout=240)

    def end_soon(self, more, arm="a"):
        """The arm trains on meanwhile, and `amend` refuses an `until` that it has already saved past."""
        while (said := self.cli("amend", arm, "--set", f"until={self.show(arm)['update'] + more}", expect=None)).status:
            assert "has already saved update" in said.err, said.err
            more *= 2

    def finish(self, ranks=1):
        """End an endless arm soon, and check what must hold after any fault."""
        self.end_soon(30 + max(0, max(self.trained()) - self.show()["update"]))  # beyond what may be redone
        last = self.wait()["update"]
        self.assert_weights(last, ranks=ranks)
        assert [update["update"] for update in self.json("updates", "a")] == list(range(1, last + 1))
        turns = [job for job, _ in itertools.groupby(entry["job"] for entry in self.record(None))]
        assert len(turns) == len(set(turns)), f"two jobs trained at once: {turns}"
        return last

    def processes(self, allocation=1, arm="a"):
        """Those of one of the arm's jobs: its supervisor, the agents, and all that the agents started."""
        folder = Path(self.show(arm)["directory"], f"attempt-1/allocations/{allocation:04d}")
        found = {"orchestrator.job": [], "orchestrator.job.agent": []}
        for process in psutil.process_iter(["cwd", "cmdline"]):
            words = process.info["cmdline"] or []
            if process.info["cwd"] == str(folder) and words[1:2] == ["-P"]:
                found[next(filter(found.__contains__, words))].append(process)
        (supervisor,), agents = found.values()
        below = {child for agent in agents for child in agent.children(recursive=True)} - set(agents)
        return supervisor, agents, list(below)

    def service(self, port=0):
        """A real service. Yields its process, with `url` and the sign-in `link` added."""
        environment = {name: value for name, value in os.environ.items() if name != "TRAINONCE_URL"}
        return self._serving(Command("serve", "--port", port, env=environment))

    @contextmanager
    def _serving(self, server):
        with server:
            try:
                server.url, server.link = (server.stdout.readline().split()[-1] for _ in range(2))
                yield server
            finally:
                server.terminate()

    def clean_up(self):
        """Jobs outlive the commands that queued them, so a failed test would leave some behind."""
        elsewhere = any(map(os.environ.get, ("TRAINONCE_URL", "TRAINONCE_DATABASE_URL")))
        if not (elsewhere or Path(os.environ.get("TRAINONCE_HOME", self.home), "trainonce.db").exists()):
            return  # asking would make a database
        listed = self.cli("status", "--json", expect=None)
        active = [f"{arm['campaign']}/{arm['name']}" for arm in json.loads(listed.out or "[]") if arm["active"]]
        if active:
            self.cli("cancel", "--now", *active, expect=None)
            self.cli("wait", "--timeout", "30s", *active, expect=None)


def checked(said, expect):
    assert expect in (None, said.status), f"exit {said.status}, not {expect}:\n{said.out}\n{said.err}"
    assert "Traceback" not in said.err, said.err
    return said
