"""Writes the arm directories of long runs that never took place, for the dashboard's tests and its benchmark.

The records are the real formats, and the real indexer reads them. They belong to another user, so nothing is queued.
"""

import json
import math
import random
import re
import time
import uuid
from dataclasses import dataclass

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.armdir.runtime import installed_runtime
from orchestrator.model.arm import ArmSpec
from orchestrator.model.reasons import Reason
from orchestrator.model.records import (
    ArmRecord,
    Due,
    Ending,
    Evaluated,
    FailRequest,
    Intent,
    Saved,
    Site,
    Start,
    Submission,
)
from trainonce.storage import Storage

SITE = Site(python="python3", lease_ttl=10**6, host="elsewhere", uid=4242, spool="/nowhere")


@dataclass
class Job:
    last: int  # the update that it reaches
    outcome: str | None = "time_limit"  # None: it is running
    saved: int | None = None  # by default, its last update
    waited: float = 1800.0
    reason: str | None = None
    log: tuple = ()
    fatal: bool = False


class _Unsynced(Storage):
    def create(self, path, record, outline=None):
        path.write_text(json.dumps({"format": 1, **record}))
        return True


def write_arm(root, campaign, name, jobs=(), until=10_000, pace=20.0, every=500, ended=0.0, metrics=None, **keys):
    """`ended` is how many seconds ago its last job stopped. With no jobs, it is held."""
    keys = {
        "resources": {"gpus": 4, "nodes": 2, "time": "24h"},
        "command": "torchrun train.py --output_dir {{output}}",
        **keys,
    }
    science = {"name": [campaign, re.sub("-s[0-9]+$", "", name)], "seed": keys.get("seed", 0)}
    identity = {"campaign": campaign, "name": name, "science": science}
    spec = ArmSpec.model_validate({**identity, "cluster": "slurm", "root": str(root), "until": until, **keys})
    starts = [spec.branch.update if spec.branch else 0, *(job.last if job.saved is None else job.saved for job in jobs)]
    lengths = [job.waited + _START + (job.last - start) * pace + _END for job, start in zip(jobs, starts, strict=False)]
    clock = time.time() - ended - sum(lengths) + (_END if jobs and jobs[-1].outcome is None else 0)
    directory = ArmDirectory(spec.directory, _Unsynced())
    ids = {"id": str(uuid.uuid4()), "campaign_id": str(uuid.uuid5(uuid.NAMESPACE_OID, campaign))}
    directory.bind(ArmRecord(**ids, time=clock, by="me", held=not jobs, site=SITE, spec=spec))
    curve, kept = metrics or _curve(name, until), []
    for number, (job, start, length) in enumerate(zip(jobs, starts, lengths, strict=False), 1):
        job_id = str(4_000_000 + random.Random(f"{name}{number}").randrange(10**6))
        directory.intend(number, Intent(token=uuid.uuid4().hex, name=name, time=clock, resources=spec.resources))
        directory.record_submission(number, Submission(job_id=job_id))
        if job.last == start and job.outcome is None:
            break  # still in the queue
        directory.start(
            number, Start(time=clock + job.waited, job_id=job_id, nodes=f"gpu[{number * 7:03d}-{number * 7 + 1:03d}]")
        )
        paths, saved = directory.allocation(number), starts[number]
        with paths.journal.open("w") as journal:
            for entry in _entries(spec, start, job, saved, clock + job.waited + _START, pace, every, curve, kept):
                journal.write(json.dumps({"format": 1, **entry}) + "\n")
        shown = range(max(start + 1, job.last - 500), job.last + 1)
        paths.log(0).write_text(
            "".join(f"{{'step': {n}, 'loss': {curve(n).get('loss')}}}\n" for n in shown) + "\n".join(job.log)
        )
        clock += length
        if job.outcome:
            reason = job.reason or (
                f"Finished at update {saved}." if job.outcome == "finished" else f"Saved update {saved} and stopped."
            )
            facts = {"sealed": saved or None, "until": until, "log": job.log, "fatal": job.fatal}
            directory.end(number, Ending(outcome=job.outcome, reason=reason, time=clock, **facts))
        if job.fatal:
            directory.append(directory.history(), FailRequest(time=clock, by="trainonce", reason=job.reason))
    return directory


