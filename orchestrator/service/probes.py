"""Remembers, for `submit`, that `doctor --probe` found a cluster whose jobs may not submit jobs."""

import shlex
import sys
from pathlib import Path

from orchestrator.model.records import Site
from orchestrator.schedulers.choose import queue_key
from trainonce.hashing import hash_json
from trainonce.storage import Storage


def note_probe(home: Path, cluster: str, site: Site, refusal: str | None) -> None:
    _path(home, cluster, site).parent.mkdir(parents=True, exist_ok=True)
    Storage().replace(_path(home, cluster, site), {"refusal": refusal})


def cron_notes(home: Path, cluster: str, site: Site) -> list[str]:
    record = Storage().read(_path(home, cluster, site))
    return [f"On this cluster a job may not submit a job. {tick_advice(home)}"] if record and record["refusal"] else []


def tick_advice(home: Path) -> str:
    """Cron has next to no environment. The arms know their own PATH and cluster."""
    line = f"TRAINONCE_HOME={shlex.quote(str(home))} {shlex.join([sys.executable, '-m', 'orchestrator.cli', 'tick'])}"
    return f"Keep `trainonce serve` running, or add this with `crontab -e`: */5 * * * * {line}"


def _path(home: Path, cluster: str, site: Site) -> Path:
    return home / "probes" / f"{hash_json([cluster, queue_key('slurm', site)])[:16]}.json"
