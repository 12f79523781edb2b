import json
from pathlib import Path

import pytest
from support.waiting import until

SCRIPT = """
import json, os, sys, time, trainonce
from pathlib import Path
notes = Path(sys.argv[1])
run = trainonce.attach()
state = json.loads((run.checkpoint / f"{run.rank}.json").read_text()) if run.checkpoint else {"seen": []}

def dump(state, file):
    last = state["seen"][-1]
    while run.rank == 1 and (notes / f"slow-{last}").exists():
        time.sleep(0.02)
    if run.rank == 1 and (notes / f"fail-{last}").exists():
        file.write(b"{")
        raise OSError("the write failed")
    file.write(json.dumps(state).encode())

for update in run.updates(None if "leave" in sys.argv else 10):
    state["seen"].append(update)
    (notes / f"reached-{update}").touch()
    while (notes / f"pause-{update}").exists():
        time.sleep(0.02)
    if run.should_save():
        with run.saving(background=True):
            run.write(f"{run.rank}.json", state, dump)
        if "leave" in sys.argv:
            break
"""


def submit(lab, *plants, more=""):
    lab.write("train.py", SCRIPT)
    for name in plants:
        lab.plant(name)
    policy = {"checkpoints": {"every": 4, "keep": "all"}, "policy": {"max_failures": 1}}
    lab.campaign(command=f"python3 train.py {lab.notes} {more}", launch="rank", resources={"ranks": 2}, **policy)
    lab.submit()


def saved(lab):
    output = Path(lab.show()["output"])
    assert all(each["status"] == "valid" for each in lab.json("verify", output, expect=None)["checkpoints"])
    return {int(path.parent.name[11:]): json.loads(path.read_text())["seen"] for path in output.glob("*/1.json")}


def test_training_goes_on_beside_a_save_which_holds_the_state_of_its_own_update(lab):
    submit(lab, "slow-4")
    lab.reached("8")
    assert lab.checkpoints() == []
    lab.lift("slow-4")
    lab.wait()

    assert saved(lab) == {last: list(range(1, last + 1)) for last in (4, 8, 10)}
    assert ["in the background" in each for each in lab.events("saved")] == [True, True, False]


def test_a_stop_during_a_save_waits_for_it_and_loses_nothing(lab):
    submit(lab, "slow-4", "pause-6")
    lab.reached("6")
    lab.cli("cancel", "a")
    until(lambda: lab.events("stopping"), "the stop to be heard")
    lab.lift("pause-6")
    lab.lift("slow-4")
    lab.wait("cancelled")

    assert saved(lab) == {last: list(range(1, last + 1)) for last in (4, 6)}


@pytest.mark.parametrize("more", ["", "leave"])
def test_a_write_that_fails_is_never_published_and_fails_the_job(lab, more):
    submit(lab, "fail-4", more=more)

    lab.wait("failed")

    assert (lab.checkpoints(), lab.outcomes()) == ([], ["crashed"])
    assert "the write failed" in lab.cli("logs", "a", "--rank", "1").out


def test_a_script_that_leaves_its_loop_outlives_its_last_save(lab):
    submit(lab, more="leave")
    lab.wait()
    assert saved(lab) == {4: [1, 2, 3, 4]}
