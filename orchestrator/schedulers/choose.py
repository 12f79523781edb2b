"""From an arm's spec and site to its scheduler."""

from orchestrator.model.records import Site
from orchestrator.schedulers.base import Scheduler
from orchestrator.schedulers.local import LocalScheduler
from orchestrator.schedulers.slurm import SlurmScheduler


def scheduler_for(kind: str, site: Site) -> Scheduler:
    return SlurmScheduler(site) if kind == "slurm" else LocalScheduler(site)


def queue_key(kind: str, site: Site) -> tuple[str, ...]:
    """Equal for arms whose jobs are in the same queue, so that one question covers them all."""
    return (
        (kind, str(site.uid), site.environment.get("SLURM_CONF", ""))
        if kind == "slurm"
        else (kind, site.host, site.spool)
    )
