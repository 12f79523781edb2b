"""What `init` writes and says, with no cluster."""

from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
START = "#!/bin/bash\n#SBATCH -t 5\n"


@pytest.mark.processes
def test_an_empty_folder_gets_a_campaign_that_trains(lab, monkeypatch):
    monkeypatch.chdir(lab.project)

    said = lab.cli("init")
    lab.submit("--set", "cluster=local")

    assert "trainonce submit campaign.yaml --dry-run" in said.out
    assert lab.wait(arm="baseline")["update"] == 200


def test_a_script_that_is_there_is_used_and_nothing_is_overwritten(lab):
    script = lab.write("train.py", "parser.add_argument('--out-dir')")

    assert "neither torch nor" in lab.cli("init", lab.file).out
    written = lab.file.read_text()
    lab.submit("--dry-run")
    lab.cli("init", lab.file, "--from-sbatch", SCRIPTS / "sweep.sh", expect=3)

    assert "command: python3 train.py --out-dir {{output}}\n" in written
    assert (lab.file.read_text(), script.read_text()) == (written, "parser.add_argument('--out-dir')")


@pytest.mark.parametrize(
    ("script", "line", "words"),
    [
        ("variables.sh", 10, "looks like a chain"),
        ("variables.sh", 13, "takes LR from `setup`"),
        ("successor.sh", 7, "--signal=SIGUSR2@600 is left out"),
        ("successor.sh", 9, "--dependency=singleton is left out"),
        ("successor.sh", 12, "switched off"),
        ("successor.sh", 14, "switched off"),
        ("requeue.sh", 8, "--requeue is left out"),
        ("requeue.sh", 12, "switched off"),
        ("requeue.sh", 14, "handles the signals"),
        ("requeue.sh", 17, "became `resume_args`"),
        ("late-directive.sh", 9, "line 8 ends the header"),
        ("deepspeed.sh", 10, "use `after`"),
        ("login-shell.sh", 9, "arguments"),
        ("staging.sh", 4, "LOCAL_RANK"),
    ],
)
def test_a_finding_names_its_line_and_stands_in_the_file(imported, lab, script, line, words):
    _, findings = imported(script)

    assert words in findings[line]
    assert words in lab.file.read_text().replace("\n#     ", " ")


def test_setup_is_kept_to_the_letter_and_variables_with_flags_are_written_out(imported):
    document, _ = imported("variables.sh")

    assert document["setup"].split("\n") == (SCRIPTS / "variables.sh").read_text().split("\n")[11:21]
    assert document["command"] == (
        'bash -c "python -u -m torch.distributed.run --nproc_per_node 4 --nnodes {{nodes}} '
        "--rdzv_endpoint {{master_addr}}:{{master_port}} --rdzv_backend c10d --max_restarts 0 "
        '--node_rank {{node_rank}} train.py --lr $LR --save {{output}} --load {{output}}"'
    )


@pytest.mark.parametrize(
    ("body", "command"),
    [
        ("python prepare.py\npython train.py\npython plot.py", "python train.py"),
        ("python train.py\ntorchrun evaluate.py", "python train.py"),
        ("source env.sh && A=1 srun -l uv run fit.py || exit 1", "A=1 uv run fit.py"),
        ("python a.py trainer.output_dir='my runs' x=1", "python a.py trainer.output_dir={{output}} x=1"),
        ("python a.py --output result.json --resume --x", "python a.py --output result.json --resume --x"),
        ("python a.py --save out --load base", "python a.py --save {{output}} --load base"),
        ('N=1\nC="a.py --n $N"\nN=2\npython $C', "python $C"),
        ('C="a.py --x"\nif true; then C="b.py --y"; fi\npython $C', "python $C"),
        ('RUN="srun python a.py --out_dir o"\n$RUN', "python a.py --out_dir {{output}}"),
        ("accelerate launch a.py", "accelerate launch --main_process_port={{master_port}} a.py"),
        ("cd $WORK/x\npython a.py", "cd $WORK/x && python a.py"),
        ("echo $'\x1b[1m'\npython a.py --tag 'é:  #1'", "python a.py --tag 'é:  #1'"),
    ],
)
def test_the_launch_line(imported, lab, body, command):
    for name in ("train.py", "fit.py", "a.py"):
        lab.write(name, "")

    assert imported(f"{START}{body}\n")[0]["command"] == command
    lab.submit("--dry-run")


def test_a_folder_that_the_script_enters_becomes_the_code(imported, lab):
    assert imported(f"{START}TOP={lab.notes}\ncd $TOP\npython a.py\n")[0]["code"] == str(lab.notes)


def test_a_flag_that_cannot_be_replaced_is_pointed_out(imported):
    _, findings = imported(f'{START}[ -d old ] && MORE="--resume old"\npython a.py $MORE --name $(date +%s)\n')

    assert "`--resume old` reaches the command through $MORE" in findings[3]
    assert "differs between jobs" in findings[4]


