"""Curves, timelines, overviews and Prometheus's figures, of arms whose history is known."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import showcase
from support.showcase import Job

from orchestrator.store import index

ARM = "/api/v1/campaigns/c/arms/a"
SPIKES = {1: 9.0, 1023: -9.0, 3001: 50.0, 5999: 7.0}


def rows(api, path):
    found = []
    while path:
        response = api.get(path)
        found += response.json()
        path = response.links.get("next", {}).get("url")
    return found


@pytest.fixture
def long_arm(lab, monkeypatch):
    """Updates 2,501 to 3,100 are trained twice."""

    def metrics(update):
        return {
            "loss": "NaN" if update == 4444 else SPIKES.get(update, update % 7 / 10),
            **({} if update % 1000 else {"eval": update}),
        }

    monkeypatch.setattr(index, "BATCH", 777)  # so that buckets are filled in several goes
    jobs = [Job(3100, "crashed", saved=2500), Job(6000, "finished")]
    showcase.write_arm(lab.folder / "runs", "c", "a", jobs, until=6000, metrics=metrics)
    showcase.load(lab)


def test_downsampling_keeps_the_extremes_of_any_window(database_url, long_arm, api):
    everything = {each["update"]: each["metrics"]["loss"] for each in rows(api, f"{ARM}/updates?limit=2500")}
    assert list(everything) == list(range(1, 6001))

    for first, last, points in [
        (1, 6000, 4),
        (1, 6000, 100),
        (1, 6000, 1000),
        (2, 5998, 6),
        (1024, 3000, 50),
        (2490, 2510, 30),
    ]:
        [curve] = api.get(
            f"{ARM}/curves", params={"metric": "loss", "first": first, "last": last, "points": points}
        ).json()
        shown = dict(zip(curve["counted"]["updates"], curve["counted"]["values"], strict=True))
        assert list(shown) == sorted(shown)
        assert (min(shown), max(shown), len(shown) <= 1.5 * points + 10) == (first, last, True)
        assert all(everything[update] == ("NaN" if value is None else value) for update, value in shown.items())
        assert (4444 in shown) == (first <= 4444 <= last)
        for stretch in range(first // curve["stride"], last // curve["stride"] + 1):
            span = range(max(first, stretch * curve["stride"]), min(last + 1, (stretch + 1) * curve["stride"]))
            true, drawn = ([source[n] for n in span if n in source and n != 4444] for source in (everything, shown))
            assert (min(drawn), max(drawn)) == (min(true), max(true))


def test_redone_updates_are_apart_in_curves_samples_and_pages(long_arm, api):
    evaluation, loss = api.get(f"{ARM}/curves?points=10").json()
    assert evaluation["counted"]["updates"] == list(range(1000, 6001, 1000))
    [redone] = loss["redone"]
    assert (redone["updates"][0], redone["updates"][-1], max(redone["values"])) == (2501, 3100, 50.0)
    assert loss["counted"]["means"][-1] == pytest.approx(
        sum(SPIKES.get(n, n % 7 / 10) for n in range(5120, 6001)) / 881
    )

    sample = api.get(f"{ARM}/updates?points=50&metric=loss").json()
    assert SPIKES.keys() <= {each["update"] for each in sample if each["counts"]}
    assert len(sample) < 70
    paged = rows(api, f"{ARM}/updates?redone=true&first=2499&last=2503&limit=3")
    expected = [(2499, 1, True), (2500, 1, True), *((n, k, k == 2) for n in (2501, 2502, 2503) for k in (1, 2))]
    assert [(each["update"], each["allocation"], each["counts"]) for each in paged] == expected


def test_the_timeline_accounts_for_every_second(long_arm, api):
    timeline = api.get(f"{ARM}/timeline").json()

    saving = 12 * 18.0
    expected = {
        "queued": 3600,
        "starting": 480,
        "saving": saving,
        "training": 6000 * 20 - 10 * 18,
        "redone": 600 * 20 - 18,
        "other": 60 - 18,
    }
    assert timeline["seconds"] == pytest.approx(expected, abs=0.01)
    assert timeline["goodput"] == pytest.approx(expected["training"] / (6600 * 20 + 540))
    assert [span["end"] for span in timeline["spans"][:-1]] == pytest.approx(
        [span["start"] for span in timeline["spans"][1:]], abs=0.01
    )
    assert api.get(ARM).json()["gpu_hours"] == pytest.approx(8 * timeline["allocated"] / 3600, abs=0.01)


def test_a_running_arm_that_has_fallen_silent_is_not_taken_to_be_training(lab, api):
    showcase.write_arm(lab.folder / "runs", "c", "a", [Job(30, None)], ended=3000)
    showcase.write_arm(lab.folder / "runs", "c", "waiting", [Job(0, None)])
    showcase.load(lab)

    seconds = api.get(f"{ARM}/timeline").json()["seconds"]

    assert (round(seconds["training"]), seconds["other"] > 2999) == (600, True)
    assert api.get("/api/v1/campaigns/c").json()["summary"]["left_is_a_minimum"]


def test_the_overview_searches_filters_sorts_and_sums(database_url, lab, api):
    for campaign, name, jobs, params in [
        ("one", "done", [Job(40, "finished")], {"lr": 1, "model": {"depth": 2, "kind": "gpt"}}),
        ("one", "live_100%", [Job(10, None)], {"lr": 1, "model": {"depth": 4, "kind": "gpt"}}),
        ("two", "broken", [Job(30, "crashed", 20, reason="It broke.", fatal=True)], {}),
        ("two", "held", [], {}),
    ]:
        showcase.write_arm(
            lab.folder / "runs", campaign, name, jobs, 40, every=20, params=params, metrics=lambda n: {"loss": 1 / n}
        )
    showcase.load(lab)

    def names(**query):
        return [arm["name"] for arm in api.get("/api/v1/overview", params=query).json()["arms"]]

    found = api.get("/api/v1/overview").json()
    assert [(arm["name"], arm["next_step"][:12]) for arm in found["attention"]] == [("broken", "Read the log")]
    sums = [
        (each["name"], each["progress"], each["loss"], round(each["seconds_left"] or 0)) for each in found["campaigns"]
    ]
    assert sums == [("one", 0.625, 0.1, 600), ("two", 0.25, 0.05, 0)]
    assert names() == ["live_100%", "broken", "done", "held"]
    assert names(sort="loss") == ["done", "broken", "live_100%", "held"]
    assert names(sort="progress", reverse=True, limit=2) == ["held", "live_100%"]
    assert (names(search="%"), names(search="TWO/ broke."), names(search="\0")) == (["live_100%"], ["broken"], [])
    assert names(search=lab.allocations("done")[0]["job_id"]) == names(state="completed") == ["done"]
    campaign = api.get("/api/v1/campaigns/one").json()
    assert ([arm["params"] for arm in campaign["arms"]], campaign["shared"]) == (
        [{"model.depth": 4}, {"model.depth": 2}],
        {"lr": 1, "model.kind": "gpt", "seed": 0},
    )

    families = text_string_to_metric_families(api.get("/metrics").text)
    figures = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert figures["trainonce_arms", "failed"] == figures["trainonce_allocations_total", "crashed"] == 1
    assert figures["trainonce_arm_loss", "live_100%", "one"] == 0.1


def test_a_standby_s_wait_begins_when_the_job_before_it_ends(lab, api):
    directory = showcase.write_arm(
        lab.folder / "runs", "c", "a", [Job(20, waited=30), Job(40, "finished", waited=9)], 40
    )
    first, standby = (directory.allocation(number).intent for number in (1, 2))
    queued = {"time": json.loads(first.read_text())["time"] + 31, "behind": [directory.history().allocations[0].job_id]}
    standby.write_text(json.dumps({**json.loads(standby.read_text()), **queued}))
    showcase.load(lab)

    assert [each["waited"] for each in lab.allocations()] == pytest.approx([30, 9])
    assert [lab.show()["queued_seconds"], api.get(f"{ARM}/timeline").json()["seconds"]["queued"]] == pytest.approx(
        [39, 39], abs=0.01
    )
    assert re.search(r"Queued +39s.* 1-20 +30s .* 21-40 +9s ", lab.cli("show", "a").out, re.DOTALL)


def test_an_evaluation_of_an_update_that_the_log_left_out_is_on_the_curve(lab, api):
    directory = showcase.write_arm(lab.folder / "runs", "c", "a", [Job(40, "finished")], 40, every=20, evaluate="true")
    journal = directory.allocation(1).journal
    journal.write_text(re.sub(r'.*"update": 20, "metrics".*\n', "", journal.read_text()))
    showcase.write_evaluations(directory, {20: {"score": 0.5}, 40: {"score": 0.7}})
    showcase.load(lab)

    loss, score = (each["counted"] for each in api.get(f"{ARM}/curves?metric=loss&metric=score").json())

    assert (20 in loss["updates"], score["updates"], score["values"]) == (False, [20, 40], [0.5, 0.7])
