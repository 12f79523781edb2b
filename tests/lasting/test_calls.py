"""A script still gets the calls, the placeholders and the variables that a manual has shown."""

import json
import subprocess
import sys
from pathlib import Path

EVERY_CALL = """
import json, os, sys, trainonce
run = trainonce.attach(rank=0, world_size=1, any_world_size=True)
assert (run.written_for, run.checkpoint_world_size) == (1, None)
assert isinstance(run, trainonce.Run)
seen = {"arguments": sys.argv[1:], "variables": dict(os.environ), "start": [run.checkpoint, run.update]}
run.declare(batch=8)
run.warn(message="mind the gap")
for update in run.updates(total=100):
    run.report(update=update, loss=1 / update, lr=0.1)
    if update == 3:
        run.conclude()
    if run.should_save():
        with run.saving(background=update == 2) as folder:
            run.write(path="state", state=b"written", dump=lambda state, file: file.write(state))
            (folder / "own").write_text("by hand")
(run.output / "seen.json").write_text(json.dumps({**seen, "end": [run.rank, run.world_size, run.update]}))
"""
OUTSIDE_A_JOB = """
import sys, trainonce
run = trainonce.attach(%s)
print(run.checkpoint and run.checkpoint.name, run.output.name)
try:
    run.declare(batch=int(sys.argv[1]))
    for update in run.updates(4):
        if update == 3:
            run.refuse(reason="no third")
        if run.should_save() or update == 2:
            with run.saving() as folder:
                (folder / "state").write_text("saved")
                print("saved", update)
except trainonce.ContractError as error:
    print("no third" in str(error), "batch" in str(error))
"""
PLACEHOLDERS = "params.a.b params.list seed until arm inputs.data output checkpoint nodes world_size node_rank ranks"
FOR_A_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": "0"}


def test_in_a_job(lab):
    lab.write("train.py", EVERY_CALL)
    data = lab.write("data.txt", "")
    lab.write("config.txt", "seed {{seed}}")
    names = [*PLACEHOLDERS.split(), '"{{"', "master_addr", "master_port", "render.config"]
    lab.campaign(
        command="python3 train.py " + " ".join(f"={{{{{name}}}}}" for name in names),
        params={"a": {"b": "text"}, "list": [1, 2]},
        inputs={"data": "data.txt"},
        render={"config": "config.txt"},
        launch="rank",
        seed=7,
        until=3,
        checkpoints={"every": 2},
    )
    lab.submit()
    shown = lab.wait()

    output = Path(shown["output"])
    seen = json.loads((output / "seen.json").read_text())
    *known, address, port, config = (each[1:] for each in seen["arguments"])
    assert known == ["text", "[1, 2]", "7", "3", "a", str(data), str(output), "", "1", "1", "0", "1", "{{"]
    assert Path(config).read_text() == "seed 7"
    expected = {"TRAINONCE_ROOT": str(lab.project / "runs"), "TRAINONCE_OUTPUT": str(output), "TRAINONCE_NODES": "1"}
    expected |= {"TRAINONCE_NODE_RANK": "0", "MASTER_ADDR": address, "MASTER_PORT": port, **FOR_A_RANK}
    assert {name: seen["variables"].get(name) for name in expected} == expected
    assert {"TRAINONCE_RUN_ID", "TRAINONCE_SITE", "OMP_NUM_THREADS"} <= seen["variables"].keys()
    assert (seen["start"], seen["end"], lab.checkpoints()) == ([None, 0], [0, 1, 3], [2, 3])
    assert [(output / f"checkpoint-2/{name}").read_text() for name in ("state", "own")] == ["written", "by hand"]
    assert "mind the gap" in str(shown["warnings"])


def test_outside_a_job(tmp_path):
    def run(options, batch):
        command = [sys.executable, "-c", OUTSIDE_A_JOB % options, batch]
        return subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()

    assert run("", "8") == ["None trainonce-output", "saved 2", "True False"]
    assert run("", "16") == ["checkpoint-2 trainonce-output", "False True"]
    assert run("output='mine', every=1", "8") == ["None mine", "saved 1", "saved 2", "True False"]
