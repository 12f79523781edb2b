import subprocess

import pytest

from orchestrator.errors import BadInputError
from orchestrator.spec import snapshot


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

    assert sorted(tree.files) == [".gitignore", "pkg/ü b.py", "train.py", "vendored/lib.py"]
    assert sorted(tree.inputs) == ["data", "env"]


def test_arms_that_share_code_share_one_copy_which_later_edits_do_not_reach(lab):
    lab.write("train.py", "first")
    lab.campaign(command="true {{seed}}", seeds=[1, 2, 3])
    lab.submit("--hold")
    lab.campaign(command="true {{seed}}", seeds=[1, 2, 3, 4])
    lab.submit("--hold")
    lab.write("train.py", "second")

    [stored] = (lab.project / "runs/.trainonce/code").iterdir()
    assert {path.name: path.read_text() for path in stored.iterdir()} == {"train.py": "first"}


def test_a_file_that_changes_during_the_copy_is_refused(lab):
    lab.write("train.py", "first")
    tree = snapshot.scan(lab.project, [], [])
    lab.write("train.py", "second")

    with pytest.raises(BadInputError, match=r"train\.py changed"):
        tree.store(lab.folder / "root")
    assert not list((lab.folder / "root/.trainonce/code").iterdir())


def test_data_in_the_code_folder_is_refused_by_name(lab):
    with lab.write("tokens.bin", "").open("r+b") as file:
        file.truncate(2 * snapshot.MAX_BYTES)
    lab.campaign(command="true")
    assert "tokens.bin (2 GB)" in lab.submit(expect=2).err
