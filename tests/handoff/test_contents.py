import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

from trainonce.hashing import hash_file

TOKEN, INHERITED = "hf_Zq81SecretSecret", "Wb71KeyFromTheShell"
GITHUB = "a1" * 18


@pytest.fixture
def handed_off(lab, bundle, finished):
    lab.tally(total=20, until=10, checkpoints={"every": 5})
    output = finished(5, 10)
    (output / "odd \\ name\n.txt").write_text("kept")
    (output / "empty").mkdir()
    (output / "best").symlink_to(output / "checkpoint-5")
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)
    return bundle / "arm/attempt-1/output"


def test_what_hubs_and_desktops_add_is_ignored_and_a_damaged_checkpoint_falls_back(lab, there, bundle, handed_off):
    for name in (
        ".gitattributes",
        ".cache/huggingface/x",
        "arm/control/000009.json",
        handed_off / "checkpoint-5/.DS_Store",
    ):
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle / name).write_text("extra")
    (bundle / "README.md").write_text("---\nlicense: mit\n---\n")
    (bundle / "SHA256SUMS").write_bytes((bundle / "SHA256SUMS").read_bytes().replace(b"\n", b"\r\n"))
    damaged = handed_off / "checkpoint-10/rank-0"
    damaged.write_text(damaged.read_text()[::-1])

    with there:
        said = there.cli("adopt", bundle).out
        output = Path(there.wait()["output"])
        there.assert_weights(10)
        assert "checkpoint-10 is damaged" in said
        assert "Fell back to update 5" in said
        assert "Fell back" in there.events("adopt")[0]
    assert lab.trained() == [6, 7, 8, 9, 10]
    assert ((output / "odd \\ name\n.txt").read_text(), (output / "empty").is_dir()) == ("kept", True)
    assert (output / "best").resolve() == output / "checkpoint-5"
    assert not list(output.rglob(".DS_Store"))


@pytest.mark.service
def test_a_damaged_or_overreaching_bundle_is_refused_and_leaves_nothing(lab, there, bundle, handed_off):
    outside = lab.write("outside", "x")

    def append(path, text):
        path.write_text(path.read_text() + text)

    def link_out(path):
        path.unlink()
        path.symlink_to(lab.project / "tally.py")

    def link_then_file(folder):
        record = json.loads((folder / "bundle.json").read_text())
        before = hash_file(folder / "bundle.json")
        (folder / "bundle.json").write_text(json.dumps({**record, "links": {"code": str(lab.project)}}))
        (folder / "SHA256SUMS").write_text(
            (folder / "SHA256SUMS").read_text().replace(before, hash_file(folder / "bundle.json"))
        )

    cases = [
        (lambda at: append(at / "code/tally.py", "#"), 1, "code/tally.py has changed"),
        (lambda at: (at / "code/tally.py").write_text("version https://git-lfs"), 1, "git lfs pull"),
        (lambda at: (at / "arm/attempt-1/allocations/0001/journal.jsonl").unlink(), 1, "journal.jsonl is missing"),
        (lambda at: append(at / "arm/arm.json", " "), 1, "arm/arm.json has changed"),
        (lambda at: [path.unlink() for path in at.rglob("rank-0")], 1, "no valid checkpoint"),
        (
            lambda at: (at / "SHA256SUMS").write_text((at / "SHA256SUMS").read_text().split("\n", 1)[1]),
            1,
            "not the list",
        ),
        (lambda at: append(at / "SHA256SUMS", f"{hash_file(outside)}  ../project/outside\n"), 2, "leads out"),
        (lambda at: append(at / "SHA256SUMS", f"{hash_file(outside)}  {outside}\n"), 2, "leads out"),
        (lambda at: link_out(at / "code/tally.py"), 2, "leads out"),
        (link_then_file, 2, "leads out"),
        (lambda at: (at / "SHA256SUMS").unlink(), 2, "not a bundle"),
    ]
    for number, (spoil, status, words) in enumerate(cases):
        copy = shutil.copytree(bundle, lab.folder / f"copy-{number}")
        spoil(copy)
        with there:
            assert words in there.cli("adopt", copy, expect=status).err
            assert there.json("status") == []
        assert [*copy.glob("receipt-*"), *(path for path in there.project.glob("runs/c/*") if path.is_dir())] == []


