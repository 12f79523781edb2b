"""The Python client and the event stream, against a real service."""

import queue
import socket
import threading

import httpx2
import pytest
from starlette.testclient import TestClient

from orchestrator.api.client import Client
from orchestrator.errors import NotFoundError, UnavailableError
from orchestrator.schemas.filters import CurveQuery, Search

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TRAINONCE_TOKEN", "sesame")


@pytest.mark.processes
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
            "GET", f"{service.url}/api/v1/events/stream?after=0", headers=headers, trust_env=False, timeout=None
        ) as raw:
            assert f'"id":{events[-1]["id"]},' in next(line for line in raw.iter_lines() if line.startswith("data"))
        lab.cli("token", "revoke", "reader")
        assert (got, "revoked" in heard.get(timeout=60)) == (events, True)


def test_a_stream_says_where_it_begins_and_is_kept_alive_in_silence(lab, app, monkeypatch):
    lab.campaign(command="true")
    lab.submit("--hold")
    (newest,) = lab.json("events", "a")
    monkeypatch.setattr("fastapi.routing._PING_INTERVAL", 0.01)
    app.state.closing = iter([False, True]).__next__  # after one look at the events

    answer = TestClient(app, "http://localhost").get(
        "/api/v1/events/stream", headers={"Authorization": "Bearer sesame"}
    )

    first, *rest, _ = answer.text.split("\n\n")
    assert (set(first.splitlines()), set(rest)) == ({f"id: {newest['id']}", "retry: 2000"}, {": ping"})
    assert ("no-store" in answer.headers["cache-control"], answer.headers["x-accel-buffering"]) == (True, "no")


def test_a_stream_that_never_reached_its_service_says_so():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with (
            Client(f"http://127.0.0.1:{unheard.getsockname()[1]}", "sesame") as client,
            pytest.raises(UnavailableError),
        ):
            next(client.stream_events())
