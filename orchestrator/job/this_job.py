"""What the parts of a supervisor share during one allocation."""

from dataclasses import dataclass

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.journal import Journal
from orchestrator.job.monitors.dependents import DependentsMonitor
from orchestrator.job.monitors.heartbeat import Heartbeat
from orchestrator.job.monitors.scheduler import SchedulerMonitor
from orchestrator.schedulers.base import Placement, Scheduler


@dataclass(frozen=True)
class ThisJob:
    directory: ArmDirectory
    number: int  # of its allocation
    scheduler: Scheduler
    placement: Placement
    journal: Journal
    monitor: SchedulerMonitor
    heartbeat: Heartbeat
    dependents: DependentsMonitor