def test_no_secret_goes_in_and_the_other_side_gives_them_again(lab, there, bundle, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", INHERITED)
    lab.write(".env", "OTHER_SECRET=unknown-to-us")
    lab.write("settings.py", f"token = '{TOKEN}'")
    env = {"HF_TOKEN": TOKEN, "DB_PASSWORD": "pw1", "EOS_TOKEN": "<|endoftext|>", "DB": "pg://me:in-a-url-9@host/db"}
    env |= {"LABEL_KEY": "category_id", "AWS_SECRET_ACCESS_KEY": "/JalrXUtn9", "MY_PASSWORD": "$uperS3cret"}
    lab.write("deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\nunknown-to-us")
    lab.write("labels.py", "print('category_id')")
    leak = "env; cp settings.py {{output}}; (echo $HF_TOKEN; head -c9 /dev/zero) >{{output}}/run.bin; python3"
    lab.tally(total=4, until=2, launcher=leak, env=env, setup=f"export OTHER_API_KEY=from-the-setup # ghp_{GITHUB}")
    lab.submit()
    digest = lab.wait()["digest"]

    made = lab.json("handoff", "a", "--to", "anyone", "--out", bundle)

    everything = b"".join(path.read_bytes() for path in bundle.rglob("*") if path.is_file())
    for secret in (
        TOKEN,
        INHERITED,
        "unknown-to-us",
        "pw1",
        "in-a-url-9",
        "from-the-setup",
        "JalrXUtn9",
        "uperS3",
        GITHUB,
    ):
        assert secret.encode() not in everything
    assert (len(made["withheld"]), (bundle / "code/labels.py").read_text()) == (8, "print('category_id')")
    with there:
        assert "needs DB_PASSWORD, HF_TOKEN, LABEL_KEY, URL_PASSWORD_1" in there.cli("adopt", bundle, expect=2).err
        monkeypatch.setenv("HF_TOKEN", "hf_AnotherToken4There")
        given = ("--set", "env.DB_PASSWORD=007", "--set", "env.URL_PASSWORD_1=x", "--set", "env.LABEL_KEY=category_id")
        assert "OTHER_API_KEY was withheld and is not set" in there.cli("adopt", bundle, *given, "--set", "until=4").out
        shown = there.wait()
        there.cli("submit", lab.file, "--hold", "--set", "campaign=fresh", "--set", "seed=1", "--set", "root=runs")
        assert there.show("fresh/a")["code_digest"] == shown["code_digest"]
        assert len(list(there.project.glob("runs/.trainonce/code/*/.env"))) == 1
    log = max(Path(shown["directory"]).glob("attempt-1/allocations/*/output-0.log")).read_text()
    assert all(line in log for line in ("HF_TOKEN=hf_AnotherToken4There", "DB_PASSWORD=007", "EOS_TOKEN=<|endoftext|>"))
    assert Path(shown["output"], "settings.py").read_text() == "token = 'hf_AnotherToken4There'"
    assert (shown["digest"], lab.trained()) == (digest, [1, 2, 3, 4])


@pytest.mark.service
def test_a_secret_in_a_checkpoint_stops_the_bundle_until_it_is_allowed(lab, bundle, finished):
    lab.tally(total=2, env={"HF_TOKEN": TOKEN})
    (finished(2) / "checkpoint-2/arguments").write_text(TOKEN)
    lab.cli("reseal", "a", "--accept", "as if the script had saved it")

    assert "--not-secret HF_TOKEN" in lab.cli("handoff", "a", "--to", "anyone", "--out", bundle, expect=3).err
    assert (list(bundle.rglob("arguments")), "run it again" in lab.show()["next_step"]) == ([], True)
    assert (
        lab.json("handoff", "a", "--to", "anyone", "--out", bundle, "--not-secret", "HF_TOKEN")["arm"]["next_step"]
        is None
    )


def test_inputs_come_along_or_are_found_by_digest_and_get_their_new_paths(lab, there, bundle):
    old, new = lab.folder / "old", lab.folder / "new"
    old.mkdir()
    (old / "tokens.bin").write_bytes(bytes(2 << 20))
    (old / "a.png").touch()
    lab.write(
        "data/train.jsonl",
        json.dumps({"image": f"{old}/a.png"}) + f'\n{{"image": "{old}/b.png", "near": "{old}er/c"}}\n',
    )
    inputs = {"manifest": "data/train.jsonl", "tokens": str(old / "tokens.bin")}
    lab.tally(
        total=4,
        until=2,
        inputs=inputs,
        launcher=f"cp data/train.jsonl {{{{output}}}}; echo . >>state; cp state {old}; python3",
    )
    lab.submit()
    digest = lab.wait()["digest"]
    assert f"--map {old}=NEW" in lab.cli("handoff", "a", "--to", "anyone", "--out", bundle, "--inputs-up-to", "1M").out
    assert (list(bundle.rglob("tokens.bin")), len(list(bundle.rglob("inputs/*/train.jsonl")))) == ([], 1)
    old.rename(new)
    mapped = ("adopt", bundle, "--map", f"{old}/={new}", "--check-paths", "--set", "until=3")

    with there:
        assert "The input tokens was not found" in there.cli("adopt", bundle, expect=2).err
        assert (
            f"1 of the 2 new paths in the input manifest do not exist, such as {new}/b.png"
            in there.cli(*mapped, expect=2).err
        )
        (new / "b.png").touch()
        said = there.cli(*mapped).out
        seen = Path(there.wait()["output"], "train.jsonl")
        assert seen.read_text() == f'{{"image": "{new}/a.png"}}\n{{"image": "{new}/b.png", "near": "{old}er/c"}}\n'
        assert f"was {hash_file(lab.project / 'data/train.jsonl')} and is now {hash_file(seen)}" in said
        assert (there.show()["digest"], (new / "state").read_text()) == (digest, ".\n" * 2)
        assert "Nothing to change" in there.cli("amend", "a", "--set", "until=3").out
        there.cli("amend", "a", "--set", "until=4", "--set", "env.A=1", "--accept", "from the code that came with it")
        assert re.findall(r"[:;] ([\w.]+): ", there.events("amend")[0]) == ["env.A", "until", "code"]
        there.wait()
    assert lab.trained() == [1, 2, 3, 4]


@pytest.mark.service
def test_what_the_old_cluster_gave_stays_behind_and_the_number_of_ranks_stays(lab, there, bundle):
    lab.write(
        "clusters.yaml", "old: {scheduler: local, setup: module load x, resources: {partition: p, time: 1h, gpus: 2}}"
    )
    there.write(
        "clusters.yaml",
        "new: {scheduler: local, root: scratch, resources: {account: b, time: 2h, memory: 1G, gpus: 4}}",
    )
    lab.tally(cluster="old", resources={"memory": "9G", "account": "a"})
    lab.submit("--hold")
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)

    with there:
        assert "from 2 to 4" in there.cli("adopt", bundle, "--set", "resources.gpus=4", expect=3).err
        assert "amend --accept" in there.cli("adopt", bundle, "--set", "params.x=1", expect=3).err
        there.cli("adopt", bundle, "--hold", "--set", "cluster=new")
        shown = there.show()
        there.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "back")
    given = {key: value for key, value in shown["resources"].items() if value}
    assert given == {"nodes": 1, "gpus": 2, "memory": "9G", "time": "2h", "account": "b", "shorten": True}
    assert shown["directory"] == str(there.project / "scratch/c/a")
    assert json.loads((lab.folder / "back/spec.json").read_text())["setup"] == []
    lab.cli("adopt", lab.folder / "back", "--hold")
    assert (lab.show()["cluster"], lab.show()["resources"]["partition"]) == ("old", "p")


