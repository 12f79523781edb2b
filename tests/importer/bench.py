"""Runs a job script as sbatch would, and its import as a chain's jobs would, against stand-ins for the programs.

The import goes through `init`, `submit` and the very scripts that the nodes are given. No scheduler takes part.
"""

import os
import re
import select
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ruamel.yaml import YAML

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.header import read_header
from orchestrator.importer.resources import read_shape
from orchestrator.job.start.launch import plan_launch
from orchestrator.model.history import Allocation
from orchestrator.model.records import Intent
from trainonce.hooks import HOOK_VARIABLE

STAND_INS = {
    "recorder": "python python3 torchrun accelerate deepspeed uv trainer",
    "srun": "srun",
    "container": "singularity apptainer shifter",
    "site": "date hostname nproc scontrol uuidgen shuf module conda sbatch scancel nvidia-smi",
}
TOOLS = (
    "bash sh env cat cp mv rm ln ls mkdir mktemp touch sed awk cut tr head tail grep seq expr wc sort tee sleep "
    "dirname basename realpath readlink timeout chmod id"
)
_FROM_OUTSIDE = 7_700_000


@dataclass(frozen=True)
class Call:
    """One start of a program."""

    folder: str
    words: list[str]
    found: list[str]  # for each word: missing, there, or a config's text
    environment: dict[str, str]

    @property
    def program(self):
        return Path(next((word for word in self.words if word.endswith(".py")), self.words[0])).name

    @property
    def task(self):
        return int(self.environment["SLURM_PROCID"])

    @property
    def flagged(self):
        """Each word under the flag that it is, or belongs to."""
        previous = ""
        for word, found in zip(self.words, self.found, strict=True):
            is_flag = re.match(r"--?[A-Za-z]|[\w.+]+=", word)
            yield word.partition("=")[0] if is_flag else previous or "argument", word, found
            previous = word if is_flag and "=" not in word else ""

    @property
    def arguments(self):
        return self.words[next((n for n, word in enumerate(self.words) if word.endswith(".py")), 0) + 1 :]


@dataclass(frozen=True)
class Arm:
    name: str
    original: list[Call]
    jobs: list[list[Call]]
    from_outside: set[tuple[str, str]]  # the variables that reach a program if sbatch is given them, and by which flag
    code: str
    copy: str  # of the code
    output: str

    def trained(self, job=0):
        """The calls that the arm's command made, and not its set-up."""
        return sorted((call for call in self.jobs[job] if HOOK_VARIABLE in call.environment), key=lambda c: c.task)


@dataclass(frozen=True)
class Trial:
    document: dict
    findings: list[dict]
    arms: list[Arm]

    def said(self, *kinds, line=None):
        found = (each for each in self.findings if each["kind"] in kinds and line in (None, each["line"]))
        return "\n".join(each["message"] for each in found)

    def arguments(self, job=0):
        return [arm.trained(job)[0].arguments for arm in self.arms]


