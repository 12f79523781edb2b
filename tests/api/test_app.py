"""A real service: its reconciler, the command line through it, and its OpenAPI document."""

import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import showcase
from support.waiting import until

from orchestrator.api.traffic import Traffic


@pytest.mark.slow
@pytest.mark.processes
def test_the_command_line_gives_the_same_results_through_a_real_service(lab, monkeypatch):
    lab.tally(total=4)
    looks = (["status", "--json"], ["show", "a", "--json"], ["events", "c"], ["updates", "a"], ["logs", "a"])
    with lab.service() as service, monkeypatch.context() as patch:
        patch.setenv("TRAINONCE_URL", service.url)
        assert stat.S_IMODE((lab.home / "token").stat().st_mode) == 0o600
        assert service.url.startswith("http://127.0.0.1:")
        lab.submit("--hold")
        lab.submit("--set", "seed=1", expect=3)
        assert "--set until=x: until" in lab.submit("--set", "until=x", expect=2).err
        lab.cli("show", "b", expect=2)
        for verb in (["cancel", "a"], ["amend", "a", "--set", "until=3"], ["resume", "a"], ["tick"]):
            lab.cli(*verb)
        assert lab.wait()["update"] == 3
        remote = [lab.cli(*look).out for look in looks]
        patch.setenv("TRAINONCE_TOKEN", "wrong")
        assert "token" in lab.cli("status", expect=1).err

    assert [lab.cli(*look).out for look in looks] == remote
    monkeypatch.setenv("TRAINONCE_URL", service.url)
    assert "cannot be reached" in lab.cli("status", expect=1).err


@pytest.mark.slow
@pytest.mark.processes
def test_the_services_reconciler_mends_a_chain_whose_job_died_before_its_supervisor_started(lab, monkeypatch):
    broken = lab.write(
        "../broken/sitecustomize.py", "import os, sys\nif 'orchestrator.job' in sys.orig_argv: os._exit(1)"
    )
    monkeypatch.setenv("PYTHONPATH", str(broken.parent))
    lab.tally(total=2)
    lab.submit()
    log = lab.project / "runs/c/a/attempt-1/allocations/0001/supervisor.log"
    until(lambda: log.exists() and not list(lab.home.glob("local/*/live/*")), "the job to die")
    broken.unlink()

    with lab.service():
        until(lambda: lab.trained() == [1, 2], "the service to queue another job")

    lab.wait()
    assert lab.outcomes() == ["crashed", "finished"]


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(database_url, lab, monkeypatch):
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")
    showcase.write_arm(
        lab.folder / "runs", "c", "a", [showcase.Job(30, "crashed", 20), showcase.Job(50, "finished")], 50, every=20
    )
    showcase.load(lab)
    # The first run meets names that do not exist, and the second a real arm. Both keep to the test's own folder.
    folders = f'"body.base_dir" = "{lab.project}"\n"body.root" = "{lab.folder}/runs"\n"body.out" = "{lab.folder}/out"\n'
    folders += f'"body.bundle" = "{lab.folder}/out"\n'
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with lab.service() as service:
        for examples, real in ((5, ""), (15, '"path.campaign" = "c"\n"path.arm" = "a"\n')):
            lab.write("schemathesis.toml", f"[parameters]\n{folders}{real}")
            command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/api/v1/openapi.json"]
            options = f"--checks {checks} --max-examples {examples} --seed 1 --phases fuzzing"
            options += " --request-timeout 120 --suppress-health-check too_slow"
            options += " --exclude-path /api/v1/events/stream"  # it never ends
            done = subprocess.run(
                [*command, *options.split(), "-H", "Authorization: Bearer sesame"],
                cwd=lab.project,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stdout + done.stderr


def test_a_pass_makes_way_for_a_request_but_not_for_ever(monkeypatch):
    traffic, slept = Traffic(), []
    monkeypatch.setattr("orchestrator.api.traffic.time", SimpleNamespace(sleep=slept.append, monotonic=lambda: 9.0))
    traffic.begin_a_pass()
    traffic.make_way()
    assert slept == []

    traffic.unanswered = 1
    for _ in range(3):
        traffic.make_way()

    assert sum(slept) == pytest.approx(1.5, abs=0.06)
