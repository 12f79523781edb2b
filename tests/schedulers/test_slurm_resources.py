"""A job gets what plain sbatch would give it, and its ranks get the whole job."""

import json
import re
import time
from pathlib import Path

from support.waiting import until

LOOK = 'echo "has $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"; echo "tasks $SLURM_NTASKS_PER_NODE $SLURM_CPUS_PER_TASK."'


def test_the_command_has_the_cpus_and_gpus_that_a_job_script_would(lab, own_slurm):
    slurm = own_slurm(DefCpuPerGPU=4)
    cases = {
        "default": ({"gpus": 2}, "--gres=gpu:2"),
        "exclusive": ({"gpus": 4, "cpus": 4, "sbatch": ["--exclusive"]}, "--gres=gpu:4 -c 4 --exclusive"),
        "by-task": ({"gpus": 4, "sbatch": ["--gpus-per-task=1"]}, "-N 1 -n 4 --gpus-per-task=1"),
        "by-job": ({"nodes": 2, "gpus": 2, "sbatch": ["--gpus=2"]}, "-N 2 --gpus-per-node=2"),
        "ranks": ({"ranks": 3}, "--ntasks-per-node=3"),
        "cpus": ({"gpus": 1, "cpus": 6}, "--gres=gpu:1 -c 6"),
    }
    arms = {name: {"seed": seed, "resources": resources} for seed, (name, (resources, _)) in enumerate(cases.items())}
    lab.campaign(command=LOOK, arms=arms)
    lab.submit()

    def has(text):
        cpus, gpus = re.search(r"has (\d+) (.*)", text).groups()
        return int(cpus), len(re.findall(r"\d+", gpus))

    for name, (_, options) in cases.items():
        out = lab.folder / f"{name}.out"
        slurm.run("sbatch", *options.split(), "-o", out, "--wrap", LOOK)
        plain = until(lambda out=out: out.exists() and out.read_text(), "the plain job")
        lab.wait(arm=name)
        assert has(lab.cli("logs", name).out) == has(plain), name
    assert lab.cli("logs", "default").out == "has 8 0,1\ntasks 1 .\n"
    assert lab.cli("logs", "exclusive").out == "has 16 0,1,2,3\ntasks 1 4.\n"


def test_a_suspension_is_no_hang_and_shortens_neither_its_job_nor_the_next(lab, slurm):
    lab.tally(total=10**6, pace=0.1, resources={"time": "16s"}, policy={"hang_after": "8s"})
    lab.submit()
    job = lab.await_training(beyond=3)["job"]

    slurm.run("scontrol", "suspend", job)
    woken = lab.record()[-1]["time"] + 14
    until(lambda: time.time() > woken, "a pause that is longer than hang_after, and nearly as long as the job")
    slurm.run("scontrol", "resume", job)

    lab.await_training(other_than=[job])
    last = max(each["time"] for each in lab.record() if each["job"] == job)
    outcome = json.loads(Path(lab.show()["directory"], "attempt-1/allocations/0001/outcome.json").read_text())
    assert (outcome["outcome"], last > woken + 3, outcome["update_seconds"] < 5) == ("time_limit", True, True)
    lab.finish()
    assert set(lab.outcomes()) == {"time_limit", "finished"}
