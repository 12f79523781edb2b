"""What is caught in an arm's command before anything is queued."""

import pytest


@pytest.fixture(autouse=True)
def _code(lab):
    for name in ("train.py", "run.sh", "pkg/__init__.py", "pkg/fit.py", "corpus.txt"):
        lab.write(name, "def build(): ...\n" * 1000)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python trian.py --lr 1", "runs trian.py, which does not exist in"),
        ("A=1 torchrun --nproc_per_node 2 src/train.py | tee log", "runs src/train.py"),
        ("python -m torch.distributed.run --master_port {{master_port}} trian.py", "Did you mean train.py?"),
        (["accelerate", "launch", "--config_file", "a.yaml", "fit.py"], "runs fit.py"),
        ("cd sub && python train.py", "runs sub/train.py"),
        ("python /etc/train.py", "runs /etc/train.py"),
        ("bash ran.sh", "Did you mean run.sh?"),
        ("./ran.sh", "runs ./ran.sh"),
        ("python -m pkg.fat", "the module pkg.fat"),
    ],
)
def test_a_script_that_does_not_exist_is_refused(lab, command, words):
    lab.campaign(command=command)
    assert words in lab.submit(expect=2).err
    assert lab.json("status") == []


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "python train.py --config later.py"},
        {"command": "cd pkg && python fit.py"},
        {"command": "python -m pkg.fit other.py"},
        {"command": "python -m installed.module"},
        {"command": "python -c 'import x' other.py"},
        {"command": "python $REPO/train.py"},
        {"command": "python /in/the/container.py"},
        {"command": "python made.py", "setup": "jupyter nbconvert --to script made.ipynb"},
        {"command": "python fit.py", "wrap": "apptainer exec --pwd /app image.sif"},
        {"command": "python3 fit.py", "wrap": "cd pkg && apptainer exec image.sif"},
        {"command": "python repo/fit.py", "links": {"repo": "/somewhere"}},
    ],
    ids=lambda keys: keys["command"],
)
def test_one_that_may_be_there_by_then_is_not(lab, keys):
    lab.campaign(**keys)
    assert "would be queued" in lab.submit("--dry-run").out


@pytest.mark.parametrize(
    ("factory", "words"),
    [("train:biuld", "Did you mean build?"), ("trian:build", "no module trian"), ("pkg.fat:f", "pkg.fat")],
)
def test_a_factory_that_does_not_exist_is_refused(lab, factory, words):
    lab.campaign(trainer={"model": {"factory": factory}, "schedule": {"updates": 1}})
    assert words in lab.submit(expect=2).err


@pytest.mark.parametrize(
    ("keys", "shared"),
    [
        ({"command": "python train.py --output_dir /scratch/out"}, "/scratch/out"),
        ({"command": "python train.py trainer.ckpt_dir=$SCRATCH/out/"}, "$SCRATCH/out"),
        ({"command": "python train.py", "env": {"SAVE_DIR": "/scratch/out"}}, "/scratch/out"),
        ({"command": "python train.py {{render.c}}", "render": {"c": "c.yaml"}}, "/scratch/out"),
        ({"command": "python train.py --out runs/x", "links": {"runs": "/scratch"}}, "/scratch/x"),
        ({"command": "python train.py --out_dir ignored"}, None),
        ({"command": "python train.py --output_dir /scratch/{{seed}} --data /scratch/data"}, None),
        ({"command": "python train.py --output_dir {{output}} --checkpoint /models/base"}, None),
        ({"command": "python train.py --out_dir out"}, None),
    ],
    ids=lambda each: each["command"] if isinstance(each, dict) else "",
)
def test_it_sees_arms_that_share_an_output_path_also_across_submits(lab, keys, shared):
    lab.write("c.yaml", "seed: {{seed}}\noutput_dir: /scratch/out\n")
    lab.write(".gitignore", "ignored/")
    lab.write("ignored/earlier.pt", "")
    lab.campaign(**keys, seeds=[1, 2])

    assert "SHARES" not in lab.submit("--hold", "a-s1").out
    said = lab.submit("--hold", "a-s2").out

    assert f"{shared} with a-s1, so each may overwrite" in said if shared else "SHARES" not in said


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
