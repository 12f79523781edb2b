"""Gives every test one tier, which `-m` selects by, and reports the time of each tier."""

import importlib.util
from collections import Counter
from pathlib import Path

import pytest

from support.needs import missing

TESTS = Path(__file__).parents[1]
# From the cheapest to the dearest. A test that qualifies for several belongs to the dearest.
TIERS = {
    "unit": "calls functions, and starts no job",
    "simulation": "plays schedules on a simulated cluster",
    "service": "uses a database, the API or the browser",
    "processes": "runs standard-library scripts on the local scheduler",
    "slurm": "runs standard-library scripts on real Slurm",
    "frameworks": "runs torch and its kin, imported once",
    "cold": "starts a framework, a launcher or an installation from nothing",
}
_BY_FIXTURE = {
    "database_url": "service",
    "postgres": "service",
    "app": "service",
    "browser": "service",
    "laptop": "processes",
    "slurm": "slurm",
    "own_slurm": "slurm",
    "centre": "slurm",
    "own_centre": "slurm",
    "forker": "frameworks",
    "launchers": "cold",
    "torch": "frameworks",
    "written": "frameworks",
}
# `lab` alone does not say whether jobs run, so the folder does, unless the test has a tier's mark.
_LAB_BY_FOLDER = {
    **dict.fromkeys(("checkpoints", "corpus", "importer", "spec"), "unit"),
    **dict.fromkeys(("chain", "cli", "examples", "handoff", "job", "lasting", "schedulers"), "processes"),
}
_SLOW_TIERS = ("processes", "slurm", "frameworks", "cold")


def _tier_of(item):
    folder = item.path.relative_to(TESTS).parts[0]
    tiers = {mark.name for mark in item.iter_markers() if mark.name in TIERS}
    if not tiers and folder == "simulation":
        tiers.add("simulation")
    if not tiers and "lab" in item.fixturenames:
        tiers.add(_LAB_BY_FOLDER.get(folder, "service"))
    tiers.update(_BY_FIXTURE[name] for name in item.fixturenames if name in _BY_FIXTURE)
    return max(tiers, key=list(TIERS).index, default="unit")


def pytest_configure(config):
    for name, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{name}: the tier that {meaning}")


def pytest_itemcollected(item):
    tier = _tier_of(item)
    item.add_marker(tier)
    item.user_properties.append(("tier", tier))  # reports carry these from xdist's workers
    if tier in _SLOW_TIERS or {"browser", "postgres"} & set(item.fixturenames):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if ("tier", "frameworks") in item.user_properties or ("tier", "cold") in item.user_properties:
        for module in ("torch", "deepspeed"):
            if importlib.util.find_spec(module) is None:
                missing(module, "pip install '.[train]'")


def pytest_terminal_summary(terminalreporter):
    seconds, tests = Counter(), Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport) and (tier := dict(report.user_properties).get("tier")):
                seconds[tier] += report.duration
                tests[tier] += report.when == "setup"
    if len(tests) > 1:
        terminalreporter.section("seconds by tier, summed over the workers")
        for tier in filter(tests.get, TIERS):
            terminalreporter.line(f"{tier:<12}{tests[tier]:>6} tests{seconds[tier]:>8.0f} s")
