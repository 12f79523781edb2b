"""Having Slurm run `tick`, on clusters where the probe has found that a job may not submit a job."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from orchestrator.errors import ImpossibleError
from orchestrator.model.observation import queue_key
from orchestrator.model.records import Site
from orchestrator.schedulers.base import exports
from orchestrator.schedulers.slurm import QUERY_TIMEOUT
from trainonce.hashing import hash_json
from trainonce.storage import Storage, write_private

OFFER = "`trainonce tick --install` has Slurm mend a broken chain every 5 minutes."
_EVERY = "*/5 * * * *"


def note_probe(home: Path, cluster: str, site: Site, refusal: str | None, account: str | None) -> None:
    _path(home, cluster, site).parent.mkdir(parents=True, exist_ok=True)
    Storage().replace(_path(home, cluster, site), {"refusal": refusal, "account": account})


def wants_a_tick(home: Path, cluster: str, site: Site) -> bool:
    record = Storage().read(_path(home, cluster, site))
    return bool(record and record["refusal"]) and not (home / "tick.installed").exists()


def install_tick(home: Path, site: Site) -> str:
    """Return what to tell the user. The settings go into a private file, since others can read a job's command."""
    ours = {name: value for name, value in os.environ.items() if name.startswith("TRAINONCE_")}
    variables = exports({**site.environment, **ours, "TRAINONCE_HOME": home})
    tick = shlex.join([sys.executable, "-P", "-m", "orchestrator.cli", "tick"])
    write_private(home / "tick.sh", "\n".join([*variables, f"exec {tick}", ""]))
    line = f"{_EVERY} bash {shlex.quote(str(home / 'tick.sh'))}"
    probes = filter(None, map(Storage().read, sorted(home.glob("probes/*.json"))))
    accounts = [f"--account={each['account']}" for each in probes if each["refusal"] and each.get("account")]
    options = ["--job-name=trainonce-tick", "--time=5", f"--output={home / 'tick.log'}", *accounts[:1]]
    listed = _scrontab("-l")
    if listed.returncode and "no crontab" not in (listed.stdout + listed.stderr).lower():
        raise _refused(listed, line)
    table = "" if listed.returncode else listed.stdout
    if line not in table.splitlines():
        done = _scrontab("-", f"{table.rstrip()}\n#SCRON {shlex.join(options)}\n{line}\n")
        if done.returncode:
            raise _refused(done, line)
    (home / "tick.installed").touch()
    return "Slurm now runs `trainonce tick` every 5 minutes. `scrontab -e` changes or removes that."


def _scrontab(argument: str, table: str = "") -> subprocess.CompletedProcess[str]:
    try:
        command = ["scrontab", argument]
        return subprocess.run(command, input=table, capture_output=True, text=True, timeout=QUERY_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _refused(done: subprocess.CompletedProcess[str], line: str) -> ImpossibleError:
    said = " ".join((done.stderr or done.stdout).split()).rstrip(".")
    return ImpossibleError(
        f"scrontab cannot be used: {said}. Keep `trainonce serve` running, or add this with `crontab -e`: {line}"
    )


def _path(home: Path, cluster: str, site: Site) -> Path:
    return home / "probes" / f"{hash_json([cluster, queue_key('slurm', site)])[:16]}.json"
