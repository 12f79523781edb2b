"""What `doctor --probe` runs on each node: python -m orchestrator.doctor.on_node FOLDER NODES"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from orchestrator.model.records import Site
from orchestrator.schedulers.base import clean_environment
from trainonce.storage import Storage

ROUNDS = 50


def main(folder: Path, nodes: int) -> None:
    storage, node = Storage(), int(os.environ.get("SLURM_PROCID", 0))
    site = Site.model_validate(storage.read(folder / "site.json"))
    report: dict[str, object] = {}
    try:
        storage.replace(folder / f"here-{node}", {})
        _await([folder / f"here-{other}" for other in range(nodes)], site.lease_ttl)
        report["won"] = [
            number for number in range(ROUNDS) if storage.create(folder / f"race-{number}", {"node": node})
        ]
        (draft := folder / f"draft-{node}").mkdir()
        storage.replace(draft / "file", {})
        storage.move(draft, folder / f"renamed-{node}")
        report["lag"] = _await([folder / f"renamed-{other}" / "file" for other in range(nodes)], site.lease_ttl)
    except OSError as error:
        report["error"] = str(error)
    if node == 0:
        report["refusal"] = _try_to_submit(folder, site)
    print(f"probe {node} {json.dumps(report)}")


def _await(paths: list[Path], patience: float) -> float | None:
    began = time.monotonic()
    while not all(path.exists() for path in paths):
        if time.monotonic() - began > patience:
            return None
        time.sleep(0.05)
    return time.monotonic() - began


def _try_to_submit(folder: Path, site: Site) -> str | None:
    """A real job, held, since a site's filter may let --test-only through. The doctor removes it by its name."""
    try:
        done = subprocess.run(
            ["sbatch", "--hold", folder / "job.sh"],
            env=clean_environment(site),
            capture_output=True,
            text=True,
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (" ".join(done.stderr.split()) or f"sbatch exited with {done.returncode}") if done.returncode else None


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