class Bench:
    def __init__(self, lab, between_jobs=lambda output, work: None):
        self.between_jobs = between_jobs
        self.lab, self.tools, self.runs = lab, lab.folder / "bin", 0
        assert Path.home().is_relative_to(lab.folder), "the scripts must not run in a real home"
        self.tools.mkdir()
        for stand_in, names in STAND_INS.items():
            for name in names.split():
                (self.tools / name).symlink_to(Path(__file__).parent / "stand-ins" / stand_in)
        for name in TOOLS.split():
            (self.tools / name).symlink_to(shutil.which(name))
        Path.home().joinpath(".profile").write_text(f"PATH={self.tools}\n")  # a login shell would lose the stand-ins
        # Unset, it loses its magic, and each job can be given a number of its own.
        (lab.folder / "bash-env").write_text("unset RANDOM; RANDOM=$BENCH_RANDOM\n")

    def run(self, text, most=4):
        """From the current folder. Of a larger array, only the first and the last indices are run."""
        Path("job.sh").write_text(text)
        findings = self.lab.json("init", "--from-sbatch", "job.sh")["findings"]
        document = YAML(typ="safe").load(Path("campaign.yaml"))
        root = self.lab.folder / "far" / "away"
        names = (
            [
                each["name"]
                for each in self.lab.json("submit", "campaign.yaml", "--dry-run", "--set", f"root={root}")["arms"]
            ]
            if document.keys() & {"grid", "seeds"}
            else list(document["arms"])
        )
        names = names if len(names) <= most else [*names[: most - 1], names[-1]]
        (runtime := self.lab.folder.parent / "runtime").mkdir(exist_ok=True)  # one copy of our code for all trials
        (root / ".trainonce").mkdir(parents=True)
        (root / ".trainonce" / "runtime").symlink_to(runtime)
        self.lab.cli("submit", "campaign.yaml", *names, "--hold", "--set", f"root={root}")
        arms = [self._run_arm(text, root / document["campaign"] / name) for name in names]
        return Trial(document, findings, arms)

    def _run_arm(self, text, directory):
        history = ArmDirectory(directory).history()
        spec, index = history.spec, directory.name.removeprefix("task-")
        intent = Intent(token="t", name="n", time=0, resources=spec.resources)
        history = replace(history, allocations=(Allocation(1, intent), Allocation(2, intent)))
        attempt, jobs = ArmDirectory(directory).paths.attempt(1), [self._job(history, 1)]
        self.between_jobs(attempt.output, attempt.work(spec.code_digest))
        jobs.append(self._job(history, 2))

        given = self._job_variables(1, spec.resources.nodes) | _header_variables(text, index)
        if "SLURM_ARRAY_TASK_ID" in spec.exports and not index.isdecimal():  # of a grid: the index that has its values
            values = {*spec.grid.values(), *([str(spec.seed)] if directory.name.endswith(f"-s{spec.seed}") else [])}
            tries = (given | {"SLURM_ARRAY_TASK_ID": str(n)} for n in range(int(given["SLURM_ARRAY_TASK_MAX"]) + 1))
            given = next(
                each
                for each in tries
                if values
                <= {part for call in self._original(text, each) for word in call.words for part in word.split("=")}
            )
        unset = sorted(set(re.findall(r"\$\{?([A-Za-z]\w*)", text)) - {*given, "RANDOM", "PWD", "IFS", "HOSTNAME"})
        marks = {name: str(_FROM_OUTSIDE + n) for n, name in enumerate(unset) if not name.startswith(("SLURM", "BASH"))}
        original, marked = self._original(text, given), self._original(text, given | marks) if marks else []
        words = [(flag, word) for call in marked for flag, word, _ in call.flagged]
        from_outside = {(name, flag) for name, mark in marks.items() for flag, word in words if mark in word}
        copy = str(attempt.work(spec.code_digest))
        return Arm(directory.name, original, jobs, from_outside, spec.code, copy, str(attempt.output))

    def _original(self, text, variables):
        script = self.lab.folder / "spool" / "slurm_script"
        script.parent.mkdir(exist_ok=True)
        script.write_text(text)
        header = read_header(text, ImportFindings("job.sh"))
        options = ["-e"] if re.match(r"#!.* -e", text) else []
        return self._record([([*options, script], variables)], header.value("chdir"))

    def _job(self, history, number):
        resources = history.spec.resources
        folder = ArmDirectory(history.spec.directory).allocation(number).folder
        folder.mkdir(parents=True, exist_ok=True)
        shells = []
        for node, plan in enumerate(plan_launch(history, number, None, "node0").nodes):
            Path(plan.script_path).write_text(plan.script)
            place = dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID"), str(node)) | {"SLURMD_NODENAME": f"node{node}"}
            step = dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(resources.nodes))
            step |= {"SLURM_NTASKS_PER_NODE": "1", "SLURM_SUBMIT_DIR": str(folder)}
            step |= {"SLURM_CPUS_PER_TASK": str(resources.cpus)} if resources.cpus else {}
            step |= {"SLURM_GPUS_ON_NODE": str(resources.gpus), "SLURM_JOB_NAME": "ours"}
            logs = ["2"] * len(plan.logs)  # descriptors
            shells.append(([plan.script_path, *logs], self._job_variables(number, resources.nodes) | place | step))
        return self._record(shells, folder)

    def _job_variables(self, number, nodes):
        scratch = self.lab.folder / f"TMPDIR-{number}"
        scratch.mkdir(exist_ok=True)
        return {
            "PATH": str(self.tools),
            "HOME": os.environ["HOME"],
            "USER": "me",
            "LD_LIBRARY_PATH": "/host/lib",
            "BASH_ENV": str(self.lab.folder / "bash-env"),
            "BENCH_NOW": str(1_700_000_000 + 40_000_000 * number),
            "BENCH_RANDOM": f"1{number}357",
            **dict.fromkeys(("TMPDIR", "SLURM_TMPDIR", "LOCAL_SCRATCH"), str(scratch)),
            **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), f"4{number}246"),
            **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes)),
            **dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), f"node[0-{nodes - 1}]"),
            **dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"), "0"),
            "SLURMD_NODENAME": "node0",
        }

    def _record(self, shells, folder):
        self.runs += 1
        records = self.lab.folder / f"records-{self.runs}"
        records.mkdir()
        with (records / "log").open("w") as log, ExitStack() as stack:
            streams, running = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}, []
            for command, variables in shells:
                # As a node's agent does: it hears the script on descriptor 8, and lets the command start on 9.
                shell = ["bash", "-c", 'exec bash "$@" 8>&1 9<&0 >&2 </dev/null', "-", *command]
                environment = {**variables, "BENCH_RECORDS": str(records)}
                running.append(stack.enter_context(subprocess.Popen(shell, env=environment, cwd=folder, **streams)))
                stack.callback(running[-1].kill)
            ready = [each for each in running if select.select([each.stdout], [], [], 60)[0] and each.stdout.readline()]
            for process in ready:  # none starts before the set-up has ended on all
                process.stdin.write(b"go\n")
            for process in running:
                process.wait(60)
        return [_read(path) for path in sorted(records.glob("*-*"))]


