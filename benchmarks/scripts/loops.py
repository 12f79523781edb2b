"""One training loop with our calls, and the same without: periodic saves, and one when the file `stop` appears.

Without our calls, it also saves and exits STOP_BEFORE seconds before its job's limit, if that variable is set.
Either loop crashes once before update N, if there is a file `crash-N`.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

FOLDER, TOTAL = Path(sys.argv[1]), int(sys.argv[2])
JOB = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
Step, Store = Callable[[], None], Callable[[Path], object]


def note(name: str, **fields: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        with (FOLDER / name).open("a") as file:
            print(json.dumps({"job": JOB, **fields}), file=file)


def loop(step: Step, save: Store, load: Store, agree: Callable[[bool], bool] = bool) -> None:
    def noted(update: int) -> None:
        if (crash := FOLDER / f"crash-{update}").exists():
            crash.unlink()
            note("crashed", time=time.time())
            raise RuntimeError("a passing fault")
        began = time.time()
        step()
        note("record", update=update, began=began, ended=time.time())

    note("started", time=time.time())
    if "TRAINONCE_RUN_ID" in os.environ:
        _with_us(noted, save, load)
    else:
        _alone(noted, save, load, agree)
    note("done", time=time.time())


def _with_us(step: Callable[[int], None], save: Store, load: Store) -> None:
    import trainonce

    run = trainonce.attach()
    if run.checkpoint:
        load(run.checkpoint)
    for update in run.updates(TOTAL):
        step(update)
        if run.should_save():
            with run.saving() as folder:
                save(folder)


def _alone(step: Callable[[int], None], save: Store, load: Store, agree: Callable[[bool], bool]) -> None:
    saved = [json.loads(line)["update"] for line in (FOLDER / "saved").open()] if (FOLDER / "saved").exists() else []
    if saved:
        load(FOLDER / f"checkpoint-{saved[-1]}")
    margin = os.environ.get("STOP_BEFORE")
    deadline = int(os.environ["SLURM_JOB_END_TIME"]) - float(margin) if margin else math.inf
    for update in range(max(saved, default=0) + 1, TOTAL + 1):
        step(update)
        stop = agree((FOLDER / "stop").exists())
        late = time.time() >= deadline
        if stop or late or update % 30 == 0 or update == TOTAL:
            save(FOLDER / f"checkpoint-{update}")
            note("saved", update=update)
        if late and update < TOTAL:
            sys.exit(0)
        if stop and update < TOTAL:
            agree(True)
            (FOLDER / "stop").unlink(missing_ok=True)
            time.sleep(600)  # until it is requeued
