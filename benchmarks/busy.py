"""Time to result on a busy cluster: from the submit to the last update.

All arms wait in one queue, side by side. Each round has one arm of every kind, and its arms crash at the same updates.
"""

import itertools
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median, quantiles
from typing import NamedTuple

from support.sandbox import Sandbox

from benchmarks.chains import SAVE_EVERY, Chain
from benchmarks.common import Row, read_lines
from benchmarks.crowd import Job, accounts, crowded

UPDATES, MINUTES = 400, 2
WARM_UP, APART = 40.0, 2.0
PEERS_MARGIN = "3"  # seconds. Slurm's own warning can come 30 s early, which would cost them a quarter of a job.
OURS, NEVER, RETRYING, PEERS = "trainonce", "`queue_ahead: never`", "a chain that retries", ("submitit", "sbatch chain")
WAYS: dict[str, Callable[[Chain], None]] = {
    OURS: Chain.by_trainonce,
    "submitit": lambda run: run.by_submitit(warning=0),
    "sbatch chain": Chain.by_sbatch,
    NEVER: lambda run: run.by_trainonce(queue_ahead="never"),
    RETRYING: lambda run: run.by_sbatch(retry=True),
}
KINDS = [(way, crashes) for crashes in (False, True) for way in WAYS if crashes or way != RETRYING]


class Result(NamedTuple):
    seconds: float
    redone: int
    gaps: list[float]  # without training, between two jobs, the first of which did not crash
    restarts: list[float]  # from each crash to the command's next start
    jobs: list[Job]

    @property
    def allocated(self) -> int:
        return sum(job.end - job.start for job in self.jobs)


def _crash_points(turn: int) -> list[int]:
    """One in each half of the run, with a save between them."""
    draw, half = random.Random(turn), UPDATES // 2
    return [draw.randint(SAVE_EVERY, half - SAVE_EVERY), draw.randint(half + SAVE_EVERY, UPDATES)]


def _train(folder: Path, slurm: Sandbox, way: str, crashes: list[int], delay: float) -> float:
    """Returns when it was submitted."""
    folder.mkdir()
    for update in crashes:
        (folder / f"crash-{update}").touch()
    run = Chain(folder, slurm, "sleeper.py", UPDATES, MINUTES, STOP_BEFORE=PEERS_MARGIN)
    time.sleep(delay)
    submitted = time.time()
    WAYS[way](run)
    run.wait_for("its end", (folder / "done").exists)
    return submitted


def _result(folder: Path, submitted: float, jobs: list[Job]) -> Result:
    record = read_lines(folder / "record")
    crashes, starts = ([each["time"] for each in read_lines(folder / name)] for name in ("crashed", "started"))
    assert {each["update"] for each in record} == set(range(1, UPDATES + 1))
    assert not any(folder.glob("crash-*"))
    breaks = [(a["ended"], b["began"]) for a, b in itertools.pairwise(record) if a["job"] != b["job"]]
    return Result(
        record[-1]["ended"] - submitted,
        len(record) - UPDATES,
        [began - ended for ended, began in breaks if not any(ended <= crash <= began for crash in crashes)],
        [min(start for start in starts if start > crash) - crash for crash in crashes],
        [job for job in jobs if Path(job.folder).is_relative_to(folder)],
    )


def _run(folder: Path, rounds: int) -> tuple[dict[tuple[str, bool], list[Result]], list[Job]]:
    draw = random.Random(0)
    cases = [(turn, *kind) for turn in range(rounds) for kind in draw.sample(KINDS, len(KINDS))]
    folders = [folder / f"arm-{n}" for n in range(len(cases))]
    with crowded(nodes=3 * rounds) as slurm, ThreadPoolExecutor(len(cases)) as pool:
        futures = [
            pool.submit(_train, folders[n], slurm, way, _crash_points(turn) if crashes else [], WARM_UP + n * APART)
            for n, (turn, way, crashes) in enumerate(cases)
        ]
        submitted = [future.result() for future in futures]
        while str(folder) in slurm.run("squeue", "-hatR,CG", "-o%Z"):
            time.sleep(1)
        time.sleep(10)  # the accounts lag
        jobs = accounts(slurm)
    results = defaultdict(list)
    for (turn, way, crashes), each, when in zip(cases, folders, submitted, strict=True):
        results[way, crashes].append(result := _result(each, when, jobs))
        print(
            f"{each.name}, round {turn}, {way}: {result.seconds:.0f} s, {result.allocated} s allocated, "
            f"{result.redone} redone, waits {_waits([result])}, gaps {[round(gap, 1) for gap in result.gaps]}, "
            f"restarts {[round(gap, 1) for gap in result.restarts]}",
            file=sys.stderr,
        )
    return results, jobs


