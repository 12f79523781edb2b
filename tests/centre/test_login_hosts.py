"""Several login hosts and several users share a home and a root."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from support.centre import BEN, THEIR_GROUP


def test_commands_on_two_hosts_at_once_leave_the_database_whole(centre):
    lab = centre.lab()
    names = [f"arm{number}" for number in range(24)]
    lab.campaign(command="true", arms={name: {"seed": seed} for seed, name in enumerate(names)})
    lab.submit("--hold", names[0])

    batches = [names[1 + start :: 4] for start in range(4)]
    commands = [
        lab.start("submit", lab.file, "--hold", *batch, host=f"login{n % 2 + 1}") for n, batch in enumerate(batches)
    ]

    assert [(status, said.partition("\0")[2]) for status, said in (each.result() for each in commands)] == [(0, "")] * 4
    for lab.host in ("login1", "login2"):
        assert sorted(arm["name"] for arm in lab.json("status")) == sorted(names)
    with closing(sqlite3.connect(lab.home / "trainonce.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_host_that_lacks_the_mount_fails_no_arm(centre):
    lab = centre.lab()
    lab.variables["TRAINONCE_HOME"] = str(lab.notes / "home")
    lab.tally(total=2, resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()

    lab.host = "login-blind"
    assert "could not be seen from login-blind" in lab.cli("tick", expect=1).err
    assert lab.json("status")[0]["state"] == "queued"

    lab.host = "login1"
    shown = lab.show()
    assert (shown["state"], shown["next_step"], lab.events("fail")) == ("queued", None, [])


def test_two_members_of_a_group_train_under_its_root(centre):
    ann, ben, root = centre.lab(), centre.lab("ben", BEN), centre.storage / "group"
    root.mkdir()
    os.chown(root, 0, THEIR_GROUP)
    root.chmod(0o2775)

    for lab in (ann, ben):
        lab.tally(total=2, root=str(root), arms={lab.folder.name: {}})
        lab.submit()

    assert [lab.wait(arm=lab.folder.name)["update"] for lab in (ann, ben)] == [2, 2]
    assert [(root / "c" / name).stat().st_uid for name in ("ann", "ben")] == [ann.uid, ben.uid]


def test_a_host_that_sees_a_races_later_job_before_the_first_takes_it_for_no_purge(own_centre):
    lab = own_centre(nodes=1, cache=60).lab()
    lab.tally(total=2, resources={"sbatch": ["--begin=now+1hour"]})
    lab.submit()
    allocations = Path(lab.show()["directory"], "attempt-1/allocations")
    for number in ("0002", "0003"):
        shutil.copytree(allocations / "0001", allocations / number)

    assert lab.show()["state"] == "queued"
