"""ZeRO-2 arms on real Slurm under random faults must end with the weights of unbroken runs. See `make soak`."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
from support import zero
from support.lab import Lab
from support.sandbox import Sandbox

ARMS = {"one-node": {"ranks": 2}, "two-nodes": {"nodes": 2}}


class Faults:
    """Each public method is one fault. It strikes a running allocation, and undoes what an administrator would."""

    def __init__(self, lab, slurm, services, chance):
        self._lab, self._slurm, self._services, self._chance = lab, slurm, services, chance
        self._service = services.enter_context(lab.service())

    def kill_a_rank(self, arm, job):
        ranks = [each for each in self._processes(arm, job)[2] if "trainer.json" in each.cmdline()[-1]]
        self._chance.choice(ranks).kill()

    def kill_the_supervisor(self, arm, job):
        self._processes(arm, job)[0].kill()

    def kill_an_agent(self, arm, job):
        self._chance.choice(self._processes(arm, job)[1]).kill()

    def freeze_the_job(self, arm, job):
        supervisor, agents, below = self._processes(arm, job)
        self._pause([supervisor, *agents, *below])

    def kill_slurmd(self, arm, job):
        node = self._chance.choice(self._slurm.run("scontrol", "show", "hostnames", job["nodes"]).split())
        self._slurm.signal(node, signal.SIGKILL)
        time.sleep(self._chance.uniform(10, 25))
        self._slurm.start(node)

    def kill_slurmctld(self, arm, job):
        self._slurm.signal("slurmctld", signal.SIGKILL)
        time.sleep(self._chance.uniform(0, 6))
        self._slurm.start("slurmctld")

    def freeze_slurmctld(self, arm, job):
        self._pause([self._slurm.daemon("slurmctld")])

    def kill_the_service(self, arm, job):
        self._service.kill()
        self._service = self._services.enter_context(self._lab.service())

    def preempt(self, arm, job):
        self._slurm.preempt(nodes=3)

    def cut_the_time_limit(self, arm, job):
        self._slurm.run("scontrol", "update", f"job={job['job_id']}", "EndTime=now")

    def scancel(self, arm, job):
        self._slurm.run("scancel", job["job_id"])

    def scancel_the_standby(self, arm, job):
        self._slurm.run("scancel", "--state=PENDING", self._lab.allocations(arm)[-1]["job_id"] or "0")

    def cancel(self, arm, job):
        self._lab.cli("cancel", arm, *self._chance.choice(([], ["--now"])))

    def damage_a_checkpoint(self, arm, job):
        valid = [each for each in self._lab.show(arm)["checkpoints"] if each["status"] == "valid"]
        shard = self._chance.choice(sorted(Path(valid[2:][-1]["path"]).glob("*/*.pt")))  # two others remain
        os.truncate(shard, shard.stat().st_size // 2)
        self.kill_a_rank(arm, job)

    def _processes(self, arm, job):
        return self._lab.processes(job["number"], arm)

    def _pause(self, processes):
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(self._chance.uniform(2, 10) if number == signal.SIGSTOP else 0)


def carry_on(lab, stops):
    """Resume what a cancel has stopped, as its user would. The only failure allowed is a job that Slurm lost."""
    for arm in lab.json("status"):
        if arm["state"] in ("cancelled", "failed"):
            assert arm["state"] == "cancelled" or "vanished from the queue" in arm["reason"], arm["reason"]
            stops[arm["state"]] += 1
            print(f"  resuming {arm['name']}: {arm['reason']}", flush=True)
            lab.cli("resume", arm["name"])


def storm(lab, faults, chance, wanted):
    names = [name for name in vars(Faults) if not name.startswith("_")]
    struck, stops, deck = Counter(), Counter(), []
    while struck.total() < wanted:
        deck = deck or chance.sample(names, len(names))
        time.sleep(chance.uniform(0.5, 3))
        carry_on(lab, stops)
        arm = chance.choice(list(ARMS))
        running = [each for each in lab.allocations(arm) if each["started_at"] and not each["outcome"]]
        if not running or not (running[-1]["first_update"] or chance.random() < 0.05):  # mostly, let it train first
            continue
        try:
            getattr(faults, deck[-1])(arm, running[-1])
        except (IndexError, ValueError, OSError, AssertionError, psutil.Error):
            deck.insert(0, deck.pop())  # its target had gone, or was not there yet, so it does not count
            continue
        struck[name := deck.pop()] += 1
        print(
            f"{struck.total():3}  {name} on {arm}, job {running[-1]['job_id']}, at {running[-1]['last_update']}",
            flush=True,
        )
    return struck, stops


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=56)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    began, chance, folder = time.monotonic(), random.Random(options.seed), Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Working in {folder}, which is kept if anything goes wrong.", flush=True)
    subprocess.run([sys.executable, "-c", "from trainer import cpu_adam; cpu_adam.load()"], check=True)
    with ExitStack() as stack:
        slurm = stack.enter_context(closing(Sandbox("--nodes", "3", "--set", "SlurmdTimeout=10")))
        for name in [name for name in os.environ if name.startswith(("TRAINONCE_", "SLURM_"))]:
            del os.environ[name]
        settings = {"HOME": str(folder / "home"), "LEASE_TTL": "6s", "POLL_INTERVAL": "3s"}
        os.environ.update({f"TRAINONCE_{name}": value for name, value in settings.items()}, SLURM_CONF=slurm.conf)
        lab = Lab(folder, "slurm")
        arms = {name: {"seed": seed, "resources": shape} for seed, (name, shape) in enumerate(ARMS.items())}
        lab.campaign(
            trainer=zero.trainer(lab, updates=10**6),
            resources={"partition": "low", "time": "3m"},
            checkpoints={"every": 40, "keep": 4},
            policy={"max_failures": options.faults},
            arms={**arms, **{f"{name}-unbroken": arm for name, arm in arms.items()}},
        )
        lab.submit(*ARMS)
        with ExitStack() as services:
            struck, stops = storm(lab, Faults(lab, slurm, services, chance), chance, options.faults)
        for name in ARMS:
            lab.end_soon(100, name)
        while any(arm["state"] != "completed" for arm in lab.json("status")):
            carry_on(lab, stops)
            time.sleep(1)
        for name in ARMS:
            reference = (f"until={lab.show(name)['update']}", "resources.time=10h", "checkpoints.every=1000000")
            lab.submit(f"{name}-unbroken", "--duplicate", "reference", *(f"--set={each}" for each in reference))
        lab.cli("wait", "c")
        print(f"\n{struck.total()} faults: {dict(struck)}\nresumed by hand: {dict(stops)}")
        for name in ARMS:
            assert lab.outcomes(f"{name}-unbroken") == ["finished"]
            zero.assert_same_run(lab, name, f"{name}-unbroken")
            redone = sum(each["redone"] for each in lab.allocations(name))
            fallbacks = len(lab.events("fell_back", name))
            print(f"{name}: {lab.show(name)['update']} updates, {redone} redone, {fallbacks} fallbacks,")
            print(f"  allocations {dict(Counter(lab.outcomes(name)))}; losses and weights equal the unbroken run's")
        left = slurm.run("squeue", "-h", "-a", "-o", "%j %i %T %r").splitlines()
        print(f"left in the queue: {left}")
        assert not [job for job in left if not job.startswith("wrap ")], "only the soak's own preemptors may be left"
    shutil.rmtree(folder)
    print(f"That took {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