@pytest.mark.service
def test_an_adoption_may_change_the_ranks_and_leaves_the_old_partitions_behind(lab, there, bundle):
    there.write("clusters.yaml", "new: {scheduler: local, resources: {partition: q}}")
    lab.write("train.py", "import trainonce\ntrainonce.attach(any_world_size=True)")
    shapes = {"ranks": 2, "alternatives": [{"partition": "p", "time": "1h"}, {"time": "2h"}]}
    lab.campaign(command="torchrun --nproc_per_node={{ranks}} train.py", resources=shapes)
    lab.submit("--hold")
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)

    with there:
        wider = ("adopt", bundle, "--hold", "--set", "cluster=new", "--set", "resources.ranks=4")
        assert "Add `--accept REASON`" in there.cli(*wider, expect=3).err
        said = there.cli(*wider, "--accept", "larger nodes").out
        assert ("on 4 ranks, at the global batch that its settings give on 2" in said, "stay behind" in said) == (
            True,
        ) * 2
        assert (there.show()["resources"]["alternatives"], "larger nodes" in there.story()) == ([{"time": "2h"}], True)
        there.cli("handoff", "a", "--to", "anyone", "--out", lab.folder / "back")
    assert "from 4 to 2" in lab.cli("adopt", lab.folder / "back", "--hold", expect=3).err
    assert "on 2 ranks" in lab.cli("adopt", lab.folder / "back", "--hold", "--accept", "home again").out