def _header_variables(text, index):
    """What sbatch sets from the header. Real sbatch judges how that is read, in another test."""
    findings = ImportFindings("job.sh")
    header = read_header(text, findings)
    shape = read_shape(header, findings)
    variables = {
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_JOB_NAME": header.value("job-name") or "job.sh",
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(shape.nodes * shape.tasks)),
        "SLURM_NTASKS_PER_NODE": str(shape.tasks),
        "SLURM_GPUS_ON_NODE": str(shape.gpus),
    }
    for name in ("cpus-per-task", "gpus", "gpus-per-node", "gpus-per-task"):
        variables |= {f"SLURM_{name.upper().replace('-', '_')}": header.value(name)} if header.value(name) else {}
    if array := header.value("array"):
        parts = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", array.partition("%")[0])
        indices = [n for first, last, step in parts for n in range(int(first), int(last or first) + 1, int(step or 1))]
        facts = {"ID": index if index.isdecimal() else indices[0], "COUNT": len(indices), "MAX": max(indices)}
        variables |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}
        variables["SLURM_ARRAY_JOB_ID"] = "41246"
    return variables | dict(each.split("=", 1) for each in (header.value("export") or "").split(",") if "=" in each)


def _read(path):
    folder, count, *fields = path.read_text().split("\0")[:-1]
    pairs, environment = fields[: 2 * int(count)], fields[2 * int(count) :]
    return Call(folder, pairs[::2], pairs[1::2], dict(each.split("=", 1) for each in environment))
