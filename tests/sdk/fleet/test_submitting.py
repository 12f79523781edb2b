import hashlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.cutting import Cutter
from support.waiting import until

from orchestrator.errors import BadInputError, ConflictError, SpecError
from orchestrator.sdk.fleet.roster import Roster

READS = """
import json, os, sys, trainonce
run = trainonce.attach()
seen = {name: open(name).read() for name in sys.argv[1:]}
(run.output / "seen").write_text(json.dumps({"files": [*seen.values()], "variables": dict(os.environ)}))
for update in run.updates(1):
    with run.saving() as folder:
        (folder / "w").write_text("w")
"""
# What a Mac lacks, and torch.
NOT_LINUX = """
import os, select, signal, sys
for module, names in {os: "sched_getaffinity sched_setaffinity O_PATH O_TMPFILE O_DIRECT pipe2 fdatasync posix_fadvise "
        "sendfile copy_file_range splice memfd_create eventfd pidfd_open getxattr waitid", select: "epoll",
        signal: "SIGRTMIN SIGPWR sigtimedwait pidfd_send_signal"}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["torch", "deepspeed", "numpy", "submitit", "orchestrator.job"]))
import shutil
shutil._USE_CP_SENDFILE = False
from orchestrator.cli.main import main
main()
"""


def all_bytes_in(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return b"".join(path.read_bytes() for path in paths)


def test_what_a_campaign_names_is_sent_and_the_laptops_secrets_are_not(lab, laptop, connect, monkeypatch):
    newton = laptop.start("newton")
    lab.home.mkdir()
    (lab.home / "site.yaml").write_text("exports: {FROM_THE_TEMPLATE: 007}")
    laptop.register(newton={"template": "site.yaml", "paths": {"DATA": "$SCRATCH/data"}})
    corpus = newton.write(newton.scratch / "data/corpus.txt", "only on the cluster")
    (lab.folder / "common.yaml").write_text("render: {config: config.txt}\nroot: runs")
    (lab.folder / "config.txt").write_text("seed {{seed}}")
    (lab.folder / "big disk").mkdir()
    (lab.folder / "big disk/it's small.txt").write_text("behind a link")
    (lab.project / "data").symlink_to(lab.folder / "big disk")
    lab.write("train.py", READS)
    lab.write(".gitignore", "private*\nnamed.sh")
    for name, text in {
        ".env": "A=hush-1",
        "private.sh": "B=hush-2",
        "private/notes": "hush-3",
        "named.sh": "ok",
    }.items():
        lab.write(name, text)
    monkeypatch.setenv("LAPTOP_TOKEN", "hush-4")
    inputs = {"small": "data/it's small.txt", "corpus": "$DATA/corpus.txt"}
    command = "python3 train.py {{inputs.small}} {{inputs.corpus}} {{render.config}} named.sh"
    file = lab.campaign(cluster="newton", include="../common.yaml", command=command, inputs=inputs)

    session = connect()
    plan = session.submit(file)
    session.wait("a")

    shown = session.show("a")
    seen = json.loads(Path(shown.output, "seen").read_text())
    assert seen["files"] == ["behind a link", "only on the cluster", "seed 0", "ok"]
    assert [seen["variables"][name] for name in ("FROM_THE_TEMPLATE", "DATA")] == ["007", str(corpus.parent)]
    assert (shown.directory, shown.submit) == (str(newton.root / "c/a"), f"trainonce submit {file} a")
    recorded = json.loads(Path(shown.directory, "arm.json").read_text())["spec"]["science"]["inputs"]
    assert recorded["corpus"] == hashlib.sha256(b"only on the cluster").hexdigest()
    assert b"hush" not in all_bytes_in(newton.home, newton.scratch)
    assert "stay on this machine: .env, private, private.sh." in plan.notes[-1]
    assert not (lab.home / "trainonce.db").exists()

    lab.write("ballast.py", os.urandom(300_000).hex())
    assert "code: ballast.py (new)" in " ".join(session.submit(file).arms[0].notes)
    before = newton.relay.bytes_in
    lab.write("train.py", f"{READS}# edited")
    assert "code: ballast.py (new), train.py (changed). " in session.amend("a", accept="today's code")[0].message
    assert newton.relay.bytes_in - before < 50_000

    lab.campaign(cluster="newton", command="true", inputs={"gone": "gone.txt"}, arms={"b": {}})
    with pytest.raises(SpecError) as refusal:
        session.submit(file)
    cause = f"The input {lab.project}/gone.txt cannot be read: No such file or directory. Check the path. (on newton)"
    assert str(refusal.value) == f"{file}:1: {cause}"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"cluster": ["newton", "nowton"]}, "There is no cluster nowton in clusters.yaml. Did you mean newton?"),
        ({"cluster": ["local", "slurm"]}, "All but one of a list of clusters must have `ssh`"),
        ({"cluster": []}, "cluster must be a name, or a list of up to 8"),
        ({"cluster": {"a": 1}}, "cluster must be text"),
        ({"cluster": "newton", "campaign": None}, "campaign is required"),
        ({"cluster": "newton", "arms": {"a": {"cluster": [["newton"]]}}}, "cluster must be text"),
    ],
)
def test_a_bad_choice_of_clusters_is_refused_before_any_is_asked(lab, keys, said):
    lab.home.mkdir()
    (lab.home / "clusters.yaml").write_text("newton: {ssh: never-asked.invalid}")
    lab.campaign(command="true", **keys)
    assert said in lab.submit(expect=2).err
    (lab.home / "clusters.yaml").unlink()


