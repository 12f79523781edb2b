"""Recording the environment of a command for an arm's jobs, and telling when it differs from what they get."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.armdir.environment import (
    EnvironmentGoneError,
    record_environment,
    recorded_environment,
    todays_environment,
)
from orchestrator.errors import listed
from orchestrator.model.history import History
from orchestrator.model.records import AmendRequest, Site
from orchestrator.service.context import Context
from orchestrator.service.requests import require_its_user


def recorded_site(context: Context, roots: Iterable[str]) -> Site:
    """This installation's, with today's environment stored for arms under those roots."""
    recorded = record_environment(todays_environment(), map(Path, roots), context.settings.make_home())
    return context.settings.site().model_copy(update={"recorded": recorded})


def take_environment(context: Context, history: History, time: float, *, dry_run: bool) -> AmendRequest | None:
    """The request by which an arm gets today's variables, umask and Python. It stays on its cluster."""
    require_its_user(history)
    old, today = history.site, context.settings.site()
    changed = _differences(history)
    if changed is not None:
        changed += ["the Python"] if Path(old.python).parent != Path(today.python).parent else []
        if not changed:
            return None
    today = today if dry_run else recorded_site(context, [history.spec.root])
    pinned = {name: value for name, value in today.environment.items() if name != "SLURM_CONF"}
    pinned |= {name: value for name, value in old.environment.items() if name == "SLURM_CONF"}
    site = old.model_copy(
        update={"python": today.python, "environment": pinned, "recorded": today.recorded, "home": today.home}
    )
    reason = f"{context.actor} recorded another environment" + (f": {listed(changed)}." if changed else ".")
    return AmendRequest(time=time, by=context.actor, reason=reason, site=site)


def environment_drift(history: History) -> list[str]:
    """For whoever has just exported a missing token, and expects the next job to have it."""
    if history.site.uid != os.getuid() or not (changed := _differences(history)):
        return []
    return [
        f"Its jobs get the environment that is on record, and this one differs in {listed(changed)}.",
        f"To record this one instead: `trainonce amend {shlex.quote(history.spec.full_name)} --environment`.",
    ]


def recorded_variables(history: History) -> dict[str, str]:
    with suppress(EnvironmentGoneError):
        if recorded := recorded_environment(history):
            return dict(recorded.variables)
    return {}


def _differences(history: History) -> list[str] | None:
    """None if there is no record to compare with."""
    with suppress(EnvironmentGoneError):
        if recorded := recorded_environment(history):
            return recorded.differences(todays_environment())
    return None