_START, _END = 240.0, 30.0


def _entries(spec, start, job, saved, began, pace, every, curve, kept):
    def checkpoint(update):
        return {
            "update": update,
            "path": f"{spec.directory}/attempt-1/output/checkpoint-{update}",
            "size": 56_000_000_000,
        }

    resumed = {"kind": "resumed", "message": f"Resuming from checkpoint-{start}.", **checkpoint(start)}
    yield {"time": began - 60, **(resumed if start else {"kind": "fresh", "message": "Starting from update 1."})}
    terms = {"science": spec.digest, "world_size": 8, "accumulation": 4, "batch": 2, "precision": "bf16"}
    yield {"kind": "training", "time": began, "total": spec.until, "contract": terms, "hooked": True}
    for update in range(start + 1, job.last + 1):
        now = began + (update - start) * pace
        yield {"kind": "update", "time": now, "update": update, "metrics": curve(update)}
        if start and update == start + 5:
            passed = f"Boundary check passed: update {start + 1} followed checkpoint {start}."
            yield {"kind": "boundary", "time": now, "message": passed}
        if update <= saved and (update % every == 0 or (update == saved and job.outcome)):
            seconds = min(pace * 0.9, _END)
            said = f"Saved update {update} in {seconds:.1f} s."
            yield {"kind": "saved", "time": now + seconds, "seconds": seconds, "message": said, **checkpoint(update)}
            kept.append(update)
            if kept[2:]:
                yield {"kind": "pruned", "time": now + seconds, "update": kept.pop(0)}


