"""Templates, `setup` and `wrap`, from the job script to the command on real Slurm."""

import json
import os
import shlex
from pathlib import Path

import pytest

from orchestrator.bundled import bundled

OURS = {"--nodes": "1", "--ntasks-per-node": "1", "--export": "ALL", "--no-requeue": ""}
OURS |= {"--open-mode": "append"}
EXPECTED = {
    "generic": {},
    "apptainer": {},
    "leonardo": {"--partition": "boost_usr_prod", "--time": "1440"},
    "marenostrum5": {"--partition": "acc", "--time": "1440"},
}
DUMP = "python3 -c 'import json, os; print(json.dumps(dict(os.environ)))'"
# As the real one does, it lifts the block on SIGTERM, and lets the image's PYTHONPATH win.
APPTAINER = """#!/usr/bin/env python3
import json, os, signal, sys
end = sys.argv.index("/images/a b.sif") + 1
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps(sys.argv[1:end]), file=calls)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.execvpe(sys.argv[end], sys.argv[end:], {**os.environ, "PYTHONPATH": "/of/the/image", "INSIDE": "yes"})
"""


@pytest.fixture(autouse=True)
def _a_login_shell(lab, slurm, monkeypatch):
    monkeypatch.setenv("WORK", str(lab.folder / "work"))
    monkeypatch.setenv("USER", "ada")
    monkeypatch.delenv("HF_HOME", raising=False)
    lab.cluster = "site"


def site(lab, template, **keys):
    lab.write("clusters.yaml", json.dumps({"site": {"template": template, **keys}}))


