"""Real sbatch is the judge of how a header is read and of what a job gets."""

import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.waiting import until

from orchestrator.errors import SpecError
from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.header import read_header

SCRIPTS = sorted(path.name for path in (Path(__file__).parent / "scripts").iterdir())
GRANTED = (
    "NumNodes NumCPUs AllocTRES Partition Account QOS TimeLimit TimeMin Features OverSubscribe ExcNodeList Comment "
    "MailType"
)
PROGRAM = """
import json, os, sys
import trainonce

run = trainonce.attach()
for update in run.updates(2):
    if run.should_save():
        with run.saving() as folder:
            (folder / f"rank-{run.rank}").write_text("saved")
seen = {"arguments": sys.argv[1:], "folder": os.getcwd(), **os.environ}
(run.output / f"seen-{run.rank}.json").write_text(json.dumps(seen))
"""


def fields(text, names):
    # A job with no limit is given a year if it is the backfill scheduler that starts it.
    text = text.replace("TimeLimit=365-00:00:00", "TimeLimit=UNLIMITED")
    names, to_the_end = names.split(), ("Comment", "JobName")
    found = {name: re.search(rf"\b{name}=" + ("(.*)" if name in to_the_end else r"(\S*)"), text) for name in names}
    nodes = re.findall(r"CPU_IDs=\S+ (Mem=\d+) GRES=([^(\s]*)", text)
    return {name: each and each[1].strip() for name, each in found.items()} | {"each node": sorted(set(nodes))}


def granted(slurm, lab, *scripts):
    """What Slurm allocates to each script's header. A held job would show only the request."""
    logs = []
    for text in scripts:  # a login shell would find the system's scontrol
        lines = text.split("\n")
        header = "\n".join(lines[: next(n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))])
        path = lab.write("header.sh", f"{header}\n{shutil.which('scontrol')} show job --details $SLURM_JOB_ID\n")
        log = lab.folder / f"granted-{len(logs)}"
        job = slurm.run("sbatch", "--parsable", "--hold", "-o", log, "-e", log, "-D", "/", "--array=0", path)
        asked = slurm.job(job)
        slurm.run("scontrol", "release", job)
        until(lambda: not slurm.queue(), "the job to end")
        said = log.read_text()
        if asked["TimeMin"] != "N/A":  # then the limit that it gets depends on whether backfill happens to start it
            said = re.sub(r"TimeLimit=\S+", f"TimeLimit={asked['TimeLimit']}", said)
        logs.append(said)
    return logs


@pytest.fixture
def features(slurm):
    slurm.run("scontrol", "update", "NodeName=n1,n2", "AvailableFeatures=a100,h100", "ActiveFeatures=a100,h100")
    yield
    slurm.run("scontrol", "update", "NodeName=n1,n2", "ActiveFeatures=", "AvailableFeatures=")


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_import_is_granted_what_the_original_is(script, imported, lab, slurm, features):
    lab.write("train.py", "")
    lab.write("src/train.py", "")
    imported(script)
    ours = lab.json("submit", lab.file, "--dry-run")["arms"][0]["script"]

    original, converted = (fields(text, GRANTED) for text in granted(slurm, lab, Path("job.sh").read_text(), ours))

    assert all(original[name] for name in ("each node", "AllocTRES", "TimeLimit"))
    assert converted == original


def random_header(rng):
    def value():
        pieces = ["a", "b7", "$HOME", "~", "%j", "=", "#c", r"\#", r"\\", r"\"", '"d e"', "'f#g'", '"\'"', "'\\''"]
        return "v" + "".join(
            rng.choices([*pieces, '"', "\\ ", " stray"], [6] * len(pieces) + [1] * 3, k=rng.randrange(4))
        )

    def option():
        flags = ["-J", "-J ", "-HJ ", "--job-name=", "--job ", "--comment ", "--comm=", "--co="]
        return rng.choices(flags, [4] * 7 + [1])[0] + value()

    starts = ["#SBATCH "] * 8 + ["#SBATCH\t", "#SBATCH", "#SLURM ", " #SBATCH ", "##SBATCH ", "#sbatch ", "true "]
    lines = [
        rng.choice(starts) + " ".join(option() for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(1, 3))
    ]
    return "\n".join(["#!/bin/bash", "#SBATCH -J first --comment=first", "", *lines, "true", ""])


def test_random_headers_are_read_as_sbatch_reads_them(lab, slurm):
    rng, rejected = random.Random(7), 0
    for _ in range(150):
        text = random_header(rng)
        command = ["sbatch", "--parsable", "--hold", "-o", "/dev/null", lab.write("job.sh", text)]
        real = subprocess.run(command, capture_output=True, text=True, timeout=60)
        try:
            header = read_header(text, ImportFindings("job.sh"))
        except SpecError:
            assert real.returncode, text
            rejected += 1
            continue
        assert real.returncode == 0, text + real.stderr
        shown = fields(slurm.run("scontrol", "show", "job", real.stdout.strip()), "JobName Comment")
        ours = [header.value(name).rstrip() for name in ("job-name", "comment")]  # scontrol pads its lines
        assert [shown["JobName"], shown["Comment"]] == ours, text
    assert 10 < rejected < 100


def seen_by(lab, arm="main"):
    return [json.loads(path.read_text()) for path in sorted(Path(lab.wait(arm=arm)["output"]).glob("seen-*"))]


def test_tasks_become_ranks_and_a_staging_step_runs_once(imported, lab, slurm, monkeypatch):
    monkeypatch.setenv("NOTES", str(lab.notes))
    lab.write("train.py", PROGRAM)
    imported("staging.sh")
    lab.submit()

    ranks = seen_by(lab)

    assert [each["SLURM_PROCID"] for each in ranks] == ["0", "1", "2", "3"]
    assert {tuple(each["arguments"]) for each in ranks} == {
        ("--batch", "16", "--output_dir", lab.show("main")["output"])
    }
    assert len({each["MASTER_PORT"] for each in ranks} - {"29500"}) == 1
    assert sorted((lab.notes / "staged").read_text().split()) == ["n1", "n2"]


def test_a_script_that_requeued_itself_trains_in_its_folder(imported, lab, slurm):
    lab.write("src/train.py", PROGRAM)
    imported("requeue.sh")
    lab.submit()

    (seen,) = seen_by(lab)

    assert seen["arguments"] == ["--tag", "{{kept}}"]
    assert Path(seen["folder"]).name == "src"
    assert Path(seen["folder"]).is_relative_to(lab.project / "runs")


def test_a_sweep_becomes_arms(imported, lab, slurm):
    lab.write("train.py", PROGRAM)
    imported("sweep.sh")
    lab.submit()

    seen = [seen_by(lab, arm)[0]["arguments"] for arm in ("lr=0.1", "lr=0.3")]

    assert seen == [["--lr", "0.1", "--tag", "plain"], ["--lr", "0.3", "--tag", "plain"]]


def test_variables_of_the_setup_reach_a_command_in_a_container(imported, lab, slurm, monkeypatch):
    stand_in = lab.write("bin/singularity", '#!/bin/bash\nexport BOUND=$3 IMAGE_USED=$6\nshift 6\nexec "$@"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    lab.write("train.py", PROGRAM)
    imported("container-ranks.sh")
    lab.submit()

    seen = [(each["arguments"], each["BOUND"], each["IMAGE_USED"]) for each in seen_by(lab)]

    assert seen == [(["--tag", "contained"], str(lab.project / "runs"), "/images/torch.sif")] * 8