def _curve(name, until):
    noise = random.Random(name)
    floor, warm = noise.uniform(1.7, 2.5), max(1, until // 30)

    def metrics(update):
        loss = (
            floor + 5 * (1 + 150 * update / until) ** -0.6 + noise.gauss(0, 0.035) + (noise.random() < 2 / until) * 1.2
        )
        rate = 3e-4 * min(update / warm, 0.55 + 0.45 * math.cos(math.pi * max(0, update - warm) / (until - warm or 1)))
        return {"loss": round(loss, 4), "lr": rate, "grad_norm": round(abs(noise.gauss(0.6, 0.1)), 3)}

    return metrics


def write_lab(root):
    """A morning in a small lab: arms in every state, long names, and some failures."""
    lost = Job(7300, "node_failure", saved=6500, reason="The job lost a node.", waited=9000)
    for n, (recent, bank) in enumerate([(9, 0), (5, 4), (3, 6), (1, 8)], 1):
        jobs = [Job(4200), lost, Job(10_000, "finished") if n == 1 else Job(9600 - 600 * n, None, waited=4000)]
        params = {"recent": recent, "bank": bank, "model": {"size": "4B"}}
        write_arm(
            root,
            "episodic-memory",
            f"M{n}-s429",
            jobs,
            params=params,
            seed=429,
            env={"HF_TOKEN": "hf_abcdefghij", "WANDB_MODE": "offline"},
        )
    memory = "A GPU ran out of memory. Update 2000 is saved. "
    memory += "Ask for a larger one with `amend --set resources.gpu_type=TYPE`."
    trace = (
        '  File "train.py", line 212, in step',
        "    loss.backward()",
        "torch.OutOfMemoryError: CUDA out of memory.",
    )
    rate = "After the resume the learning rate went from 3.12e-05 at update 4200 to 2.89e-04 at update 4201."
    long = "context-128k-with-ring-attention-and-a-document-mask-on-the-deduplicated-mixture-second-try"
    write_arm(
        root, "long-context", long, [Job(2310, "out_of_memory", 2000, reason=memory, log=trace, fatal=True)], ended=9000
    )
    write_arm(
        root,
        "long-context",
        "context-32k",
        [Job(4200), Job(4201, "refused", 4200, reason=rate, fatal=True)],
        ended=2000,
    )
    write_arm(root, "long-context", "context-8k", [Job(4200), Job(4200, None)])
    for n in range(36):
        params = {"lr": [1e-4, 3e-4, 1e-3][n % 3], "optimizer": ["adamw", "muon"][n // 3 % 2]}
        jobs = [Job(600, "finished", waited=60)] if n < 30 else []
        sweep = "optimizer-sweep-on-the-small-model-before-the-spring-deadline"
        write_arm(
            root,
            sweep,
            f"{params['optimizer']}-{params['lr']}-s{n // 6}",
            jobs,
            600,
            5.0,
            ended=90_000 + n,
            params=params,
            seed=n // 6,
        )


def write_sweep(root, campaign="sweep", until=2000, pace=6.0):
    """Three rates, three seeds, and a cooldown. 3e-4 is best by `eval_loss`, and 1e-3 by `loss`."""
    for place, (rate, floor, held_out) in enumerate([("1e-4", 2.3, 2.42), ("3e-4", 2.0, 2.1), ("1e-3", 1.8, 2.3)]):
        for seed in (1, 2, 3):
            name, params = f"lr={rate}-s{seed}", {"lr": float(rate), "optimizer": "lion" if place else "adamw"}
            curve = falling(name, until, floor + seed / 30, held_out + seed / 50)
            keys = {"params": params, "seed": seed, "policy": {"max_gpu_hours": 40}, "evaluate": "python eval.py"}
            jobs = [Job(until // 2), Job(until, "finished")]
            directory = write_arm(root, campaign, name, jobs, until, pace, until // 4, 20_000, curve, **keys)
            write_evaluations(directory, {n: {"accuracy": 1 / curve(n)["eval_loss"]} for n in (until // 2, until)})
    parent = {"named": "lr=3e-4-s1", "parent": f"{campaign}/lr=3e-4-s1", "directory": f"{root}/{campaign}/lr=3e-4-s1"}
    keys = {"params": {"lr": 3e-4, "optimizer": "lion"}, "seed": 1, "branch": {**parent, "update": until // 2}}
    end, trunk = until * 3 // 4, falling("cooldown", until, 2.03, 2.32)

    def cooling(n):
        return {**trunk(n), "loss": round(trunk(n)["loss"] - 1.6 * (n / until - 0.5), 4)}

    write_arm(root, campaign, "cooldown", [Job(end, "finished")], end, pace, until // 4, 100, cooling, **keys)


def falling(name, until, floor, held_out):
    def metrics(update):
        above = 5 * (1 + 150 * update / until) ** -0.6 - 5 * 151**-0.6
        loss = round(floor + above + random.Random(f"{name}{update}").gauss(0, 0.03), 4)
        return {"loss": loss, **({} if update % (until // 8) else {"eval_loss": round(held_out + above, 4)})}

    return metrics


def write_evaluations(directory, results):
    for number, (update, metrics) in enumerate(results.items(), 1):
        evaluation, now = EvaluationDirectory(directory, number), directory.history().arm.time
        evaluation.begin(Due(checkpoint=Saved(update=update, path="", seal=str(update)), time=now, requests=0))
        evaluation.conclude(Evaluated(metrics=metrics, time=now, job_id=str(5_000_000 + number), gpu_seconds=60.0))


def write_race(root, campaign="race", name="a"):
    """Three shapes, an hour ago and since. Times are seconds after the submit, and allocations are numbered.

    1 to 3 race: 3 is the winner, and runs out of memory. 4 and 5 race: 5 wins, and 4 starts too and stands aside.
    6 and 7 are standbys. 5 crashes, and goes on in place as 8. 6 is let wait ahead, starts, and goes on as 9,
    when the function that is returned is called.
    """
    resources = {"gpus": 4, "time": "30m", "alternatives": [{"partition": "h100"}, {"gpu_type": "v100", "time": "1h"}]}
    identity = {"campaign": campaign, "name": name, "science": {"name": [campaign, name]}, "root": str(root)}
    spec = ArmSpec.model_validate(
        {**identity, "cluster": "slurm", "command": "a", "until": 900, "resources": resources}
    )
    directory, zero, kept = ArmDirectory(spec.directory, _Unsynced()), time.time() - 3600, []
    ids = {"id": str(uuid.uuid4()), "campaign_id": str(uuid.uuid5(uuid.NAMESPACE_OID, campaign))}
    directory.bind(ArmRecord(**ids, time=zero, by="me", site=SITE, spec=spec, runtime=installed_runtime()))

    def queue(number, shape, at, job=None, **fields):
        fields |= {"resources": spec.resources.shapes[shape], "shape": shape, "in_place": job is not None}
        fields["runtime"] = installed_runtime()
        directory.intend(number, Intent(token=f"{name}{number}", name=f"a{job or number}", time=zero + at, **fields))
        directory.record_submission(number, Submission(job_id=str(100 + (job or number))))

    def start(number, at, **fields):
        directory.start(number, Start(time=zero + at, nodes="gpu1", **fields))

    def train(number, at, first, last, saved, pace):
        paths, job = directory.allocation(number), Job(last, None)
        entries = _entries(spec, first, job, saved, zero + at, pace, 50, _curve(name, 900), kept)
        paths.journal.write_text("".join(json.dumps({"format": 1, **entry}) + "\n" for entry in entries))
        paths.log(0).write_text(f"from {first} to {last}\n")

    def end(number, at, outcome, code=None, job=None, **fields):
        reason = fields.pop("reason", None) or code.words(job=job)
        ending = Ending(outcome=outcome, code=code, reason=reason, time=zero + at, **fields)
        if directory.history().allocations[number - 1].pending:
            directory.start(number, Start(time=zero + at, withdrawn=ending))
        directory.end(number, ending)

    for number in (1, 2, 3):
        queue(number, number - 1, 0)
    start(3, 100)
    end(1, 101, "unused", Reason.LOST_THE_RACE, 103)
    end(2, 101, "unused", Reason.LOST_THE_RACE, 103)
    train(3, 110, 0, 0, 0, 1.0)
    end(3, 120, "out_of_memory", Reason.GPU_MEMORY, reason="A GPU ran out of memory.", fatal=True)
    queue(4, 0, 120)
    queue(5, 1, 120)
    start(5, 1120)
    start(4, 1121)
    end(4, 1123, "unused", Reason.LOST_THE_RACE, 105)
    queue(6, 0, 1122, behind=("105",))
    queue(7, 1, 1122, behind=("105",))
    train(5, 1130, 0, 220, 200, 2.0)
    end(5, 1572, "crashed", reason="The command exited with status 1.", sealed=200)
    queue(8, 1, 1572, job=5)
    start(8, 1573)
    train(8, 1580, 200, 700, 700, 2.0)

    def hand_over():
        start(6, 2590, ahead_since=zero + 2090)
        end(7, 2591, "unused", Reason.LOST_THE_RACE, 106)
        end(8, 2600, "time_limit", reason="Saved update 700 and stopped.", sealed=700)
        end(6, 2601, "unused", Reason.RENUMBERED)
        queue(9, 0, 2601, job=6)
        start(9, 2601)
        train(9, 2611, 700, 895, 850, 5.0)

    return hand_over


def write_trouble(root, campaign="trouble"):
    """Arms that are amiss, though none of them has failed."""
    write_arm(root, campaign, "silent", [Job(299, None)], 300, pace=0.9, every=100, ended=780)
    crash = Job(136, "crashed", 100, reason="The command exited with status 1.", log=("RuntimeError: boom",))
    write_arm(root, campaign, "retrying", [crash, Job(110, None)], 300, every=100)
    directory = write_arm(root, campaign, "exported", [Job(300, "finished")], 300, every=100, after="python export.py")
    now, resources = time.time(), directory.history().spec.resources
    directory.intend(2, Intent(token=uuid.uuid4().hex, name="after", time=now, resources=resources, purpose="after"))
    directory.start(2, Start(time=now, job_id="77", nodes="cpu1"))
    directory.end(2, Ending(outcome="crashed", reason="Its `after` command exited with status 3.", time=now))


def load(lab):
    """Index all that was written under the lab's `runs` folder."""
    lab.cli("reindex", lab.folder / "runs")
    lab.clean_up = lambda: None  # no job is behind these arms, so none would ever answer a cancel
