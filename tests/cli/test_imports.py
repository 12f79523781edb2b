"""Most of the time of a verb that only looks goes into imports, so it loads nothing that it has no use for."""

import subprocess
import sys

import pytest

_TELLING = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import orchestrator.cli.__main__"
NOT_TO_LOOK = (
    *("alembic", "fastapi", "httpx2", "psycopg", "rich", "ruamel", "sqlalchemy.dialects.postgresql", "submitit"),
    *("orchestrator.api", "orchestrator.checkpoints", "orchestrator.handoff", "orchestrator.schemas.bodies"),
    *("orchestrator.sdk.fleet", "orchestrator.service.service", "orchestrator.service.submit", "orchestrator.spec"),
    "trainonce.chunk.events",
)


def loaded(words, unwanted):
    done = subprocess.run([sys.executable, "-c", _TELLING, *words], capture_output=True, text=True, check=True)
    modules = set(done.stdout.splitlines()[-1].split())
    assert "typer" in modules
    return modules.intersection(unwanted)


def test_the_help_needs_neither_the_models_nor_the_database():
    assert loaded(["--help"], ["pydantic", "sqlalchemy", "orchestrator.model"]) == set()


@pytest.mark.service
def test_a_look_at_an_arm_that_has_to_be_read_loads_nothing_that_submits(lab):
    lab.campaign(command="true")
    lab.submit("--hold")
    assert loaded(["show", "a"], NOT_TO_LOOK) == set()


def test_a_look_at_an_arm_that_waits_loads_nothing_that_acts(lab, slurm, monkeypatch):
    monkeypatch.setenv("TRAINONCE_POLL_INTERVAL", "1h")
    lab.tally(resources={"sbatch": ["--begin=now+1day"]})
    lab.submit()
    lab.cli("tick")
    for words in (["status"], ["show", "a"]):
        assert loaded(words, [*NOT_TO_LOOK, "orchestrator.chain"]) == set()
