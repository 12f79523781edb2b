"""What submitting again does. On SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import ConflictError
from orchestrator.schemas.bodies import SubmitBody
from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings

pytestmark = pytest.mark.usefixtures("database_url")


def held(lab, *arguments, expect=0, **keys):
    lab.campaign(**{"command": "true train.py", "params": {"lr": 0.1}, **keys})
    return lab.submit("--hold", *arguments, expect=expect)


def names(lab):
    return [arm["name"] for arm in lab.json("status")]


def test_the_same_science_queues_nothing_and_says_what_else_differs(lab):
    held(lab)
    lab.write("helper.py", "new")

    said = held(lab, resources={"memory": "2G"}).out

    assert all(part in said for part in ('resources.memory: (not set) -> "2G"', "code: ", "amend", "trainonce resume"))
    assert (names(lab), lab.show()["resources"]["memory"]) == (["a"], None)


def test_other_science_under_the_same_name_is_a_conflict_that_records_nothing(lab):
    lab.write("train.py", "first")
    held(lab)
    lab.write("train.py", "second")

    said = held(lab, params={"lr": 0.2}, arms={"new": {"seed": 1}, "a": {}}, expect=3).err

    assert ("params.lr: 0.1 -> 0.2" in said, "files.train.py" in said, names(lab)) == (True, True, ["a"])


def test_a_twin_is_a_conflict_unless_a_reason_is_given(lab):
    held(lab)
    lab.file = lab.project / "copy.yaml"
    assert "same science and code as c/a" in held(lab, campaign="d", arms={"b": {}}, expect=3).err

    held(lab, "--duplicate", "check the hardware", campaign="d", arms={"b": {}})

    assert lab.show("b")["duplicate_reason"] == "check the hardware"
    assert lab.events("submitted", "b") == ["Submitted as a duplicate of c/a: check the hardware"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_another_campaign_file_is_no_change_of_code_however_it_was_saved(lab, encoding):
    held(lab)
    (lab.project / "other.yaml").write_bytes("# old\rcampaign: d\rarms: {}".encode(encoding))
    assert "same science and code as c/a" in held(lab, arms={"b": {}}, expect=3).err


def test_twins_within_one_file_are_caught(lab):
    assert "c/b has the same science and code as c/a" in held(lab, arms={"a": {}, "b": {}}, expect=3).err


def test_the_same_science_with_other_code_is_allowed_and_pointed_out(lab):
    held(lab)
    lab.write("helper.py", "fixed")
    assert "c/a has the same science, with other code" in held(lab, arms={"b": {}}).out


def test_another_installation_cannot_take_an_arms_directory(lab, monkeypatch):
    held(lab)
    monkeypatch.setenv("TRAINONCE_DATABASE_URL", f"sqlite:///{lab.folder}/other.db")
    assert "already holds an arm" in held(lab, expect=3).err


@pytest.mark.parametrize("same_name", [True, False])
def test_of_submits_at_the_same_moment_one_records_the_arm(lab, same_name):
    def submit(number):
        spec = {
            "campaign": "c",
            "cluster": "local",
            "command": "true",
            "arms": {"a" if same_name else f"a{number}": {}},
        }
        with Service(open_context(InstallationSettings.load(), "test")) as service:
            try:
                return service.submit(SubmitBody(spec=spec, base_dir=str(lab.project), hold=True)).arms[0].new
            except ConflictError:
                return "conflict"

    lab.json("status")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(submit, range(8)))

    assert sorted(results, key=str) == sorted([True, *[False if same_name else "conflict"] * 7], key=str)
    assert len(names(lab)) == 1


def test_a_directory_that_is_gone_is_reported_and_never_made_again(lab):
    held(lab)
    (lab.project / "runs").rename(lab.folder / "unmounted")

    held(lab)

    assert "arm.json is missing" in lab.show()["reason"]
    assert "arm.json is missing" in lab.cli("resume", "a", expect=1).err
    assert not (lab.project / "runs/c/a").exists()
    (lab.folder / "unmounted").rename(lab.project / "runs")
    assert lab.show()["state"] == "held"


def test_a_version_with_a_zero_at_its_end_is_another_experiment(lab):
    lab.campaign(command="true {{params.python}}")
    lab.submit("--hold", "--set", "params.python=3.1")
    assert 'params.python: 3.1 -> "3.10"' in lab.submit("--set", "params.python=3.10", expect=3).err
