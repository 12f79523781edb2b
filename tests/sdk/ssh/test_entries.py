"""Reading and changing the entries of `clusters.yaml`."""

import json

import pytest

from orchestrator.errors import ImpossibleError, SpecError
from orchestrator.sdk.ssh.clusters_file import ClustersFile
from orchestrator.sdk.ssh.entries import read_entries

MINE = """\
# My clusters
leo:   # in Bologna
    ssh: leo
    resources: {account: 007}

# The old one
mars: {ssh: 'mars'}
# That is all
"""


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: {ssh: -oProxyCommand=true}", "must name one host"),
        ("a: {ssh: 'x; true'}", "must name one host"),
        ("a: {ssh: 'x$(true)'}", "must name one host"),
        ("a: {ssh: [x, y]}", "ssh must be"),
        ("a: {ssh: {command: x}}", "must name one host"),
        ("a: {ssh: {host: x, port: 22}}", "goes in ~/.ssh/config"),
        ("local: {ssh: x}", "cannot name a cluster"),
        ("../a: {ssh: x}", "cannot name a cluster"),
        ("a: {ssh: x, paths: {PATH: /bin}}", "cannot be used"),
        ("a: {ssh: x, paths: {DATA: data}}", "must be a folder on that cluster"),
        (json.dumps({f"c{n}": {"ssh": "x"} for n in range(33)}), "At most 32"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(tmp_path, text, said):
    (tmp_path / "clusters.yaml").write_text(text)
    with pytest.raises(SpecError, match=f"clusters.yaml:1: .*{said}"):
        read_entries(tmp_path)


def test_a_first_file_that_cannot_be_read_is_named_and_stops_no_verb(tmp_path, caplog):
    (tmp_path / "clusters.yaml").write_text("newton:\n\tssh: newton\n")
    assert read_entries(tmp_path) == {}
    assert "clusters.yaml:2" in caplog.text


def test_a_file_beside_a_campaign_cannot_choose_a_host(lab):
    lab.write("clusters.yaml", "newton: {ssh: {host: localhost, command: 'true'}}")
    lab.tally(cluster="newton")
    assert f"ssh is read only from {lab.home}/clusters.yaml" in lab.submit(expect=2).err


def test_adding_and_dropping_leave_the_users_lines_link_and_mode(tmp_path):
    (real := tmp_path / "dotfile").write_text(MINE)
    real.chmod(0o640)
    (file := ClustersFile(tmp_path)).path.symlink_to(real)
    file.put("newton", {"ssh": "me@login", "root": "$SCRATCH/a: #b"})
    assert real.read_text() == f'{MINE}newton:\n  ssh: "me@login"\n  root: "$SCRATCH/a: #b"\n'
    file.drop("newton")
    assert real.read_text() == MINE
    file.drop("leo")
    assert real.read_text() == "# My clusters\n\n# The old one\nmars: {ssh: 'mars'}\n# That is all\n"
    assert real.stat().st_mode & 0o777 == 0o640


def test_changing_an_entry_keeps_its_other_keys_and_the_comments(tmp_path):
    (file := ClustersFile(tmp_path)).path.write_text(MINE)
    file.put("leo", {"template": "leonardo"})
    assert [*file.clusters()["leo"].value] == ["ssh", "resources", "template"]
    assert all(each in file.path.read_text() for each in ("# My", "# in Bol", "# The old", "# That", "007", "'mars'"))


@pytest.mark.parametrize("text", ["", "# none yet", "{}", '{\n\t"leo": {"ssh": "leo"}\n}', "newton:\n"])
def test_any_shape_of_file_takes_an_entry_and_gives_it_up(tmp_path, text):
    (file := ClustersFile(tmp_path)).path.write_text(text)
    others = [*read_entries(tmp_path)]
    file.put("newton", {"ssh": "007"})
    assert read_entries(tmp_path)["newton"].host == "007"
    file.drop("newton")
    assert [*file.clusters()] == others


def test_an_entry_that_others_build_on_is_left_to_the_user(tmp_path):
    (file := ClustersFile(tmp_path)).path.write_text(text := "a: &a {ssh: a}\nb: {<<: *a, ssh: b}\n")
    for change in (lambda: file.drop("a"), lambda: file.put("a", {"root": "/x"})):
        with pytest.raises(ImpossibleError, match="Edit it yourself"):
            change()
    assert file.path.read_text() == text
