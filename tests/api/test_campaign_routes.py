"""The routes of results and housekeeping."""

import pytest
from support import showcase

ARM = "/api/v1/campaigns/c/arms/a-lr=1"


@pytest.fixture
def held(api, lab):
    spec = {"campaign": "c", "cluster": "local", "command": "true", "arms": {"a": {"grid": {"lr": [1, 10]}}}}
    return api.post("/api/v1/campaigns", json={"spec": spec, "base_dir": str(lab.project), "hold": True}).json()


def names(response):
    assert response.status_code == 200, response.text
    return [each["name"] for each in response.json()]


def test_results_are_those_of_the_command_line(api, lab):
    for seed in (1, 2):
        jobs = [showcase.Job(3, "finished")]
        showcase.write_arm(lab.folder / "runs", "c", f"a-s{seed}", jobs, 3, seed=seed, params={"text": "=1+1"})
    showcase.load(lab)
    query, options = "?name=c&sort=loss&reverse=true", ("results", "c", "--sort", "loss", "--reverse")

    assert api.get(f"/api/v1/results{query}").json() == lab.json(*options)
    assert api.get(f"/api/v1/results/groups{query}").json() == lab.json(*options, "--group")
    table = api.get(f"/api/v1/results.csv{query}")
    assert (table.text, table.headers["content-type"]) == (lab.cli(*options, "--csv").out, "text/csv; charset=utf-8")
    assert names(api.get("/api/v1/results?where=seed%3E1&state=completed")) == ["a-s2"]
    assert api.get("/api/v1/results?sort=nothing").status_code == 422


def test_labels_select_arms_and_an_archived_arm_leaves_the_list(api, held):
    assert held["varies"] == {"lr": ["1", "10"]}
    api.post(f"{ARM}/labels", json={"add": ["paper"], "note": "Why."})
    assert (names(api.get("/api/v1/arms?tag=paper")), api.get(ARM).json()["note"]) == (["a-lr=1"], "Why.")
    api.post(f"{ARM}/cancel")
    api.post(f"{ARM}/labels", json={"archived": True})
    assert names(api.get("/api/v1/arms")) == ["a-lr=10"]
    assert names(api.get("/api/v1/arms?archived=true&state=cancelled")) == ["a-lr=1"]


def test_a_filter_holds_on_every_page(api, held):
    first = api.get("/api/v1/arms?state=held&where=lr%3E0&limit=1")
    assert names(first) + names(api.get(first.links["next"]["url"])) == ["a-lr=1", "a-lr=10"]


def test_an_arm_is_renamed_measured_and_deleted(api, held):
    assert api.post(f"{ARM}/rename", json={"name": "a-lr=10"}).status_code == 409
    assert api.post(f"{ARM}/rename", json={"name": "b"}).status_code == 200
    assert api.get("/api/v1/names?start=c/b").json() == ["c/b"]
    assert names(api.get("/api/v1/usage?name=b")) == ["b"]
    assert api.post("/api/v1/cleanings", json={"dry_run": True}).json() == []
    assert len(names(api.post("/api/v1/deletions", json={"names": ["c"], "dry_run": True}))) == 2
    assert api.delete("/api/v1/campaigns/c/arms/b").json()["name"] == "b"
    assert names(api.post("/api/v1/deletions", json={"names": ["c"]})) == ["a-lr=10"]
    assert api.get("/api/v1/arms").json() == []


def test_a_request_that_is_refused_changes_nothing(api, held):
    refused = [
        (404, api.delete("/api/v1/campaigns/c/arms/a")),
        (404, api.post("/api/v1/deletions", json={"names": ["a-lr=1", "nothing"]})),
        (404, api.get("/api/v1/results?name=nothing")),
        (404, api.get("/api/v1/usage?name=nothing")),
        (422, api.post("/api/v1/deletions", json={"names": []})),
        (422, api.post(f"{ARM}/rename", json={"name": "../b"})),
        (422, api.post(f"{ARM}/labels", json={"add": ["two words"]})),
        (422, api.post(f"{ARM}/rollback", json={"to": -1})),
        (422, api.get("/api/v1/arms?state=asleep")),
        (422, api.get("/api/v1/results?where=lr")),
    ]
    assert [response.status_code for _, response in refused] == [status for status, _ in refused]
    assert "checkpoint" in api.post(f"{ARM}/rollback", json={"to": 2}).json()["detail"]
    assert [(arm["name"], arm["tags"]) for arm in api.get("/api/v1/arms").json()] == [("a-lr=1", []), ("a-lr=10", [])]