def _waits(results: Iterable[Result]) -> list[int]:
    return [job.start - job.eligible for result in results for job in result.jobs]


def _beside(figures: dict[str, float], form: str) -> str:
    return "; ".join(f"{way}: {form.format(figure)}" for way, figure in figures.items() if way != OURS)


def _the_queue(arms: dict[str, list[Result]], everyones: list[Job]) -> Iterator[Row]:
    """Shows that the queue was as it should be, and the same for all."""
    results = list(itertools.chain(*arms.values()))
    waits, jobs = _waits(results), [job for result in results for job in result.jobs]
    low, *_, high = quantiles(waits, n=10)
    usual, share = {way: median(_waits(each)) for way, each in arms.items()}, median(waits) / (60 * MINUTES)
    said = f"all {len(waits)}: {median(waits):g} s, {share:.2f} of a job, 80% of them from {low:.0f} to {high:.0f} s"
    beside = f"{_beside(usual, '{:g} s')}; {said}"
    yield Row("Median wait of a job", f"{usual[OURS]:g} s", beside, "about a third of a job", 0.25 <= share <= 0.42)
    rivals = [(a, b) for a, b in itertools.permutations(jobs, 2) if a.eligible < b.eligible < a.start]
    by_age = mean(a.start <= b.start for a, b in rivals)
    beside = f"{mean(job.backfilled for job in everyones):.0%} of all {len(everyones)} jobs were started by backfill"
    yield Row("Of two arms' waiting jobs, the older started no later", f"{by_age:.0%} of {len(rivals)} pairs", beside)


def _outcomes(arms: dict[str, list[Result]], crashes: bool) -> Iterator[Row]:
    case = ", with two crashes" * crashes
    seconds = {way: median(each.seconds for each in results) for way, results in arms.items()}
    sooner = min(seconds[way] for way in PEERS) / seconds[OURS]
    spread = sorted(each.seconds for each in arms[OURS])
    ours = f"{seconds[OURS]:.0f} s ({spread[0]:.0f} to {spread[-1]:.0f}), {sooner:.2f} times sooner"
    target = ("1.5 times sooner", sooner >= 1.5) if crashes else ()
    yield Row(f"Time to result{case}", ours, _beside(seconds, "{:.0f} s"), *target)
    allocated = {way: mean(each.allocated for each in results) for way, results in arms.items()}
    more = allocated[OURS] / min(allocated[way] for way in PEERS) - 1
    ours = f"{allocated[OURS]:.0f} s, {more:+.1%}"
    yield Row(f"Allocated time{case}", ours, _beside(allocated, "{:.0f} s"), "at most 2% more", more <= 0.02)
    redone = {way: mean(each.redone for each in results) for way, results in arms.items()}
    yield Row(f"Updates redone{case}", f"{redone[OURS]:.1f}", _beside(redone, "{:.1f}"))


def measure(folder: Path, runs: int) -> Iterator[Row]:
    results, jobs = _run(folder, rounds=2 * runs)
    arms = {way: [*results.get((way, False), ()), *results[way, True]] for way in WAYS}
    yield from _the_queue(arms, jobs)
    gaps = {way: mean(gap for result in each for gap in result.gaps) for way, each in arms.items()}
    hidden = 1 - gaps[OURS] / min(gaps[way] for way in PEERS)
    ours = f"{gaps[OURS]:.1f} s, {hidden:.0%} hidden"
    yield Row("Mean wait between chunks", ours, _beside(gaps, "{:.1f} s"), "80% hidden", hidden >= 0.8)
    for crashes in (False, True):
        yield from _outcomes({way: results[way, crashes] for way in WAYS if (way, crashes) in KINDS}, crashes)
    idle = {
        way: sum(result.allocated - UPDATES - result.redone for result in each) / len(_waits(each))
        for way, each in arms.items()
    }
    yield Row("Allocated time outside updates, for each job", f"{idle[OURS]:.1f} s", _beside(idle, "{:.1f} s"))
    restarts = {way: [gap for result in each for gap in result.restarts] for way, each in arms.items()}
    usual = {way: median(each) for way, each in restarts.items()}
    ours = f"{usual[OURS]:.1f} s, at most {max(restarts[OURS]):.1f}"
    yield Row(
        "From a crash to the command's next start", ours, _beside(usual, "{:.1f} s"), "under 3 s", usual[OURS] < 3
    )