def test_what_the_test_cluster_lacks_is_mapped_or_kept(imported):
    header = "#SBATCH --gpus-per-node=mi250:8 --gres=nvme:100 --module gpu --image=a/b:1 -A 007\n"

    resources = imported(f"{START}{header}srun --task-prolog=p.sh python a.py\n")[0]["resources"]

    assert (resources["gpus"], resources["gpu_type"], resources["account"]) == (8, "mi250", "007")
    assert resources["sbatch"] == ["--gres=gpu:mi250:8,nvme:100", "--module=gpu", "--image=a/b:1"]
    assert resources["srun"] == ["--task-prolog=p.sh"]


def test_a_script_from_windows_gives_the_same_campaign(imported):
    plain, _ = imported("variables.sh")

    document, findings = imported("\ufeff" + (SCRIPTS / "variables.sh").read_text().replace("\n", "\r\n"))

    assert document == plain
    assert "CRLF" in findings[None]


@pytest.mark.parametrize(
    ("rest", "line", "words"),
    [
        ("#SBATCH hetjob\n#SBATCH -N1\nsrun python a.py", 3, "heterogeneous"),
        ("srun -n1 python a.py : -n1 python b.py", 3, "heterogeneous"),
        ("srun -N1 vllm serve m &\nsrun python train.py", 3, "beside the training"),
        ("for lr in 1 2; do\n  python train.py $lr\ndone", 4, "inside `for`"),
        ("#SBATCH -N2\nmpirun python train.py", 4, "has no srun"),
        ("#SBATCH -N2\nsrun -N1 python train.py", 4, "nodes alike"),
        ("#SBATCH -N2 -n3\nsrun python train.py", 3, "does not divide"),
        ("#SBATCH -N $NODES\nsrun python train.py", 3, "expands no variables"),
        ("#SBATCH --mem=1.5G\npython train.py", 3, "would reject"),
        ("#SBATCH --mem=1G --mem-per-cpu=1G\npython train.py", 3, "only one"),
        ("python train.py 'open", 3, "never closed"),
        ("cat <<END\nEND \npython train.py", 3, "never ends"),
        ("python train.py \\ \n  --lr 1", 3, "space follows the backslash"),
        ("module load python", None, "No line"),
    ],
)
def test_what_cannot_be_converted_is_refused(lab, rest, line, words):
    script = lab.write("job.sh", f"{START}{rest}\n")

    said = lab.cli("init", lab.file, "--from-sbatch", script, expect=2)

    assert said.err.startswith(f"{script}:{line}: " if line else f"{script}: ")
    assert words in said.err
    assert not lab.file.exists()


def test_all_bad_values_of_a_header_are_named_at_once(lab):
    script = lab.write("job.sh", f"{START}#SBATCH --mem=lots\n#SBATCH --nodes=two\npython train.py\n")
    said = lab.cli("init", lab.file, "--from-sbatch", script, expect=2).err
    assert [line.split(":")[1] for line in said.splitlines()] == ["3", "4"]


@pytest.mark.parametrize(
    ("option", "status", "words"), [("--partiton=gpu", 0, "mean --partition?"), ("\u2013-time=5", 2, "a dash where")]
)
def test_a_slip_in_an_option_is_named(lab, option, status, words):
    script = lab.write("job.sh", f"{START}#SBATCH {option}\npython train.py\n")
    said = lab.cli("init", lab.file, "--from-sbatch", script, expect=status)
    assert words in said.out + said.err


@pytest.mark.parametrize(
    ("body", "command", "guessed"),
    [
        ("python train_tokenizer.py\npython lm.py", "python lm.py", False),
        ("srun python preprocess_train_set.py\npython fit.py\nsrun python test.py", "python fit.py", False),
        ("python main.py --mode train\npython main.py --mode test", "python main.py --mode train", False),
        ("python run.py --do_train --do_eval\npython run.py --do_predict", "python run.py --do_train --do_eval", False),
        ("python -m pip install .\ntorchrun -m lm.train\npython -m lm.evaluate", "torchrun -m lm.train", False),
        ("D=$(python prepare.py)\nC=pretrain.py\npython $C $D", "python $C $D", False),
        ("python pretrain.py\npython finetune.py", "python finetune.py", True),
        ("python a.py\npython b.py", "python b.py", True),
        ("torchrun lm.py\npython train_probe.py", "torchrun lm.py", True),
        ("python prepare.py\n./a.out", "python prepare.py", True),
    ],
)
def test_the_training_is_chosen_among_several_lines_and_a_guess_is_admitted(imported, body, command, guessed):
    document, findings = imported(f"{START}{body}\n")

    assert document["command"] == command
    assert ("It is a guess" in "".join(findings.values())) == guessed


