"""ZeRO-2 arms under random faults must end, unaided, with the weights of unbroken runs. See `make soak`."""

import argparse
import errno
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
from support.centre import Centre

ARMS = {
    "one-node": {
        "ranks": 2,
        "queue_ahead": "90s",
        "alternatives": [{"partition": "scavenge"}, {"nodes": 2, "ranks": 1}],
    },
    "two-nodes": {"nodes": 2, "queue_ahead": "90s"},
}


class Faults:
    """Each public method is one fault. It strikes a running allocation, and undoes what an administrator would."""

    def __init__(self, lab, bad_prolog, services, chance):
        self._lab, self._slurm, self._services, self._chance = lab, lab.centre.slurm, services, chance
        self._bad_prolog = bad_prolog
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

    def scancel_the_standby(self, arm, job):
        self._slurm.run("scancel", "--state=PENDING", self._lab.allocations(arm)[-1]["job_id"] or "0")

    def scancel_a_racer(self, arm, job):
        waiting = [each["job_id"] for each in self._lab.allocations(arm) if not (each["started_at"] or each["outcome"])]
        self._slurm.run("scancel", "--state=PENDING", self._chance.choice(waiting[1:]) or "0")

    def bring_the_end_near(self, arm, job):
        """So that the standby is queued ahead, and the next fault may meet two jobs of the arm."""
        self._slurm.run("scontrol", "update", f"job={job['job_id']}", "EndTime=now+80")

    def fail_a_prolog(self, arm, job):
        self._bad_prolog.touch()
        self.kill_a_rank(arm, job)

    def drain_the_partition(self, arm, job):
        self._slurm.run("scontrol", "update", "partition=low", "state=drain")
        try:
            self.scancel_the_standby(arm, job)
            self.kill_a_rank(arm, job)
            time.sleep(self._chance.uniform(5, 20))
        finally:
            self._slurm.run("scontrol", "update", "partition=low", "state=up")

    def fail_the_storage(self, arm, job):
        with self._lab.centre.failing(errno.EIO):
            time.sleep(self._chance.uniform(2, 20))

    def go_stale(self, arm, job):
        with self._lab.centre.failing(errno.ESTALE, hosts=[self._chance.choice(self._lab.centre.nodes)]):
            time.sleep(2)

    def purge(self, arm, job):
        """Of the records of all but the last three jobs, the lease's, and the code that scripts import."""
        folder = Path(self._lab.show(arm)["directory"])
        old = [f"attempt-1/allocations/{number:04d}/*.json" for number in range(1, job["number"] - 2)]
        for pattern in (*old, "control/0*", "../../.trainonce/runtime/*/site/trainonce/hooks/**/*.py"):
            for path in folder.glob(pattern):
                path.unlink()
        for path in sorted(folder.glob("lease/??????"))[:-1]:
            path.unlink()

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


def look_after(lab):
    """An administrator mends the nodes. Nobody helps the arms."""
    for node in {*lab.centre.slurm.run("sinfo", "-h", "-N", "--states=drain", "-o", "%N").split()}:
        lab.centre.slurm.run("scontrol", "update", f"node={node}", "state=resume")
    arms = lab.json("status")
    assert not [arm for arm in arms if arm["state"] in ("cancelled", "failed")], arms
    return arms


def storm(lab, faults, chance, wanted):
    names = [name for name in vars(Faults) if not name.startswith("_")]
    struck, deck = Counter(), []
    while struck.total() < wanted:
        deck = deck or chance.sample(names, len(names))
        time.sleep(chance.uniform(0.5, 3))
        look_after(lab)
        arm = chance.choice(list(ARMS))
        running = [each for each in lab.allocations(arm) if each["started_at"] and not each["outcome"]]
        chance.shuffle(running)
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
    return struck


def keep(storage, folder):
    shutil.copytree(storage, folder / "kept", symlinks=True, ignore_dangling_symlinks=True)
    print(f"The storage is kept in {folder}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=57)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    began, chance, folder = time.monotonic(), random.Random(options.seed), Path(tempfile.mkdtemp(prefix="soak-"))
    for name in [name for name in os.environ if name.startswith(("TRAINONCE_", "SLURM_"))]:
        del os.environ[name]
    folder.chmod(0o755)
    os.environ.update(TRAINONCE_LEASE_TTL="6s", TRAINONCE_POLL_INTERVAL="3s", TORCH_EXTENSIONS_DIR=str(folder))
    subprocess.run([sys.executable, "-c", "from trainer import cpu_adam; cpu_adam.load()"], check=True, umask=0o022)
    (prolog := folder / "prolog").write_text(f"#!/bin/sh\n! /bin/rm {folder}/bad 2>/dev/null\n")
    prolog.chmod(0o755)
    with ExitStack() as stack:
        settings = ("--set", "SlurmdTimeout=10", "--set", f"Prolog={prolog}")
        centre = stack.enter_context(closing(Centre("--accounting", *settings, nodes=3)))
        stack.push(lambda error, *_: error and keep(centre.storage, folder))
        lab, slurm = centre.lab(), centre.slurm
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
            faults, lab.host = Faults(lab, folder / "bad", services, chance), "login2"  # the service is on login1
            struck = storm(lab, faults, chance, options.faults)
        (folder / "bad").unlink(missing_ok=True)
        for name in ARMS:
            lab.end_soon(100, name)
        while any(arm["state"] != "completed" for arm in look_after(lab)):
            time.sleep(1)
        for name in ARMS:
            reference = (f"until={lab.show(name)['update']}", "resources.time=10h", "checkpoints.every=1000000")
            reference += ("resources.alternatives=[]",)
            lab.submit(f"{name}-unbroken", "--duplicate", "reference", *(f"--set={each}" for each in reference))
        lab.cli("wait", "c")
        print(f"\n{struck.total()} faults: {dict(struck)}")
        for name in ARMS:
            assert lab.outcomes(f"{name}-unbroken") == ["finished"]
            zero.assert_same_run(lab, name, f"{name}-unbroken")
            redone = sum(each["redone"] for each in lab.allocations(name))
            fallbacks = len(lab.events("fell_back", name))
            print(f"{name}: {lab.show(name)['update']} updates, {redone} redone, {fallbacks} fallbacks,")
            ran = [each for each in lab.allocations(name) if each["outcome"] != "unused"]
            in_place = len(ran) - len({each["job_id"] for each in ran})
            relieved = sum(each["reason"].startswith("Made way") for each in ran)
            print(f"  {in_place} starts in place, {relieved} jobs that made way for an early successor,")
            print(f"  allocations {dict(Counter(lab.outcomes(name)))}; losses and weights equal the unbroken run's")
        left = slurm.run("squeue", "-h", "-a", "-o", "%j %i %T %r").splitlines()
        print(f"left in the queue: {left}")
        assert not [job for job in left if not job.startswith("wrap ")], "only the soak's own preemptors may be left"
    shutil.rmtree(folder)
    print(f"That took {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
