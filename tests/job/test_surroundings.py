"""What a command finds when it starts."""

import json
import shutil
import venv
from pathlib import Path

import pytest
from support.lab import SCRIPTS, TORCHRUN

PROBE = """
import json, os, sys
print(json.dumps({"argv": sys.argv[1:], "cwd": os.getcwd(), "env": dict(os.environ), "path": sys.path}))
"""


def test_placeholders_env_setup_links_and_rendered_files(lab, monkeypatch):
    monkeypatch.setenv("TRAINONCE_TOKEN", "not for jobs")
    monkeypatch.setenv("RANK", "7")
    lab.write("probe.py", PROBE)
    lab.write("config.txt", "out={{output}} lr={{params.lr}}")
    data = lab.write("data/tokens.txt", "tokens")
    lab.campaign(
        command=["python3", "probe.py", "{{params.note}}", "{{checkpoint}}", "{{render.config}}", "{{inputs.data}}"],
        resume_args="--resume",
        params={"note": "it's $HOME; *", "lr": 5e-6},
        env={"NAME": "{{arm}} {{seed}}"},
        setup=["export FROM_SETUP=yes", "cd /"],
        inputs={"data": "data"},
        render={"config": "config.txt"},
        links={"out/here": "{{output}}"},
    )
    lab.submit("--hold")
    lab.write("probe.py", "raise SystemExit('an edit after the submit')")
    lab.cli("resume", "a")
    output = lab.wait()["output"]

    seen = json.loads(lab.cli("logs", "a").out)
    note, checkpoint, config, inputs = seen["argv"]
    assert (note, checkpoint, inputs) == ("it's $HOME; *", "", str(data.parent))
    assert Path(config).read_text() == f"out={output} lr=5e-06"
    assert [seen["env"].get(name) for name in ("NAME", "FROM_SETUP", "TRAINONCE_TOKEN", "RANK")] == [
        "a 0",
        "yes",
        None,
        None,
    ]
    assert Path(seen["cwd"]).parent == Path(output).parent
    assert [str(Path(seen["cwd"], name).readlink()) for name in ("out/here", "data")] == [output, inputs]
    assert {path.name for path in Path(seen["env"]["PYTHONPATH"]).iterdir()} - {"__pycache__"} == {
        "trainonce",
        "sitecustomize.py",
    }


def test_a_bare_environment_can_attach_and_resume_args_come_with_a_checkpoint(lab):
    venv.create(lab.project / "bare")
    shutil.copy(SCRIPTS / "tally.py", lab.project)
    lab.campaign(
        setup="source bare/bin/activate",
        command=f"! python -c 'import pydantic' 2>/dev/null && python tally.py {lab.notes} "
        "&& echo id $TRAINONCE_RUN_ID",
        resume_args="from {{checkpoint}}",
        until=1,
    )
    lab.submit()
    output = lab.wait()["output"]
    lab.cli("amend", "a", "--set", "until=2")
    lab.wait()

    first, second = (line for line in lab.cli("logs", "a").out.splitlines() if line.startswith("id "))
    assert len(first) > len("id ")
    assert second == f"{first} from {output}/checkpoint-1"


@pytest.mark.parametrize(
    ("keys", "outcome", "cause"),
    [
        (
            {"gate": "echo too little memory; false"},
            "refused",
            "The gate on node 0 exited with status 1. Its log says: too little",
        ),
        ({"setup": "set -e; no-such-module"}, "crashed", "The set-up on node 0 exited with status 127"),
        ({"command": "false | cat"}, "crashed", "The command exited with status 1"),
        ({"command": "echo 'unclosed"}, "crashed", "unexpected EOF"),
        (
            {"command": "[ $RANK = 0 ] && exec sleep 600; kill -9 $BASHPID", "launch": "rank"},
            "crashed",
            "Rank 1 was killed by SIGKILL",
        ),
    ],
    ids=["gate", "setup", "pipefail", "syntax", "rank"],
)
def test_a_failure_is_put_down_to_the_part_that_failed(lab, keys, outcome, cause):
    lab.campaign(
        **{"command": f"touch {lab.notes}/ran", "policy": {"max_failures": 1}, "resources": {"ranks": 2}, **keys}
    )
    lab.submit(expect=None)

    assert cause in lab.wait("failed")["reason"]
    assert (lab.outcomes(), (lab.notes / "ran").exists()) == ([outcome], False)


def test_the_trainer_runs_in_the_environment_that_setup_activates(lab):
    venv.create(lab.folder / "bare")
    lab.write("corpus.txt", "x" * 1000)
    trainer = {"data": "corpus.txt", "schedule": {"updates": 2}}
    lab.campaign(trainer=trainer, setup=f"source {lab.folder}/bare/bin/activate", policy={"max_failures": 1})
    lab.submit()
    assert (
        f"needs torch, deepspeed, safetensors, which {lab.folder}/bare/bin/python3 lacks"
        in lab.wait("failed")["reason"]
    )


def test_ranks_under_torchrun_stop_together(lab, forked):
    lab.tally(total=3, launcher=TORCHRUN, resources={"time": "1s"}, stop={"margin": "1s"})
    lab.submit()
    lab.wait()
    assert lab.outcomes() == ["time_limit", "time_limit", "finished"]
    assert lab.trained(0) == lab.trained(1) == [1, 2, 3]