def test_science_that_another_cluster_has_or_might_have_is_refused(lab, two, tally, connect):
    newton, leo = two
    session, file = connect(), tally(params={"lr": 1})
    session.submit(file, hold=True)

    tally(cluster="leo", params={"lr": 1}, arms={"b": {}})
    for options in ({"dry_run": True}, {}):
        with pytest.raises(ConflictError, match="c/b has the same science and code as c/a on newton"):
            session.submit(file, hold=True, **options)
    with pytest.raises(ConflictError, match="c/b has the same science and code as c/a on newton"):
        session.submit(file, hold=True, set={"cluster": "local"})
    session.submit(file, hold=True, set={"params.lr": 2})
    with pytest.raises(ConflictError, match="as c/a on newton"):
        session.restart("b", set={"params.lr": 1})

    tally(params={"lr": 3}, arms={"x": {}, "y": {"cluster": "leo"}})
    with pytest.raises(ConflictError, match="two clusters would train one experiment"):
        session.submit(file, hold=True)
    tally(arms={"x": {"seed": 1}, "y": {"cluster": "leo", "seed": 2}, "z": {"cluster": "local", "seed": 3}})
    plan = session.submit(file, hold=True)
    assert ([arm.cluster for arm in plan.arms], plan.campaign_size) == (["newton", "leo", "local"], 5)

    newton.relay.mode = "down"
    newton.relay.cut()
    tally(cluster="leo", seed=4, arms={"d": {}})
    said = lab.submit("--hold", expect=3).err
    assert ("newton cannot be reached" in said, "--duplicate REASON" in said) == (True, True)
    assert not (leo.root / "c/d").exists()
    session.submit(file, hold=True, duplicate="newton is in maintenance")
    assert session.show("d").duplicate_reason == "newton is in maintenance"


