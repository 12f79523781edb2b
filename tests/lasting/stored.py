"""Writes what a user of this release would have stored, as `format-N.tar.xz`. Run it once for each new format.

    PYTHONPATH=tests python -m lasting.stored

It holds both databases as SQL, a root with four arms, a bundle, and what the commands said of them. It is made in a
folder with a neutral name, which the tests replace by one of the same length, so that offsets in journals still hold.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from support.postgres import Postgres

from trainonce.storage import FORMAT

MADE_IN = Path("/tmp/format-00000000")
ARMS = ("finished", "held", "restarted", "moved")
SCRIPT = """\
import trainonce

run = trainonce.attach()
total = int((run.checkpoint / "total").read_text()) if run.checkpoint else 0
for update in run.updates(100):
    total += update
    run.report(update, loss=1 / update, lr=0.1)
    if run.should_save():
        with run.saving() as folder:
            (folder / "total").write_text(str(total))
print("total", total)
"""
CAMPAIGN = """\
campaign: kept
cluster: local
root: ../runs
command: python3 train.py {{inputs.data}}
inputs: {data: data.txt}
until: 6
checkpoints: {every: 2}
arms: {finished: {seed: 1}, held: {seed: 2}, restarted: {seed: 3}, moved: {seed: 4}}
"""
TRAINER = """\
campaign: built-in
cluster: local
root: ../runs
trainer: {data: data.txt, model: {gpt: {context: 8}}, schedule: {updates: 4}}
arms: {small: {}}
"""


def looks(arm):
    return [("show", arm), ("updates", arm), ("events", arm)]


def _trainonce(*arguments, database=""):
    environment = {"PATH": f"{MADE_IN}/venv/bin:/usr/bin:/bin", "TRAINONCE_HOME": f"{MADE_IN}/home", "USER": "me"}
    command = [f"{MADE_IN}/venv/bin/python", "-P", "-m", "orchestrator.cli", *map(str, arguments)]
    return subprocess.check_output(
        command, env={**environment, "TRAINONCE_DATABASE_URL": database}, cwd=MADE_IN, text=True
    )


def _live():
    (project := MADE_IN / "project").mkdir()
    (MADE_IN / "venv").symlink_to(sys.prefix)
    for name, text in {"train.py": SCRIPT, "campaign.yaml": CAMPAIGN, "data.txt": "some text " * 9}.items():
        (project / name).write_text(text)
    (MADE_IN / "trainer.yaml").write_text(TRAINER.replace("data.txt", "project/data.txt").replace("../runs", "runs"))
    _trainonce("submit", "trainer.yaml", "--hold")
    _trainonce("submit", project / "campaign.yaml", "--hold")
    for verb in ("resume", "wait"):
        _trainonce(verb, "finished", "restarted", "moved")
    _trainonce("restart", "restarted", "--set", "until=4")
    _trainonce("amend", "finished", "--set", "until=8")
    _trainonce("wait", "restarted", "finished")
    _trainonce("handoff", "moved", "--to", "anyone", "--out", "bundle")
    while any(arm["active"] for arm in json.loads(_trainonce("status", "--json"))):
        _trainonce("tick")


def _dump(name, url, sql):
    said = {
        " ".join(look): json.loads(_trainonce(*look, "--json", database=url)) for arm in ARMS for look in looks(arm)
    }
    (MADE_IN / f"{name}.json").write_text(json.dumps(said))
    (MADE_IN / f"{name}.sql").write_text(sql())


def main():
    MADE_IN.mkdir()
    try:
        _live()
        with closing(sqlite3.connect(MADE_IN / "home/trainonce.db")) as sqlite:
            _dump("sqlite", "", lambda: "\n".join(sqlite.iterdump()))
        with closing(Postgres()) as postgres:
            _trainonce("reindex", "runs", database=(url := postgres.new_database()))
            _dump("postgresql", url, lambda: postgres.dump(url))
        with tarfile.open(Path(__file__).with_name(f"format-{FORMAT}.tar.xz"), "x:xz") as archive:
            for name in sorted(set(os.listdir(MADE_IN)) - {"home", "venv"}):
                archive.add(MADE_IN / name, name, filter=_kept)
    finally:
        shutil.rmtree(MADE_IN)


def _kept(member):
    """Every job makes the runtime anew if it is missing."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if ".trainonce/runtime" in member.name else member


if __name__ == "__main__":
    main()
