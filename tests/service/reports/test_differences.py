"""What differs between two arms, in their settings and in their code."""

import shutil

import pytest

from orchestrator.armdir.privacy import outline
from orchestrator.model.arm import ArmSpec
from orchestrator.model.records import ArmRecord
from orchestrator.service.reports import code_differences
from orchestrator.store.database import Database
from orchestrator.store.queries import get_arm

SECRET = "open-sesame-123"


def submit(lab, name, **keys):
    lab.campaign(command="true", arms={name: keys})
    lab.submit("--hold")


def differences(api, left="c/a", right="c/b", **options):
    return api.get("/api/v1/differences", params={"left": left, "right": right}, **options).json()


def files(api, **options):
    return {each.pop("path"): each for each in differences(api, **options)["code"]["files"]}


def snapshot_of(lab, name):
    with Database(f"sqlite:///{lab.home}/trainonce.db").read() as session:
        return ArmSpec.model_validate(get_arm(session, "c", name).spec).code_folder


@pytest.fixture
def edited(lab):
    """Two arms, between which the code was edited."""
    lab.write("same.py", "pass\n")
    lab.write("gone.py", "old\n")
    lab.write("train.py", f"key = '{SECRET}'\nrate = 1\n")
    submit(lab, "a", env={"MY_TOKEN": SECRET})
    (lab.project / "gone.py").unlink()
    lab.write("train.py", f"key = '{SECRET}'\nrate = 2\n")
    lab.write("weights.bin", "\0\1")
    (lab.project / "outside").symlink_to(lab.write("../private.txt", "not code"))
    submit(lab, "b")


def test_settings_stand_side_by_side_with_exact_numbers_and_no_secret(lab, api):
    submit(lab, "a", params={"id": 2**53 + 1, "same": 1}, env={"MY_TOKEN": SECRET}, until=5)
    submit(lab, "b", params={"id": 2**53, "same": 1}, until=5, **{"from": "a@2"})
    found = differences(api)
    assert [tuple(each.values()) for each in found["settings"]] == [
        ("from", None, "update 2 of c/a", True),
        ("params.id", "9007199254740993", "9007199254740992", True),
        ("env.MY_TOKEN", "********", None, False),
    ]
    assert found["code"] == {"same": True, "files": [], "notes": []}
    assert [differences(api, right=name)["status"] for name in ("c", "c/nobody")] == [422, 404]


def test_code_is_a_diff_that_masks_secrets_names_binaries_and_follows_no_link(lab, api, edited):
    assert {path: tuple(each.values()) for path, each in files(api).items()} == {
        "gone.py": ("removed", ["@@ -1 +0,0 @@", "-old"], None),
        "outside": ("added", ["@@ -0,0 +1 @@", f"+(a link to {lab.folder}/private.txt)"], None),
        "train.py": ("changed", ["@@ -1,2 +1,2 @@", " key = '********'", "-rate = 1", "+rate = 2"], None),
        "weights.bin": ("added", [], "It is binary, so it is only named."),
    }


def test_a_reader_is_told_which_files_differ_and_none_of_their_text(lab, api, edited):
    reader = {"Authorization": f"Bearer {lab.cli('token', 'create', 'guest').out.strip()}"}
    code = differences(api, headers=reader)["code"]
    assert [each["diff"] for each in code["files"]] == [[]] * 4
    assert "only a write token" in code["notes"][0]


def test_each_limit_is_stated_where_it_cuts(api, edited, monkeypatch):
    for limit, value, path, said in (
        ("MAX_LINE_LENGTH", 15, "train.py", "cut at 15 characters"),
        ("MAX_DIFF_LINES", 3, "train.py", "Only the first 3 lines"),
        ("MAX_FILE_LINES", 1, "train.py", "over 1 lines"),
        ("MAX_FILE_BYTES", 10, "train.py", "only named"),
        ("MAX_ALL_LINES", 2, "outside", "diffs above have 2 lines"),
    ):
        monkeypatch.setattr(code_differences, limit, value)
        assert said in files(api)[path]["remark"]
    monkeypatch.setattr(code_differences, "MAX_FILES", 1)
    code = differences(api)["code"]
    assert (len(code["files"]), code["notes"]) == (1, ["More files differ. These are the first 1."])


def test_a_purged_file_is_not_taken_for_a_new_one(lab, api, edited):
    (snapshot_of(lab, "a") / "same.py").unlink()
    assert (files(api)["same.py"]["change"], files(api)["train.py"]["change"]) == ("unknown", "changed")
    assert differences(api)["code"]["notes"] == ["The copy of the code of c/a lacks 1 file, as after a purge."]
    shutil.rmtree(snapshot_of(lab, "a"))
    assert "code of c/a is gone" in differences(api)["code"]["notes"][0]


def test_of_another_users_arm_only_its_outline_is_compared(lab, api):
    submit(lab, "a", params={"lr": 1, "data": "x"})
    lab.write("train.py", "pass\n")
    submit(lab, "b", params={"lr": 2, "data": "x"})
    with Database(f"sqlite:///{lab.home}/trainonce.db").write() as session:
        row = get_arm(session, "c", "b")
        row.spec = outline(ArmRecord.model_validate(row.record))["spec"]
    found = differences(api)
    assert [each["key"] for each in found["settings"]] == ["params.lr"]
    assert "c/b is another user's" in found["notes"][0]
    assert found["code"]["notes"] == ["c/b is another user's, so its code cannot be read."]