def test_of_two_that_submit_the_same_to_different_clusters_at_once_at_most_one_records_it(
    lab, two, tally, connect, monkeypatch
):
    both_have_decided, ask, errors = threading.Barrier(2, timeout=120), Roster.twins_beside, []

    def ask_together(*arguments):
        both_have_decided.wait()
        answer = ask(*arguments)
        both_have_decided.wait()
        return answer

    def submit(session, cluster):
        with pytest.raises(ConflictError) as refusal:
            session.submit(file, hold=True, set={"cluster": cluster})
        errors.append(str(refusal.value))

    file = tally()
    monkeypatch.setattr(Roster, "twins_beside", ask_together)
    threads = [threading.Thread(target=submit, args=(connect(), cluster)) for cluster in ("newton", "leo")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert ["which is being submitted just now" in each for each in errors] == [True, True]
    monkeypatch.setattr(Roster, "twins_beside", ask)
    assert connect().submit(file, hold=True).arms[0].new


def test_an_edited_input_does_not_reach_arms_that_read_the_old_one(lab, laptop, tally, connect):
    laptop.start("newton")
    laptop.register()
    session, file = connect(), tally(inputs={"data": lab.write("data.txt", "old").name})
    session.submit(file)
    lab.write("data.txt", "new")

    with pytest.raises(ConflictError, match=f"{lab.project}/data.txt has changed, and c/a would fail without the old"):
        session.submit(file, dry_run=True)
    session.cancel("a", now=True)
    session.wait("a")
    assert "inputs.data" in session.restart("a")[0].message
    with pytest.raises(BadInputError, match="is for newton, and not for local"):
        connect("local").submit(file)


def test_a_submit_that_is_cut_at_each_step_queues_the_arm_once(lab, laptop, two_slurms, tally):
    tally(cluster=["newton", "leo"], total=5, pace=0)
    cutter = Cutter(laptop)

    def at_most_one_has_it():
        assert sum((each.root / "c/a/arm.json").exists() for each in two_slurms) <= 1

    def submit():
        lab.write("news.txt", str(cutter.cuts))  # so that there is always something to send
        return lab.submit(expect=None)

    said = cutter.everywhere(submit, at_most_one_has_it)

    assert said.status == 0, said.err
    assert cutter.methods >= {"look", "grounds", "lacking_files", "receive_files", "settle_files", "submit", "twins"}
    lab.wait()
    assert lab.trained() == [1, 2, 3, 4, 5]
    at_most_one_has_it()


def test_the_first_to_start_gets_the_arm_and_a_tick_moves_it_while_it_waits(lab, two_slurms, tally, connect):
    def fill(cluster, hours):
        return cluster.slurm.run(
            "sbatch", "--parsable", "--exclusive", f"--time={hours}:00:00", "-o", "/dev/null", "--wrap", "sleep 9999"
        )

    newton, leo = two_slurms
    blockers = fill(newton, 20), fill(leo, 10)
    until(lambda: all("RUNNING" in each.slurm.queue().values() for each in two_slurms), "both to be full")
    session = connect()
    plan = session.submit(tally(cluster=["newton", "leo"], total=5, pace=0, resources={"time": "10m"}))
    assert (plan.arms[0].cluster, plan.notes[0][:48]) == ("leo", "leo was chosen: newton would start it in 20h, an")
    assert session.tick().moves == []

    newton.slurm.run("scancel", blockers[0])
    until(lambda: not newton.slurm.queue(), "room on newton")
    done = session.tick()

    assert (done.problems, [each[:60] for each in done.moves]) == (
        [],
        ["c/a was moved to newton from leo, where it would have waited"],
    )
    assert [(arm.cluster, arm.state) for arm in session.wait("a")] == [("newton", "completed")]
    assert (lab.trained(), [*leo.slurm.queue()]) == ([1, 2, 3, 4, 5], [blockers[1]])
    assert session.submit(lab.file).arms[0].notes == []


def test_the_laptop_needs_neither_linux_nor_slurm_nor_torch(lab, laptop, two, tally):
    for name in ("sh", "git"):
        (laptop.bin / name).symlink_to(f"/usr/bin/{name}")
    tally(total=3, pace=0)

    def run(*words):
        environment = {**os.environ, "PATH": str(laptop.bin)}
        done = subprocess.run(
            [sys.executable, "-c", NOT_LINUX, *words], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("submit", lab.file, "--hold")
    run("move", "a", "--to", "leo")
    run("resume", "a")
    assert run("logs", "-f", "a").count("update") == 3
    assert run("results", "--group").splitlines()[1].startswith("c/a")
    run("tick")