def directives(lab, **resources):
    """Those that are the same for every arm. As in Slurm, the last one of a name counts."""
    lab.campaign(command="true", resources=resources)
    script = lab.json("submit", lab.file, "--dry-run")["arms"][0]["script"]
    options = (shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH"))
    found = dict(option.partition("=")[::2] for option in options)
    return {name: value for name, value in found.items() if name not in ("--job-name", "--output", "--chdir")}


def environment_of_a_run(lab, **keys):
    lab.campaign(command=DUMP, **keys)
    lab.submit()
    lab.wait()
    return json.loads(lab.cli("logs", "a").out.splitlines()[-1])


def granted(lab, slurm, *keys):
    job = slurm.job(lab.allocations()[0]["job_id"])
    return [job[key] for key in keys]


@pytest.mark.parametrize("template", sorted(path.stem for path in bundled("slurm_templates").glob("*.yaml")))
def test_each_template_gives_its_job_script_and_leaves_the_world_size_to_the_user(lab, template):
    site(lab, template)
    assert directives(lab) == OURS | EXPECTED[template]
    assert directives(lab, gpus=2) == OURS | EXPECTED[template] | {"--gres": "gpu:2", "--ntasks-per-node": "2"}


def test_leonardo_runs_elsewhere_with_its_exports_which_can_be_changed_and_removed(lab, slurm, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/my own")
    site(lab, "leonardo", resources={"partition": "main"}, exports={"NCCL_IB_GID_INDEX": 0})
    seen = environment_of_a_run(lab, exports={"GLOO_SOCKET_IFNAME": None}, setup=["export WANDB_MODE=disabled"])

    root = lab.folder / "work/ada/runs"
    expected = {
        "HF_HOME": f"{root}/.cache/huggingface",
        "TRITON_CACHE_DIR": "/my own",
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
        "NCCL_IB_HCA": "mlx5_0,mlx5_1,mlx5_2,mlx5_3",
        "NCCL_IB_GID_INDEX": "0",
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME"),
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert (lab.show()["directory"], granted(lab, slurm, "TimeLimit")) == (f"{root}/c/a", ["1-00:00:00"])


def test_slurm_heeds_what_overrides_or_removes_a_directive(lab, slurm):
    site(lab, "marenostrum5", resources={"sbatch": ["--exclusive", "--partition=low", "--cpus-per-task=3"]})
    seen = environment_of_a_run(lab, resources={"time": None, "omit": ["--exclusive", "--no-requeue"]})
    assert granted(lab, slurm, "Partition", "NumCPUs", "Requeue") == ["low", "3", "1"]
    assert granted(lab, slurm, "TimeLimit")[0] in ("UNLIMITED", "365-00:00:00")  # Slurm has two ways to say it
    assert seen["SLURM_CPU_BIND_TYPE"] == "none"


def test_every_directive_can_be_left_out(lab):
    given = {"gpus": 4, "cpus": 8, "memory": "1G", "account": "p", "qos": "q", "time_min": "1h"}
    given["sbatch"] = ["--exclusive"]
    site(lab, "leonardo", resources=given)
    every = directives(lab)
    assert len(every) == 14
    for name in every:
        assert set(every) - set(directives(lab, omit=[name])) == {name}
    assert directives(lab, **dict.fromkeys([*given, "partition", "time"])) == OURS


def test_a_lab_adds_templates_and_builds_on_others(lab):
    (lab.home / "slurm_templates").mkdir(parents=True)
    (lab.home / "slurm_templates/leonardo.yaml").write_text("{template: leonardo, resources: {account: lab}}")
    lab.write("slurm_templates/trial.yaml", "{template: leonardo, resources: {time: 30m}}")
    lab.write("elsewhere/own.yaml", "{scheduler: slurm, resources: {qos: own}}")

    site(lab, "trial")
    assert directives(lab) == OURS | {"--partition": "boost_usr_prod", "--account": "lab", "--time": "30"}
    site(lab, "elsewhere/own.yaml")
    assert directives(lab) == OURS | {"--qos": "own"}


def test_setup_is_kept_to_the_letter_and_cannot_break_the_supervisor(lab, slurm):
    note = lab.notes / "note"
    setup = f"""\
a=(x 'y z'); own_python=$(command -v python3)
cat >>{note} <<'END'
\t{{{{seed}}}} {{{{ {{% $HOME `id` 'it' "is" \\
#SBATCH --partition=nowhere
END
cat >>{note} <<END
${{#a[@]}} ${{a[1]}}
END
export PYTHONHOME=/nowhere PATH=/nowhere LD_LIBRARY_PATH=/nowhere
"""
    site(lab, "generic", setup=setup)
    launcher = f'echo "$PYTHONHOME $PATH" >>{note}; unset PYTHONHOME; "$own_python"'
    lab.tally(total=2, launcher=launcher, resources={"time": "1s"}, stop={"margin": "1s"})
    lab.submit()
    lab.wait()

    each = "\t{{seed}} {{ {% $HOME `id` 'it' \"is\" \\\n#SBATCH --partition=nowhere\n2 y z\n/nowhere /nowhere\n"
    assert note.read_text() == each * 2
    assert (lab.trained(), lab.outcomes()) == ([1, 2], ["time_limit", "finished"])


def test_a_wrapped_command_gets_its_folders_and_saves_at_a_preemption(lab, slurm, monkeypatch):
    stand_in = lab.write("bin/apptainer", APPTAINER)
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    data, calls = lab.write("data", "text"), lab.notes / "calls"
    site(lab, "apptainer", exports={"IMAGE": "/images/a b.sif", "CALLS": str(calls)})
    inside = 'test "$INSIDE" = yes'
    keys = {"gate": inside, "inputs": {"data": "data"}, "resources": {"partition": "scavenge"}}
    lab.tally(total=10**6, pace=0.02, launcher=f"{inside} && python3", **keys)
    lab.submit()
    first = lab.await_training()

    slurm.preempt(nodes=2)

    lab.await_training(other_than=[first["job"]])
    last = lab.finish()
    assert (lab.trained(), lab.outcomes()) == (list(range(1, last + 1)), ["preempted", "finished"])
    *options, work, _ = json.loads(calls.read_text().splitlines()[0])
    assert options == ["exec", "--nv", "--bind", f"{lab.project / 'runs'},{data}", "--pwd"]
    assert Path(work, "tally.py").exists()


def test_a_container_with_no_image_fails_and_says_what_to_set(lab, monkeypatch):
    monkeypatch.delenv("IMAGE", raising=False)
    site(lab, "apptainer")
    lab.campaign(command="true", policy={"max_failures": 1})
    lab.submit(expect=None)
    lab.wait("failed")
    assert "IMAGE: is not set. Give the absolute path of the container image as exports.IMAGE" in lab.story()


def test_a_centres_template_and_a_container_go_together(lab):
    lab.write("clusters.yaml", "both: {template: [leonardo, apptainer], root: runs}")
    lab.campaign(command="true", cluster="both")
    lab.submit("--hold")
    spec = json.loads(Path(lab.show()["directory"], "arm.json").read_text())["spec"]
    assert (spec["resources"]["partition"], spec["wrap"].split()[0]) == ("boost_usr_prod", "apptainer")
    assert {"NCCL_IB_HCA", "CONTAINER_OPTIONS"} <= spec["exports"].keys()


def test_a_line_of_the_setup_can_run_once_while_the_other_nodes_wait(lab, slurm):
    staged = lab.folder / "staged"
    setup = ["set -e", f"trainonce_once 'sleep 1; mkdir {staged}'", f"test -d {staged}", "! trainonce_once false"]
    lab.campaign(command="true", cluster="slurm", setup=setup, resources={"nodes": 2})
    lab.submit()
    lab.wait()
    assert lab.outcomes() == ["finished"]
