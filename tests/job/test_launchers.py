"""Each launcher as people write it, with two arms at once on the same nodes."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cold, pytest.mark.usefixtures("launchers")]
SCRIPT = """
import json, os, sys, time, torch, trainonce
from pathlib import Path
torch.distributed.init_process_group("gloo")
run = trainonce.attach()
notes = Path(os.environ["NOTES"])
(notes / os.environ["ARM"]).touch()
while len(list(notes.iterdir())) < 2:  # until both arms hold their ports
    time.sleep(0.05)
places = [None] * run.world_size
torch.distributed.all_gather_object(places, [os.environ[name] for name in ("SLURMD_NODENAME", "LOCAL_RANK")])
for update in run.updates(1):
    with run.saving() as folder:
        (folder / f"{run.rank}.json").write_text(json.dumps([places, os.environ["SLURM_PROCID"]]))
torch.distributed.destroy_process_group()
"""
ACCELERATE = (
    "accelerate launch --multi_gpu --num_machines {{nodes}} --machine_rank {{node_rank}} --num_processes "
    "{{world_size}} "
    "--main_process_ip {{master_addr}} --main_process_port {{master_port}} --same_network train.py"
)
SHAPES = {
    "torchrun": {"command": "torchrun --nproc_per_node=1 train.py", "resources": {"nodes": 2}},
    "accelerate": {"command": ACCELERATE, "resources": {"nodes": 2}},
    "deepspeed": {
        "command": "deepspeed --num_accelerators 1 --master_port {{master_port}} train.py",
        "resources": {"sbatch": ["--nodelist=n1"]},
    },
    "rank": {"command": "python3 train.py", "launch": "rank", "resources": {"nodes": 2, "ranks": 2}},
}


@pytest.mark.parametrize(("one", "other"), [("torchrun", "accelerate"), ("deepspeed", "rank")])
def test_every_rank_finds_its_place(lab, slurm, one, other):
    lab.write("train.py", SCRIPT)
    lab.campaign(arms={name: SHAPES[name] for name in (one, other)}, env={"NOTES": str(lab.notes), "ARM": "{{arm}}"})

    assert "share a node" not in lab.submit().out

    expected = {"deepspeed": [["n1", "0"]], "rank": [[node, rank] for node in ("n1", "n2") for rank in "01"]}
    for name in (one, other):
        saved = sorted(Path(lab.wait(arm=name)["output"]).glob("checkpoint-1/?.json"))
        places, tasks = zip(*(json.loads(path.read_text()) for path in saved), strict=True)
        assert places[0] == expected.get(name, [["n1", "0"], ["n2", "0"]])
        assert tasks == tuple(map(str, range(len(places[0]))))
