import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.armdir import ignored
from orchestrator.errors import BadInputError
from orchestrator.spec.identity import snapshot


@pytest.mark.parametrize("repository", [True, False])
def test_it_leaves_out_what_git_ignores_and_what_is_not_code(lab, repository):
    for name in (
        "train.py",
        "pkg/ü b.py",
        "pkg/x.log",
        "wandb/run",
        "__pycache__/x.pyc",
        "env/pyvenv.cfg",
        "data/tokens",
    ):
        lab.write(name, name)
    lab.write(".gitignore", "*.log\nwandb/\n")
    lab.write("other-campaign.yaml", "campaign: other\n")
    lab.write("vendored/lib.py", "")
    subprocess.run(["git", "init", "-q", lab.project / "vendored"], check=True)
    if repository:
        subprocess.run(["git", "init", "-q", lab.project], check=True)

    tree = snapshot.scan(lab.project, inputs=[lab.project / "data"], leave_out=[])

    assert sorted(tree.files) == [".gitignore", "other-campaign.yaml", "pkg/ü b.py", "train.py", "vendored/lib.py"]
    assert (sorted(tree.inputs), tree.ignored) == (["data", "env"], ["pkg/x.log", "wandb"])


def test_only_the_files_that_the_campaign_was_read_from_are_left_out(lab, arms):
    def resolved():
        return arms("{include: common.yaml, cluster: mine, command: run --config bandit.yaml, arms: {a: }}")["a"]

    settings = {"bandit.yaml": "arms: 10", "ads.json": '{"arms": {"left": {"p": 1}}}', "k/clusters.yaml": "k: 3"}
    read = {"common.yaml": "campaign: c", "clusters.yaml": "mine: {template: own}", "slurm_templates/own.yaml": ""}
    for name, text in {**settings, **read, "other.yaml": "campaign: d\ncommand: x\narms: {b: }"}.items():
        lab.write(name, text)
    before = resolved()
    assert (before.snapshot.left_out, before.snapshot.files) == (sorted([*read, "campaign.yaml", "runs"]), 4)
    assert list(before.science["files"]) == ["bandit.yaml"]

    lab.write("other.yaml", "campaign: d\ncommand: x\narms: {renamed: }")
    assert resolved().code_digest == before.code_digest
    for name, text in settings.items():
        before = resolved()
        lab.write(name, text.replace("1", "2").replace("3", "4"))
        assert resolved().code_digest != before.code_digest


@pytest.mark.processes
def test_what_git_ignores_is_there_for_the_script_and_later_code_is_not(lab):
    for name in ("data/char/prepare.py", "data/char/train.bin", "cache/a/b", "out/old", "logs/kept"):
        lab.write(name, name)
    lab.write(".gitignore", "*.bin\ncache/\nout/\nlogs/\n")
    (lab.project / "empty").mkdir()
    look = "cat data/char/*.bin cache/a/b logs/kept; touch empty/new out/new logs/mine/new; ls"
    lab.campaign(command=look, links={"out": "{{output}}", "logs/mine": "{{output}}/logs"})

    assert (
        "linked into the working folder, or copied if it is small: cache, data/char/train.bin, logs."
        in lab.submit("--hold").out
    )
    lab.write("data/char/val.bin", "made while it waited")
    lab.write("later.py", "")
    lab.cli("resume", "a")

    lab.wait()
    *_, first, rest = lab.cli("logs", "a").out.partition("data/char/train.bin")
    assert first + rest == "data/char/train.binmade while it waitedcache/a/blogs/keptcache\ndata\nempty\nlogs\nout\n"
    untouched = {name: os.listdir(lab.project / name) for name in ("empty", "out", "logs")}
    assert untouched == {"empty": [], "out": ["old"], "logs": ["kept"]}


def test_arms_that_share_code_share_one_copy_which_later_edits_do_not_reach(lab):
    lab.write("train.py", "first")
    lab.campaign(command="true {{seed}}", seeds=[1, 2, 3])
    lab.submit("--hold")
    lab.campaign(command="true {{seed}}", seeds=[1, 2, 3, 4])
    lab.submit("--hold")
    lab.write("train.py", "second")

    [stored] = (lab.project / "runs/.trainonce/code").glob("*/")
    assert {path.name: path.read_text() for path in stored.iterdir()} == {"train.py": "first"}


