import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import showcase
from support.showcase import Job
from support.waiting import until

from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings


@pytest.fixture
def hook(monkeypatch):
    """A receiver that TRAINONCE_ALERTS names. It keeps what it is sent, unless its `status` is a refusal."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alert, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), server.status
            (server.got if status == 200 else server.refused).append(alert)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.refused, server.status = [], [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TRAINONCE_ALERTS", f"http://127.0.0.1:{server.server_port}/a-secret-path")
        yield server
        server.shutdown()


def complete(lab, *names, ended=0.0):
    for name in names:
        showcase.write_arm(lab.folder / "runs", "c", name, [Job(2, "finished")], until=2, ended=ended)
    showcase.load(lab)


@pytest.mark.slow
@pytest.mark.processes
def test_tick_sends_each_kind_once_and_in_order(lab, hook):
    lab.tally(until=4, checkpoints={"every": 2}, policy={"max_failures": 1})
    lab.submit()
    Path(lab.wait()["output"], "checkpoint-4/rank-0").unlink()
    lab.plant("pause-4")
    lab.cli("amend", "a", "--set", "until=9", "--set", "policy.hang_after=2s")
    lab.wait("failed")

    lab.cli("tick")
    lab.cli("tick")

    assert [alert["kind"] for alert in hook.got] == ["completed", "fell_back", "hung", "failed"]
    assert (hook.got[-1]["title"], "Nothing moved" in hook.got[-1]["message"]) == ("c/a has failed", True)


@pytest.mark.slow
def test_an_alert_that_was_refused_outlives_the_service(lab, hook):
    hook.status = 500
    with lab.service():
        complete(lab, "a")
        until(lambda: hook.refused, "the service to try")
    problem = lab.cli("tick", expect=1).err
    assert ("it answered 500" in problem, "a-secret-path" in problem) == (True, False)

    hook.status = 200
    with lab.service():
        until(lambda: hook.got, "the alert")

    assert [alert["id"] for alert in hook.got] == [hook.refused[0]["id"]]


def test_many_senders_send_each_alert_once_and_none_from_before_the_target_was_known(lab, database_url, hook):
    complete(lab, "old", ended=86_400)
    complete(lab, *"abcdef")

    def send(_):
        with Service(open_context(InstallationSettings.load(), "me")) as service:
            return service.alerts.deliver(patient=False)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, range(4))) == [[]] * 4
    assert sorted(alert["arm"] for alert in hook.got) == list("abcdef")


def test_other_urls_go_through_apprise_and_a_bad_one_holds_up_no_other(lab, hook, monkeypatch):
    monkeypatch.setenv("TRAINONCE_ALERTS", f"nonsense://a-secret json://127.0.0.1:{hook.server_port}/")
    complete(lab, "a")

    assert lab.cli("tick", expect=1).err.startswith("An alert could not be sent to nonsense://...: apprise does not")

    assert [(alert["title"], alert["type"]) for alert in hook.got] == [("c/a has completed", "success")]