@pytest.fixture
def usual_patience(monkeypatch):
    """With the tests' short lease, a save at rest is sealed after a second, whether the libraries are listed or not."""
    monkeypatch.delenv("TRAINONCE_LEASE_TTL")


def test_a_script_that_ends_before_its_libraries_are_listed_still_has_them_in_its_bundle(lab, bundle, usual_patience):
    lab.write("slow.sh", '[[ $* != *trainonce.versions* ]] || sleep 2; exec "$@"')
    lab.plain("--total {{until}} --every 2", until=2, wrap="bash slow.sh")
    lab.submit()
    lab.wait()

    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)

    assert "Python" in json.loads((bundle / "bundle.json").read_text())["versions"]


def test_other_library_versions_are_a_warning(lab, there, bundle, usual_patience):
    lab.plain("--total {{until}} --every 2", until=2)
    lab.submit()
    lab.wait()
    lab.cli("handoff", "a", "--to", "anyone", "--out", bundle)
    torch = json.loads((bundle / "bundle.json").read_text())["versions"].get("torch")
    there.write("site/torch-0.1.dist-info/METADATA", "Name: torch\nVersion: 0.1\n")
    there.variables["PYTHONPATH"] = str(there.project / "site")

    with there:
        assert (
            f"written with torch {torch}, and here there is 0.1" in there.cli("adopt", bundle, "--set", "until=4").out
        )
        assert f"written with torch {torch}, and this job has 0.1" in there.wait()["warnings"][0]


@pytest.mark.service
def test_without_room_or_a_free_folder_the_arm_is_left_as_it_is(lab, bundle):
    lab.tally()
    lab.submit("--hold")

    with mock.patch("shutil.disk_usage", lambda _: mock.Mock(free=10)):
        assert (
            "are free. The arm was left as it is"
            in lab.cli("handoff", "a", "--to", "anyone", "--out", bundle, expect=1).err
        )
    assert "not an empty folder" in lab.cli("handoff", "a", "--to", "anyone", "--out", lab.project, expect=3).err
    assert (lab.show()["state"], bundle.exists()) == ("held", False)


def test_a_failed_arm_is_adopted_on_hold_and_a_bundle_is_no_part_of_the_code(lab, there):
    lab.tally(total=4, arms={"a": {}, "b": {"seed": 1}})
    lab.plant("nan-2")
    lab.submit("a")
    code = lab.wait("failed")["code_digest"]
    lab.cli("handoff", "a", "--to", "anyone", "--out", lab.project / "bundle")
    lab.submit("b", "--hold")

    with there:
        assert "held, as it had failed: The loss at update 2" in there.cli("adopt", lab.project / "bundle").out
        assert there.show()["state"] == "held"
    assert lab.show("b")["code_digest"] == code
