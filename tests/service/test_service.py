import inspect
import itertools

import pytest

from orchestrator.api.client import Client
from orchestrator.schemas.backend import Backend
from orchestrator.sdk.fleet.backend import Fleet
from orchestrator.service.context import open_context
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings


def methods(kind):
    found = inspect.getmembers(kind, inspect.isfunction)
    return {
        name: inspect.signature(each) for name, each in found if name[0] != "_" or name in ("__enter__", "__exit__")
    }


def test_a_backend_is_all_that_the_client_is_and_the_service_is_one():
    among_clusters = {name: methods(Client)[name] for name in ("move", "clusters")}
    assert methods(Backend) | among_clusters == methods(Client)
    assert among_clusters["move"] == methods(Fleet)["move"]
    assert methods(Backend) == {name: each for name, each in methods(Service).items() if name in methods(Backend)}


@pytest.mark.timeout(60)
def test_events_stream_from_the_database_as_they_do_over_http(lab):
    lab.campaign(command="true")
    lab.submit("--hold")
    with Service(open_context(InstallationSettings.load(), "me")) as service:
        stream = service.stream_events(after=0)
        heard = [next(stream)]
        service.cancel("c", "a")
        events = service.events("c", "a").items
        heard += itertools.islice(stream, len(events) - 1)

    assert (heard, [event.kind for event in events]) == (events, ["submitted", "cancel", "state"])
