"""From an arm's spec and site to its scheduler."""

from orchestrator.model.records import Site
from orchestrator.schedulers.base import Scheduler
from orchestrator.schedulers.local import LocalScheduler
from orchestrator.schedulers.slurm import SlurmScheduler


def scheduler_for(kind: str, site: Site) -> Scheduler:
    return SlurmScheduler(site) if kind == "slurm" else LocalScheduler(site)
