"""The Python client, the event stream and the OpenAPI document, against a real service."""

import queue
import subprocess
import sys
import threading

import httpx2
import pytest
from support import showcase

from orchestrator.api.client import Client
from orchestrator.errors import NotFoundError, UnavailableError
from orchestrator.schemas.bodies import CurveQuery, Search

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")


def test_the_client_gives_typed_answers_and_our_own_errors(lab):
    lab.tally(total=4, checkpoints={"every": 2})
    lab.submit()
    lab.wait()
    with lab.service() as service, Client(service.url, "sesame") as client:
        assert client.overview(Search(state="completed")).arms[0].full_name == "c/a"
        assert client.campaign("c", Search()).metric_names == ["loss", "lr"]
        assert client.curves("c", "a", CurveQuery(metric=["loss"], first=4))[0].counted.values == [0.25]
        assert 0 < client.timeline("c", "a").goodput < 1
        assert [(each.update, each.status) for each in client.verify("c", "a")] == [(2, "valid"), (4, "valid")]
        with pytest.raises(NotFoundError):
            client.show("c", "b")


def test_the_event_stream_misses_nothing_across_a_restart_and_ends_when_its_token_is_revoked(database_url, lab):
    lab.campaign(command="true")
    lab.submit("--hold")
    token, heard = lab.cli("token", "create", "reader").out.strip(), queue.SimpleQueue()

    def listen(url):
        try:
            with Client(url, token) as client:
                for event in client.stream_events(after=0):
                    heard.put(event.model_dump(mode="json"))
        except UnavailableError as error:
            heard.put(str(error))

    with lab.service() as service:
        threading.Thread(target=listen, args=(service.url,), daemon=True).start()
        got = [heard.get(timeout=60)]
    lab.cli("amend", "a", "--set", "setup=line\u2028break")
    with lab.service(service.url.rpartition(":")[2]):
        lab.cli("cancel", "a")
        events = lab.json("events", "a")
        got += [heard.get(timeout=60) for _ in events[1:]]
        headers = {"Authorization": "Bearer sesame", "Last-Event-ID": str(events[-2]["id"])}
        with httpx2.stream(
            "GET", f"{service.url}/api/v1/events/stream?after=0", headers=headers, trust_env=False
        ) as raw:
            assert f'"id":{events[-1]["id"]},' in next(line for line in raw.iter_lines() if line.startswith("data"))
        lab.cli("token", "revoke", "reader")
        assert (got, "revoked" in heard.get(timeout=60)) == (events, True)


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(database_url, lab):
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