def test_the_user_may_name_the_launch_line(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    lab.write("job.sh", f"{START}python train.py\n\n./a.out --fast\n")

    refused = lab.cli("init", "--from-sbatch", "job.sh", "--launch-line", 4, expect=2)
    lab.cli("init", "--launch-line", 5, expect=2)
    said = lab.cli("init", "--from-sbatch", "job.sh", "--launch-line", 5)

    assert refused.err.startswith("job.sh:4: No command starts on this line")
    assert "command: >-\n  ./a.out --fast\n" in lab.file.read_text()
    assert "guess" not in said.out


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("python a.py --lr $RATE", 3, "check: The script never sets $RATE, nor does this shell"),
        ("A=$B\nB=1\npython a.py $A", 3, "check: The script never sets $B"),
        ("source env.sh\nN=$((STEPS * 2))\npython a.py $N", 4, "unless line 3 or the site sets it"),
        ("srun bash -c 'X=1; python a.py $X $Y'", 3, "check: The script never sets $Y"),
        ("cat > c.yaml <<END\nlr: $RATE\nEND\npython a.py c.yaml", 3, "check: The script never sets $RATE"),
        ("python a.py $IN_THIS_SHELL", 3, "note: The script never sets $IN_THIS_SHELL, so it comes from the shell"),
        ("python a.py ${RATE:-1}", 3, "note: $RATE is not set here, so its default holds"),
        ("python a.py $SLURM_ARRAY_TASK_ID", 3, "check: $SLURM_ARRAY_TASK_ID is empty: the header has no --array"),
        ("python a.py $SLURM_CPUS_PER_TASK", 3, "the header has no --cpus-per-task"),
        ("LAST=$(ls -t saves | head -1)\npython a.py --init $LAST", 3, "check: `ls` may say something else"),
        ("python a.py --again $SLURM_RESTART_COUNT", 3, "check: `SLURM_RESTART_COUNT` may say something else"),
        ("python a.py 'hydra.run.dir=${now:%F}'", 3, "check: `now:` differs between jobs"),
        ('UP=$(dirname "$PWD")\npython a.py $UP', 3, "may lead out of the code"),
        ("D=../x\nls $D\ncd src\npython a.py ../$D", 3, "check: `../x` may lead out of the code"),
        ("#SBATCH -N2\necho a >> hosts\nsrun python a.py", 4, "check: `echo a` now runs on all nodes at once"),
        ("#SBATCH -N2\nD=$(python3 tools/mix.py)\nsrun python a.py $D", 4, "check: `mix.py` is in `setup`, so every"),
        ("python train.py\nS=$(python3 tools/size.py)", 4, "check: `size.py` came after the training"),
        ("cd $PART\npython a.py ../../x", 4, "check: `../../x` may lead out of the code"),
        ("bash -c 'cd src && python a.py ../../x'", 3, "check: `../../x` may lead out of the code"),
        ("python a.py paths.yaml", 3, "check: paths.yaml has `../corpus`, which leads out"),
        ("python a.py paths.yaml", 3, "check: paths.yaml uses `SLURM_JOB_ID`, which differs between jobs"),
        ("TOP=/home/x\npython $TOP/a.py", 4, "check: /home/x/a.py is run as it is at each job"),
    ],
)
def test_what_cannot_be_carried_over_is_named(imported, lab, monkeypatch, body, line, words):
    monkeypatch.setenv("IN_THIS_SHELL", "1")
    lab.write("paths.yaml", "data: ../corpus\nsaves: runs/${oc.env:SLURM_JOB_ID}\n")

    assert words in imported(f"{START}{body}\n")[1][line]


def test_a_variable_that_is_set_in_any_way_is_not_called_unset(imported):
    body = (
        "read -r A B <<< '1 2'\nfor C in 1; do D[$C]=$A; done\n((E = 2))\n: ${F:=3}\nprintf -v G %s 1\n"
        "H=$(hostname | awk '{print $NF}')\necho $NOT_USED\npython a.py $B ${D[1]} $E $F $G $H $HOME '${oc.env:X}'"
    )

    assert "never sets" not in "".join(imported(f"{START}{body}\n")[1].values())


def test_a_sweep_with_other_values_is_another_experiment(imported, lab):
    lab.write("a.py", "")
    for name, rates in (("first", "1 2"), ("second", "3 4")):
        imported(f"{START}#SBATCH -J {name} -a 0-1\nRATES=({rates})\npython a.py ${{RATES[$SLURM_ARRAY_TASK_ID]}}\n")
        lab.submit("--hold")

    assert len(lab.json("status")) == 4


def test_other_paths_below_the_output_folder_get_a_check(lab, monkeypatch):
    monkeypatch.chdir(lab.project)
    lab.write("job.sh", "#!/bin/bash\nOUT=exp/run1\npython train.py --output_dir $OUT --state ${OUT}/state.pt\n")
    assert "also names paths below" in lab.cli("init", "--from-sbatch", "job.sh").out