def test_a_file_that_changes_during_the_copy_is_refused(lab):
    lab.write("train.py", "first")
    tree = snapshot.scan(lab.project, [], [])
    lab.write("train.py", "second")

    with pytest.raises(BadInputError, match=r"train\.py changed"):
        tree.store(lab.folder / "root", lab.home)
    assert not list((lab.folder / "root/.trainonce/code").iterdir())


def test_data_in_the_code_folder_is_refused_by_name(lab):
    with lab.write("tokens.bin", "").open("r+b") as file:
        file.truncate(2 * snapshot.MAX_BYTES)
    lab.campaign(command="true")
    assert "tokens.bin (2 GB)" in lab.submit(expect=2).err


@pytest.mark.processes
def test_what_an_arm_writes_in_an_ignored_folder_stays_its_own_and_out_of_its_bundle_unless_it_wrote_it(lab):
    before = {"out/model.bin": "precious", "mine/notes.txt": "precious", "mine/tokens.bin": "data", "key.json": "key"}
    for name, text in {**before, ".gitignore": "out/\nmine/\nkey.json\n"}.items():
        lab.write(name, text)
    write = (
        "ls out mine; cat mine/* key.json; for f in out/model.bin mine/notes.txt mine/new; do echo {{seed}} >$f; done"
    )
    lab.campaign(command=write, seeds=[1, 2], policy={"max_running": 1})
    lab.submit()

    work = next(Path(lab.wait(arm="a-s1")["directory"]).glob("attempt-1/work-*"))
    lab.wait(arm="a-s2")

    assert lab.cli("logs", "a-s1").out == lab.cli("logs", "a-s2").out
    assert lab.cli("logs", "a-s2").out.endswith("out:\nmodel.bin\npreciousdatakey")
    assert {name: (lab.project / name).read_text() for name in before} == before
    assert ((work / "mine/tokens.bin").is_symlink(), (lab.project / "mine/new").exists()) == (True, False)
    assert "key.json" in lab.cli("handoff", "a-s1", "--to", "anyone", "--out", lab.folder / "bundle").out
    sent = {path.name for path in (lab.folder / "bundle").glob("arm/attempt-1/work-*/**/*") if path.is_file()}
    assert sent == {"model.bin", "notes.txt", "new"}


def test_very_many_ignored_files_cost_an_arm_only_a_few(lab):
    crowds = ("images/train/{}.txt", "outputs/{}.txt", "data/{}.npy", "logs/{}.out", "slurm-{}.out")
    for number in range(ignored.MAX_IN_A_FOLDER + 1):
        for name in crowds:
            lab.write(name.format(number), "")
    lab.write("logs/state.json", "")
    stored, work = lab.folder / "stored", lab.folder / "work"
    for folder in (lab.project, stored, work):
        for name in ("data", "logs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / ".gitkeep").touch()
        (folder / ".gitignore").write_text("images/\noutputs/\n*.npy\n*.out\n*.json\n")

    for _ in range(2):
        ignored.Ignored(lab.project, work).provide(stored, [])

        made = {path.relative_to(work).as_posix(): path.is_symlink() for path in work.rglob("[!.]*")}
        own = dict.fromkeys(["images", "logs", "logs/state.json"], False)
        assert made == own | dict.fromkeys(["images/train", "outputs", "data"], True)
    assert len(list((lab.project / "data").iterdir())) == ignored.MAX_IN_A_FOLDER + 2


def test_a_script_or_named_settings_that_git_ignores_are_code_all_the_same(lab, arms):
    for name in ("local_paths.py", "scratch/try.py", "scratch/other.py", "mine.yaml", "unnamed.yaml"):
        lab.write(name, "")
    lab.write(".gitignore", "local_*\nscratch/\n*.yaml\n")
    spec = arms("{campaign: c, command: python scratch/try.py --config mine.yaml, arms: {a: }}")["a"]
    assert spec.snapshot.unversioned == ["local_paths.py", "mine.yaml", "scratch/try.py"]
    assert list(spec.science["files"]) == ["mine.yaml", "scratch/try.py"]
