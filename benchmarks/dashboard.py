"""Times the dashboard in Chromium, from the start of a navigation until the page has drawn everything.

    make benchmark-dashboard

It writes one arm of a million updates in 40 allocations, a grid of 1,000 arms of 2,000 updates, and small arms
up to 10,000 in all. The first load of each page has an empty browser cache; the others follow it.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from support import showcase
from support.browser import chromium
from support.lab import TRAINONCE
from support.showcase import Job

UPDATES, CHUNKS, ARMS, RUNS = 1_000_000, 40, 10_000, 5
GRID, SEEDS, GRID_UPDATES = 1000, 10, 2000
PAGES = {
    f"Overview of {ARMS:,} arms": "/",
    "The same, searched and sorted": "/?search=arm-1&sort=loss",
    f"Campaign of {GRID:,} arms": "/campaigns/grid",
    "The same, grouped by a param": "/campaigns/grid?group=lr&metric=eval_loss&metric=loss",
    "The same, grouped by setting": "/campaigns/grid?group=-seed&metric=loss",
    f"Arm of {UPDATES:,} updates": "/campaigns/long/arms/a",
    "The same, zoomed to a tenth": "/campaigns/long/arms/a?from=450000&to=550000",
    "Differences of two arms": "/differences?left=long/a&right=sweep-0/arm-2",
    "Submit": "/submit",
    "API": "/docs",
}
DRAWN = """() => new Promise((done) => {
    const painted = () => setTimeout(() => done(performance.now()));
    const look = () => (document.querySelector("main[data-drawn]") ? painted() : requestAnimationFrame(look));
    requestAnimationFrame(look);
})"""


def fill(root: Path) -> None:
    ends = range(UPDATES // CHUNKS, UPDATES, UPDATES // CHUNKS)
    jobs = [Job(end, "node_failure", end - 1000) if n % 8 == 7 else Job(end) for n, end in enumerate(ends)]
    showcase.write_arm(root, "long", "a", [*jobs, Job(UPDATES, "finished")], UPDATES, pace=3.0, every=1000)
    for n in range(GRID):
        (setting, seed), end = divmod(n, SEEDS), GRID_UPDATES
        params = {"lr": (1 + setting % 10) * 1e-4, "warmup": setting // 10 * 100}
        name, curve = f"{setting}-s{seed}", showcase.falling(f"{n}", end, 2 + setting % 7 / 10, 2.2 + setting % 9 / 10)
        jobs = [Job(end, "finished") if n % 20 else Job(end // 2, None)]  # one in twenty still trains
        showcase.write_arm(
            root, "grid", name, jobs, end, ended=7200.0 * bool(n % 20), metrics=curve, params=params, seed=seed
        )
    for n in range(ARMS - GRID - 1):
        failed = Job(3, "crashed", reason="The command exited with status 1.", fatal=True)
        job = failed if n % 100 == 0 else Job(3, None) if n % 100 == 1 else Job(5, "finished")
        showcase.write_arm(
            root, f"sweep-{n // 100}", f"arm-{n}", [job], 5, ended=7200.0 * bool(job.outcome), params={"n": n}
        )
    subprocess.run([*TRAINONCE, "reindex", root], check=True, stdout=subprocess.DEVNULL)


def measure(url: str, link: str) -> None:
    print(f"{'PAGE':<34}{'EMPTY CACHE':>12}{'CACHED':>10}   medians of {RUNS}")
    with chromium() as browser:
        for name, path in PAGES.items():
            cold, warm = [], []
            for _ in range(RUNS):
                context = browser.new_context(viewport={"width": 1360, "height": 900})
                context.request.get(link, max_redirects=0)
                page = context.new_page()
                for times in (cold, warm, warm):
                    page.goto(url + path, wait_until="commit")
                    times.append(page.evaluate(DRAWN) / 1000)
                context.close()
            print(f"{name:<34}{statistics.median(cold):>10.2f} s{statistics.median(warm):>8.2f} s", flush=True)


def main() -> None:
    """With a folder as its argument, it keeps the arms there for the next run."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()
        for name in [name for name in os.environ if name.startswith("TRAINONCE_")]:
            del os.environ[name]
        os.environ["TRAINONCE_HOME"] = str(folder / "home")
        if not (folder / "runs").exists():
            fill(folder / "runs")
        with subprocess.Popen([*TRAINONCE, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as service:
            try:
                measure(*(service.stdout.readline().split()[-1] for _ in range(2)))
            finally:
                service.terminate()


if __name__ == "__main__":
    main()
