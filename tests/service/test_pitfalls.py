import pytest


@pytest.mark.parametrize(
    ("command", "keys", "words"),
    [
        ("srun python train.py", {}, "Leave the srun out"),
        ("torchrun --standalone train.py", {}, "each node would train alone"),
        ("torchrun --master_port=9327 train.py", {}, "fixed port"),
        ("A=1 accelerate launch train.py", {}, "--main_process_port {{master_port}}"),
        ("accelerate launch train.py", {}, "--machine_rank {{node_rank}}"),
        ("deepspeed train.py", {}, "for one node"),
        ("torchrun train.py", {"launch": "rank"}, "Use `launch: node`"),
    ],
)
def test_the_plan_warns_of_a_launch_line_that_will_not_do(lab, command, keys, words):
    resources = {"nodes": 2, "ranks": 2}
    lab.write("train.py", "")
    lab.campaign(command=command, resources=resources, **keys)
    assert words in lab.submit("--dry-run").out
    lab.campaign(command="torchrun train.py --deepspeed zero.json", resources=resources)
    assert words not in lab.submit("--dry-run").out
