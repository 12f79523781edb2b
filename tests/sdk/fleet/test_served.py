"""`serve` on a laptop, in front of real sshds."""

import os
from unittest import mock

import httpx2
import pytest
from support.waiting import until

from orchestrator.api.client import Client
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.schemas.bodies import LabelBody, MoveBody, SubmitBody
from orchestrator.schemas.filters import Search


def test_a_service_shows_controls_and_moves_the_arms_of_all_clusters_and_outlasts_an_outage(lab, laptop, monkeypatch):
    monkeypatch.setenv("TRAINONCE_POLL_INTERVAL", "10m")  # so no tick competes for the cores
    _, leo = laptop.start("newton"), laptop.start("leo")
    laptop.register()
    lab.write("train.py", "print('trained')")
    arms = {"a": {"cluster": "newton", "seed": 1}, "b": {"cluster": "leo", "seed": 2}}
    lab.campaign(command="python3 train.py", arms=arms)
    token = lab.cli("token", "create", "ann", "--write").out.strip()

    def places():
        return {arm.name: (arm.cluster, bool(arm.as_of)) for arm in client.overview(Search()).arms}

    with (
        lab.service() as server,
        Client(server.url, token) as client,
        httpx2.Client(base_url=server.url, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http,
    ):
        http.timeout = 120
        named = {"spec": {"include": [str(lab.file)]}, "base_dir": str(lab.project), "hold": True}
        client.submit(SubmitBody(**named, arms=["a"]))
        lab.write("train.py", "print('trained anew')")
        client.submit(SubmitBody(**named, arms=["b"]))
        assert places() == {"a": ("newton", False), "b": ("leo", False)}
        differing = http.get("/api/v1/differences", params={"left": "c/a", "right": "c/b"}).json()
        assert "seed" in [each["key"] for each in differing["settings"]]
        assert [(each["path"], each["change"], each["diff"]) for each in differing["code"]["files"]] == [
            ("train.py", "changed", [])
        ]
        assert http.get("/api/v1/campaigns/c/arms/b/updates.csv").is_success

        client.label("c", "b", LabelBody(add=["kept"]))
        assert {event.by for event in client.events("c", "b").items} - {None} == {"ann"}
        stream = client.stream_events(after=0)
        last = next(event for event in stream if "kept" in event.message)
        stream.close()

        with pytest.raises(BadInputError, match="no cluster 'mars'"):
            client.move("c", "a", MoveBody(to="mars"))
        with mock.patch.dict(os.environ, TRAINONCE_URL=server.url, TRAINONCE_TOKEN=token):
            (moved,) = lab.json("move", "c/a", "--to", "leo")
        assert (moved["source"], moved["arm"]["cluster"]) == ("newton", "leo")
        whole = client.overview(Search(archived=True))
        assert ([arm.cluster for arm in whole.arms], whole.archived, whole.campaigns[0].arms) == (["leo"] * 2, 0, 2)
        assert "ann" in {event.by for event in client.events("c", "a").items[-2:]}

        leo.relay.mode = "down"
        leo.relay.cut()
        until(lambda: places() == {"a": ("leo", True), "b": ("leo", True)}, "the outage to be noticed")
        problems = {each.name: each.problem for each in client.clusters()}
        assert (problems["newton"], "leo cannot be reached" in problems["leo"]) == (None, True)
        with pytest.raises(UnavailableError, match="leo cannot be reached"):
            client.show("c", "b")
        metrics = http.get("/metrics").text
        assert 'trainonce_cluster_reachable{cluster="leo"} 0.0' in metrics
        assert 'trainonce_arms{state="held"} 2.0' in metrics

        leo.relay.mode = "up"
        until(lambda: places() == {"a": ("leo", False), "b": ("leo", False)}, "leo to be back")

    with lab.service() as server, Client(server.url, token) as client:
        stream = client.stream_events(after=last.id - 1)
        assert next(stream) == last
        stream.close()


def test_a_service_with_no_ssh_clusters_says_that_it_cannot_move(api):
    refusal = api.post("/api/v1/campaigns/c/arms/a/move", json={"to": "leo"})

    assert (refusal.status_code, "trainonce cluster add" in refusal.json()["detail"]) == (422, True)
    assert api.get("/api/v1/clusters").json() == []
