"""An import starts the programs with the arguments, environment and folder that its script would have given them."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from importer.bench import Bench
from importer.differences import differences, unexplained

pytestmark = pytest.mark.processes
SCRIPTS = Path(__file__).parent / "scripts"
FILES = (
    "project/train.py project/prepare.py project/tokenizer_train.py project/img.sif project/model.toml "
    "project/src/train.py project/data/words.txt project/jobs/notes.txt data/words.txt other/train.py home/.bashrc"
)
ARRAY = "#SBATCH --array=0-1\n"
INDEX = "$SLURM_ARRAY_TASK_ID"
CONTAINER = "singularity exec --nv img.sif "


@pytest.fixture
def trial(lab, monkeypatch):
    """Imports and runs a script, given whole or as its lines. No difference may go without a word."""
    for name in FILES.split():
        lab.write(f"../{name}", "")
    monkeypatch.setenv("HOME", str(lab.folder / "home"))
    monkeypatch.setenv("USER", "me")
    monkeypatch.chdir(lab.project)

    def run(text, **meanwhile):
        text = text if text.startswith("#!") else f"#!/bin/bash\n#SBATCH -t 5\n{text}\n"
        tried = Bench(lab, **meanwhile).run(text.replace("TOP", str(lab.folder)))
        assert all(arm.original and arm.trained(0) and arm.trained(1) for arm in tried.arms)
        assert unexplained(tried) == []
        return tried

    return run


@pytest.mark.parametrize("name", sorted(path.name for path in SCRIPTS.iterdir()))
def test_each_kind_of_script_differs_only_as_its_findings_say(trial, name):
    text = (SCRIPTS / name).read_text().replace("$NOTES", "$HOME")

    assert {arm.trained()[0].program for arm in trial(text).arms} == {"train.py"}


def test_the_comparison_sees_what_goes_wrong_with_no_word(trial):
    tried = trial("export MODE=a\npython train.py --seed 42 --data ../data --name $NAME")
    (arm,) = tried.arms
    (call,) = arm.jobs[0]

    def seen(**changes):
        return [
            each.what for each in unexplained(replace(tried, arms=[replace(arm, jobs=[[replace(call, **changes)]])]))
        ]

    assert seen(words=[word.replace("42", "43") for word in call.words]) == ["--seed"]
    assert seen(words=[*call.words[:5], "../data", *call.words[6:]]) == ["--data"]
    assert seen(found=["missing"] * len(call.found)) == ["argument", "--data"]
    assert seen(environment={**call.environment, "MODE": "b"}) == ["MODE"]
    assert seen(folder=f"{call.folder}/src") == ["folder"]
    assert unexplained(replace(tried, findings=[])) == ["NAME"]


@pytest.mark.parametrize("prefix", ["", CONTAINER], ids=["plain", "contained"])
def test_each_index_of_an_array_gets_its_arguments(trial, prefix):
    tried = trial(f'{ARRAY}ARGS=("--seed 42" "--seed 43")\n{prefix}python train.py ${{ARGS[{INDEX}]}}')

    assert tried.arguments() == [["--seed", "42"], ["--seed", "43"]]
    assert tried.document["command"] == "python train.py --seed {{seed}}"
    assert tried.document["seeds"] == [42, 43]


SWEEP = f"""#SBATCH --array=0-3
RATES=(1e-4 3e-4); SEEDS=(7 8)
LR=${{RATES[$(({INDEX} % 2))]}}; SEED=${{SEEDS[$(({INDEX} / 2))]}}
"""


def test_an_array_of_every_combination_becomes_a_grid(trial):
    tried = trial(f"{SWEEP}echo $LR\npython train.py --lr $LR --seed $SEED")

    assert [arm.name for arm in tried.arms] == ["lr=1e-4-s7", "lr=1e-4-s8", "lr=3e-4-s7", "lr=3e-4-s8"]
    assert tried.arguments() == [["--lr", lr, "--seed", seed] for lr in ("1e-4", "3e-4") for seed in "78"]
    assert {each.what for each in differences(tried)} == {"SLURM_ARRAY_TASK_ID"}


@pytest.mark.parametrize("more", ["export LR", "mkdir -p out-$SEED", "export TAG=x$LR", "set -a; X=$LR"])
def test_an_array_whose_index_decides_more_than_the_command_keeps_an_arm_for_each(trial, more):
    tried = trial(f"{SWEEP}{more}\npython train.py --lr $LR --seed $SEED")
    assert list(tried.document["arms"]) == [f"task-{index}" for index in range(4)]


@pytest.mark.parametrize(
    ("lines", "words", "params"),
    [
        ("declare -a lrs=(1e-4 0.10)", f"opt.lr=${{lrs[${{{INDEX[1:]}}}]}}", [{"lr": 1e-4}, {"lr": 0.1}]),
        (f"N=(007 'a b'); i=$(({INDEX} % ${{#N[@]}}))", '--tag "${N[i]}"', [{"tag": "007"}, {"tag": "a b"}]),
        (f"case {INDEX} in\n 0) W=8 ;;\n *) W=16 ;;\nesac", "--width $W", [{"width": 8}, {"width": 16}]),
        (f"W=1\nif [[ {INDEX} -gt 0 && $W = 1 ]]; then W=2; fi", "-w $W", [{"w": 1}, {"w": 2}]),
        (f"W=1\n[ {INDEX} = 1 ] && W=3", "--width=$W", [{"width": 1}, {"width": 3}]),
        (
            f'G=()\nfor a in x y; do for b in 1; do G+=("$a,$b"); done; done\nIFS=, read -r A B <<< "${{G[{INDEX}]}}"',
            "--model $A",
            [{"model": "x"}, {"model": "y"}],
        ),
        (f'A[0]="--fast"\nA[1]="--lr 3 --slow"\nB=${{A[{INDEX}]}}', "$B", [{"b": "--fast"}, {"b": "--lr 3 --slow"}]),
        (f'X=(--id {INDEX})\nX+=(--name "a b")', '"${X[@]}"', [{"id": 0}, {"id": 1}]),
        ("", f"c{INDEX}.yaml --of $SLURM_ARRAY_TASK_COUNT", [{"index": 0}, {"index": 1}]),
    ],
)
def test_what_the_index_decides_becomes_params(trial, lab, lines, words, params):
    lab.write("train.py", 'os.environ["SLURM_ARRAY_TASK_ID"]\n')  # so each arm keeps its index

    tried = trial(f"{ARRAY}{lines}\n{CONTAINER}python train.py {words}")

    assert differences(tried) == []
    assert [arm["params"] for arm in tried.document["arms"].values()] == params


@pytest.mark.parametrize(
    ("lines", "words", "expected"),
    [
        (f'A=$(sed -n "$(({INDEX} + 1))p" sweep.txt)', "$A", ["--lr 1", "--lr 2"]),
        ("mapfile -t A < sweep.txt", f"${{A[{INDEX}]}}", ["--lr 1", "--lr 2"]),
        (f"S={INDEX}\nsource more.sh", f"$S ${{MORE[{INDEX}]}}", ["9 p", "9 q"]),
        (f"S={INDEX}\nf() {{ S=5; }}\nf", "$S", ["5", "5"]),
        (f"S={INDEX}\nif [ -f sweep.txt ]; then S=x$S; fi", "$S", ["x0", "x1"]),
        ("declare -A M=([k0]=a [k1]=b)", f"${{M[k{INDEX}]}}", ["a", "b"]),
    ],
)
def test_what_only_a_job_can_work_out_reaches_the_container(trial, lab, lines, words, expected):
    lab.write("sweep.txt", "--lr 1\n--lr 2\n")
    lab.write("more.sh", "S=9\nMORE=(p q)\n")

    tried = trial(f"{ARRAY}{lines}\n{CONTAINER}python train.py {words}")

    assert differences(tried) == []
    assert tried.arguments() == [each.split() for each in expected]


def test_working_out_a_sweep_runs_nothing(imported, lab):
    hidden = "D='$'\nA=\"x[${D}(touch ran)]\"\nB=$((A + SLURM_ARRAY_TASK_ID))"
    imported(f"#!/bin/bash\n{ARRAY}C=$(touch ran){INDEX}\nE={INDEX} >ran\n{hidden}\npython train.py $B $C $E\n")

    assert not (lab.project / "ran").exists()


def test_an_index_beyond_the_list_is_pointed_out(trial):
    tried = trial(f"#SBATCH --array=1-2\nL=(a b)\npython train.py ${{L[{INDEX}]}}")

    assert "is empty for index 2" in tried.said("check", line=5)


def test_a_program_that_reads_the_index_itself_gets_an_arm_for_each(trial, lab):
    lab.write("train.py", "seed = int(os.environ['SLURM_ARRAY_TASK_ID'])")

    tried = trial(f"{ARRAY}python train.py")

    assert [arm.trained()[0].environment["SLURM_ARRAY_TASK_ID"] for arm in tried.arms] == ["0", "1"]


@pytest.mark.parametrize(
    "body",
    [
        f"TAG='a  b'\n{CONTAINER}python train.py --tag \"$TAG\" --workers $(nproc) --libraries $LD_LIBRARY_PATH",
        f"SINGULARITYENV_MODE=fast LR=3 {CONTAINER}python train.py",
        "export MODE=out\napptainer exec --env MODE=in img.sif python train.py --mode $MODE",
        f"export A=(1 2)\nA+=(3)\n{CONTAINER}python train.py ${{A[@]}}",
        "cd src\nsingularity exec ../img.sif python train.py",
        "[ -d data ] && BINDS='-B data'\nsingularity exec $BINDS img.sif python train.py",
        "RUN='singularity exec img.sif'\nA=(1 2)\n$RUN python train.py ${A[1]}",
        'A=(--layers 2 "--width 8" "--name $USER")\npython train.py ${A[@]}',
        'A="--from $PWD/data"\ncd src\npython train.py $A',
        f"{ARRAY}{INDEX[1:]}=$(({INDEX} + 1000))\npython train.py {INDEX}",
        'NAME=$(basename "$PWD")\npython train.py --project $NAME --group ${PWD##*/}',
        "export A=1\nenv -u A python train.py",
        'A="--lr 1"\nread A <<< "--lr 2"\npython train.py $A',
    ],
)
def test_a_word_means_what_it_meant_in_the_script(trial, body):
    assert differences(trial(body)) == []


def test_a_tokenizer_is_not_taken_for_the_training(trial):
    training = "python -m torch.distributed.launch --nproc_per_node=4 train.py hparams.yaml"
    tried = trial(f"python tokenizer_train.py tok.yaml\n{training}")

    assert differences(tried) == []
    assert [call.words[-2:] for call in tried.arms[0].trained()] == [["train.py", "hparams.yaml"]]
    assert "runs before every job" in tried.said("check", line=3)
    assert "guess" not in tried.said("check")


def test_a_program_before_the_training_runs_on_the_first_node_alone(trial):
    assert differences(trial("#SBATCH -N2\npython prepare.py --fast\nsrun python train.py")) == []


@pytest.mark.parametrize(
    "body",
    [
        "python train.py --seed $RANDOM --other $((RANDOM % 7)) --name run-$SLURM_JOB_ID",
        'STAMP=$(date +%F_%T)\nLOGS="logs/$STAMP"\nmkdir -p $LOGS\npython train.py --log_dir $LOGS',
        'mkdir -p logs/$SLURM_JOB_ID\ncd logs/$SLURM_JOB_ID\npython ../../train.py --at "`date +"%F %T"`"',
        "export WANDB_RUN_ID=$(uuidgen) WANDB_NAME=${SLURM_JOBID: -4}\npython train.py",
        f'{ARRAY}set -eu\n{CONTAINER}python train.py --name "${{SLURM_ARRAY_JOB_ID}}_{INDEX}-$(date +%s)"',
        'cat > c.json <<END\n{"name": "$SLURM_JOB_ID", "seed": $RANDOM}\nEND\npython train.py c.json',
        "#SBATCH -N2\nHEAD=$(hostname)\nID=$(shuf -i 1-99999 -n 1)\nsrun python train.py --url tcp://$HEAD:5 --id $ID",
        "#SBATCH -N4\nC=ds.$SLURM_JOB_ID.json\necho {} > $C\nsrun python train.py --deepspeed $C",
        "srun bash -c 'python train.py --name $SLURM_JOB_ID'",
    ],
)
def test_what_the_script_drew_once_is_the_same_in_every_job(trial, body):
    tried = trial(body)

    assert differences(tried) == []
    assert "differs between jobs" in tried.said("changed")


@pytest.mark.parametrize(
    "lost",
    [lambda output, work: work, lambda output, work: output.with_name("output.first")],
    ids=["new code has a new working folder", "a bundle has only the output and the working folder"],
)
def test_a_drawn_value_outlasts_a_change_of_code_and_a_move(trial, lost):
    tried = trial("python train.py --seed $RANDOM", between_jobs=lambda *folders: shutil.rmtree(lost(*folders)))

    assert tried.arguments(0) == tried.arguments(1) == [["--seed", "11357"]]


def test_a_backslash_that_ends_the_file_is_no_argument(trial):
    assert trial("#!/bin/bash\npython train.py --fast \\").arguments() == [["--fast"]]


@pytest.mark.parametrize(
    ("body", "flag", "words"),
    [
        ("python train.py --run-dir $SLURM_TMPDIR/run", "--run-dir", "`$SLURM_TMPDIR` is another place"),
        ("D=$(mktemp -d)\npython train.py --state $D", "--state", "`mktemp` is another place"),
        ("python train.py --stage /lscratch/$SLURM_JOB_ID/x", "--stage", "meant for one job"),
        ("END=$(($(date +%s) + 3600))\npython train.py --until $END", "--until", "cannot be kept at its first value"),
        ("T=$(date +%s)\npython train.py --until $((T + 3600))", "--until", "cannot be kept at its first value"),
        ("bash -c 'python train.py --seed $RANDOM'", "--seed", "cannot be kept at its first value"),
        ("#SBATCH -N2\nR=$SLURM_NODEID\nsrun python train.py --place $R", "--place", "worked out once"),
    ],
)
def test_what_must_still_differ_between_jobs_or_nodes_is_to_be_checked(trial, body, flag, words):
    tried = trial(body)

    assert {each.what for each in differences(tried)} == {flag}
    assert words in tried.said("check")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("python train.py --data ../data/words.txt --more=../data,./../other --own src/../data", "project"),
        ('D=../data\nexport PYTHONPATH=..:$PWD/../other\ncp $D/words.txt w\npython train.py w "$D"', "project"),
        ('HERE=$(pwd)\npython train.py "$HERE"/../data $SLURM_SUBMIT_DIR/../other', "project"),
        ("cd src\npython train.py ../data/words.txt ../../data/words.txt", "project"),
        ("cd ../data\ncp words.txt more.txt\ncd ../project\npython train.py ../data/more.txt", "project"),
        ("pushd ../other\npython prepare.py\npopd\npython train.py", "project"),
        ("cp data/words.txt TOP/data/w\ncd ../other\npython train.py ../data/w $SLURM_SUBMIT_DIR/data", "other"),
        ("cd TOP/other\necho '{\"lr\": 1}' > ds.json\npython train.py --deepspeed ds.json", "other"),
        ("if [ -d src ]; then cd src; fi\npython train.py", "project"),
        ("D=src\ncd $D\nD=data\npython train.py $D", "project"),
        ("#SBATCH --chdir=../other\npython train.py ../data", "other"),
        ("srun --chdir=src python train.py ../../data", "project"),
        (f"{ARRAY}D=(../data ../other)\npython train.py --data ${{D[{INDEX}]}}", "project"),
        ("source ../other/train.py && python ../other/train.py", "project"),
    ],
)
def test_a_path_leads_where_it_led(trial, lab, body, code):
    tried = trial(body)

    assert differences(tried) == []
    assert tried.arms[0].code == str(lab.folder / code)
    assert Path(tried.arms[0].trained()[0].folder).is_relative_to(tried.arms[0].copy)


@pytest.mark.parametrize("body", ["cd ..\npython train.py data/words.txt", "python ../train.py ../data ../../data"])
def test_from_a_folder_of_job_scripts_the_whole_project_is_the_code(trial, lab, monkeypatch, body):
    subprocess.run(["git", "init", "--quiet"], check=True)
    monkeypatch.chdir("jobs")

    tried = trial(body)

    assert differences(tried) == []
    assert tried.document["code"] == ".."
    assert Path(tried.arms[0].trained()[0].folder).is_relative_to(tried.arms[0].copy)


def test_a_folder_named_runs_is_not_hidden_by_the_default_root(trial, lab):
    lab.write("runs/base/weights.pt", "")

    assert trial("python train.py --init runs/base/weights.pt").document["root"] == "trainonce-runs"
