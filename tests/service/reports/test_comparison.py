"""Ranking, grouping and searching arms, and what is amiss with those that go on."""

import statistics

import pytest
from support import showcase
from support.showcase import Job

from orchestrator.store.database import Database

SWEEP = "/api/v1/campaigns/sweep"
BIG = 2**63 + 1


@pytest.fixture
def sweep(lab):
    showcase.write_sweep(lab.folder / "runs", until=400)
    showcase.load(lab)


def compared(api, campaign=SWEEP, **query):
    return api.get(f"{campaign}/comparison", params=query).raise_for_status().json()


def names(rows):
    return [row["name"] for row in rows]


def values_of(api, arm, metric):
    rows = api.get(f"{SWEEP}/arms/{arm}/updates", params={"metric": metric}).json()
    return {row["update"]: row["metrics"][metric] for row in rows if row["metrics"]}


def test_arms_are_ranked_filtered_and_coloured_by_the_chosen_metric(database_url, sweep, api):
    usual, by_loss, by_accuracy = (compared(api, metric=metric) for metric in ([], "loss", "accuracy"))

    assert (usual["metrics"], names(usual["leaders"])) == (["eval_loss"], ["lr=3e-4", "lr=1e-3"])
    assert names(usual["arms"])[:4] == ["lr=3e-4-s1", "lr=3e-4-s2", "lr=3e-4-s3", "lr=1e-3-s1"]
    assert usual["leaders"][0]["last"] == pytest.approx(
        {"count": 3, "mean": 2.14, "std": 0.02, "min": 2.12, "max": 2.16}
    )
    assert names(by_loss["leaders"]) == ["cooldown", "lr=1e-3"]
    losses, second = values_of(api, by_loss["arms"][1]["name"], "loss"), by_loss["arms"][1]
    assert (second["last"], second["best"], losses[second["best_at"]]) == (losses[400], *[min(losses.values())] * 2)
    assert (by_accuracy["wins"], names(by_accuracy["arms"])[::9]) == ("max", ["lr=3e-4-s1", "cooldown"])
    assert names(compared(api, wins="max")["leaders"])[0] == "lr=1e-4"

    narrowed = compared(
        api, filter=["params.optimizer:LIO", "last:<2.35", "params.seed:2"], sort="params.lr", reverse=1
    )
    assert names(narrowed["arms"]) == ["lr=1e-3-s2", "lr=3e-4-s2"]
    looks = {each["name"]: (each["colour"], each["dash"]) for each in usual["drawn"]}
    assert [looks[f"lr=3e-4-s{seed}"] for seed in (1, 2, 3)] == [(looks["lr=3e-4-s1"][0], dash) for dash in range(3)]
    assert (len(set(looks.values())), len({colour for colour, _ in looks.values()})) == (10, 4)
    assert [(each["colour"], each["dash"]) == looks[each["name"]] for each in narrowed["drawn"]] == [True, True]
    assert {(each["x"], each["y"]) for each in narrowed["finals"]} == {("0.001", 2.34), ("0.0003", 2.14)}
    assert (usual["outlay"]["max_gpu_hours"], usual["outlay"]["budgeted"]) == (360, 9)


def test_a_group_s_band_is_of_its_arms_and_a_branch_begins_on_its_parent(sweep, api):
    found = compared(api, group="-seed", metric=["eval_loss", "loss"], filter="group.last:<2.4")
    bands = {each["name"]: each["bands"] for each in found["drawn"]}
    seeds = [values_of(api, f"lr=3e-4-s{seed}", "loss") for seed in (1, 2, 3)]

    assert names(found["groups"]) == ["lr=3e-4", "lr=1e-3", "cooldown"]
    sparse, dense = bands["lr=3e-4"].values()
    assert (sparse["updates"], sparse["evaluated"]) == (list(range(50, 401, 50)), [200, 400])
    assert [sparse[column][-1] for column in ("lows", "means", "highs")] == pytest.approx([2.12, 2.14, 2.16])
    means = [statistics.fmean(each[n] for n in range(40, 44)) for each in seeds]
    assert (dense["sizes"][10], dense["means"][10], dense["highs"][10]) == pytest.approx(
        (4, sum(means) / 3, max(means))
    )
    zoomed = compared(api, group="-seed", metric="loss", first=100, last=120, draw="lr=3e-4")["drawn"][0]["bands"][
        "loss"
    ]
    assert zoomed["lows"] == [min(each[n] for each in seeds) for n in range(100, 121)]
    assert names(compared(api, group=["optimizer", "lr"], sort="name")["groups"])[0] == "optimizer=adamw, lr=0.0001"

    mixed = compared(api, group="seed", metric="loss", draw="seed=1")["drawn"][0]["bands"]["loss"]  # of two strides
    ones = [values_of(api, name, "loss") for name in ("lr=1e-4-s1", "lr=3e-4-s1", "lr=1e-3-s1", "cooldown")]
    at = next(place for place, update in enumerate(mixed["updates"]) if update >= 240)
    assert mixed["means"][at] == pytest.approx(statistics.fmean(each[n] for each in ones for n in range(240, 244)))
    assert (mixed["origin"], mixed["arms"][:1], max(mixed["arms"])) == (None, [3], 4)

    band, [curve] = bands["cooldown"]["loss"], api.get(f"{SWEEP}/arms/cooldown/curves?metric=loss").json()
    assert (band["origin"], band["updates"][0], band["means"][0]) == (200, 200, seeds[0][200])
    assert (curve["inherited"]["values"], curve["counted"]["updates"][0]) == ([*seeds[0].values()][:200], 201)
    assert curve["origin"] == 200
    [curve] = api.get(f"{SWEEP}/arms/lr=3e-4-s1/curves?metric=eval_loss&first=110&last=120&margins=true").json()
    assert (curve["counted"]["updates"], curve["evaluated"]) == ([100, 150], [200, 400])


def test_lost_updates_and_diverged_seeds_make_no_winner(lab, api):
    def write(name, job, loss):
        keys = {"params": {"kind": name[:-3]}, "seed": int(name[-1]), "metrics": lambda n: {"loss": loss(n)}}
        showcase.write_arm(lab.folder / "runs", "c", name, [job], 40, every=20, **keys)

    write("lucky-s1", Job(30, "crashed", 20, reason="It broke.", fatal=True), lambda n: 0.1 if n > 20 else 0.5)
    write("lucky-s2", Job(40, "finished"), lambda n: 0.7)
    write("wild-s1", Job(40, "finished"), lambda n: 1.0)
    write("wild-s2", Job(40, "finished"), lambda n: "NaN" if n > 35 else 0.5)
    write("steady-s1", Job(30, None), lambda n: 2 + 1 / n)
    showcase.load(lab)

    found = compared(api, "/api/v1/campaigns/c", group="kind")

    assert (names(found["leaders"]), found["out_of_the_running"]) == (["kind=steady"], ["kind=lucky", "kind=wild"])
    figures = [(arm["name"], arm["last"], arm["best"]) for arm in found["arms"]]
    steady = ("steady-s1", 2 + 1 / 30, 2 + 1 / 30)
    assert figures == [
        ("lucky-s2", 0.7, 0.7),
        ("wild-s1", 1, 1),
        steady,
        ("lucky-s1", 0.5, 0.5),
        ("wild-s2", "NaN", 0.5),
    ]
    filtered = compared(api, "/api/v1/campaigns/c", filter="state:!=failed")
    assert (names(filtered["leaders"]), filtered["out_of_the_running"]) == (["steady"], ["lucky", "wild"])
    assert [each["left_out"] for each in compared(api, "/api/v1/campaigns/c", search="s1")["leaders"]] == [1, 0]
    said = lab.cli("results", "c", "--group").out
    assert ("steady wins" in said, "Left out, as a seed has failed: lucky." in said) == (True, True)
    wild = next(each for each in found["drawn"] if each["name"] == "kind=wild")["bands"]["loss"]
    assert wild["means"][34:36] == [0.75, None]


def test_a_comparison_follows_an_arm_that_trains_and_is_made_for_arms_of_an_earlier_release(sweep, lab, api):
    stored = compared(api, group="lr", metric=["loss", "accuracy"])
    database = Database(f"sqlite:///{lab.home}/trainonce.db")
    with database.write() as session:
        assert session.connection().exec_driver_sql("DELETE FROM sketches").rowcount == 29
    database.close()
    assert compared(api, group="lr", metric=["loss", "accuracy"]) == stored

    directory = showcase.write_arm(lab.folder / "runs", "c", "a", [Job(5, None)], metrics=lambda n: {"loss": 1 / n})
    showcase.load(lab)
    assert compared(api, "/api/v1/campaigns/c")["arms"][0]["best"] == 0.2
    with directory.allocation(1).journal.open("a") as journal:
        journal.write('{"format": 1, "kind": "update", "time": 1e9, "update": 6, "metrics": {"loss": 0.01}}\n')
    lab.cli("status")
    assert compared(api, "/api/v1/campaigns/c")["arms"][0]["best"] == 0.01


def test_search_finds_params_tags_and_states_in_any_case(database_url, lab, api):
    for name, jobs, keys in [
        ("Straße", [Job(2, "finished")], {"params": {"optimizer": {"name": "Lion"}, "lr": 3e-4, "id": BIG}}),
        ("ΩΜΈΓΑ", [], {"params": {"optimizer": {"name": "lioness"}, "lr": 3e-45, "id": BIG + 1}, "tags": ["Paper"]}),
        ("broken", [Job(2, "crashed", 0, reason="It broke.", fatal=True)], {"note": "ask Zoë", "params": {"lr": 1}}),
    ]:
        showcase.write_arm(lab.folder / "runs", "c", name, jobs, 2, **keys)
    showcase.write_trouble(lab.folder / "runs")
    showcase.load(lab)

    for typed, expected in {
        "lion": "Straße ΩΜΈΓΑ",
        "optimizer.name=LION": "Straße",
        "optimizer=lion": "Straße",
        "lr=3e-4": "Straße",
        "lr = 0.00030": "Straße",
        "3e-4": "Straße",
        "lr<1 held": "ΩΜΈΓΑ",
        "lr<abc": "",
        "state=failed": "broken",
        "lr=": "broken Straße ΩΜΈΓΑ",
        f"id={BIG}": "Straße",
        "STRASSE": "Straße",
        "ωμέγα": "ΩΜΈΓΑ",
        '"ASK ZOË"': "broken",
        "paper": "ΩΜΈΓΑ",
        "tag:paper": "ΩΜΈΓΑ",
        "failed": "broken exported",
        "state=running crashed": "retrying",
        "nothing=1": "",
    }.items():
        found = api.get("/api/v1/overview", params={"search": typed}).json()["arms"]
        assert set(names(found)) == set(expected.split()), typed
    assert {arm["params"].get("id") for arm in compared(api, "/api/v1/campaigns/c")["arms"]} == {
        f"{BIG}",
        f"{BIG + 1}",
        None,
    }


def test_silence_and_crashes_show_while_an_arm_goes_on(database_url, lab, api):
    root, crash = lab.folder / "runs", Job(136, "crashed", 100)
    showcase.write_arm(root, "c", "silent", [Job(299, None)], 300, pace=0.9, ended=780)
    showcase.write_arm(root, "d", "slow", [Job(3, None)], 300, pace=600, ended=780)
    showcase.write_arm(root, "d", "once", [crash, Job(110, None)], 300, every=100)
    showcase.write_arm(root, "d", "twice", [crash, crash, Job(100, None)], 300, every=100)
    showcase.write_arm(root, "d", "past-it", [crash, Job(210, None)], 300, every=100)
    showcase.load(lab)

    found = api.get("/api/v1/overview").json()

    arms = {arm["name"]: arm for arm in found["arms"]}
    assert (sorted(names(found["attention"])), found["needing_attention"]) == (["silent", "twice"], 2)
    assert (arms["silent"]["silent_for"] >= 780, arms["silent"]["seconds_left"]) == (True, None)
    assert [(each["seconds_left"], each["attention"]) for each in found["campaigns"] if each["name"] == "c"] == [
        (None, 1)
    ]
    said = "Crashed after update 136; resumes from checkpoint 100."
    assert [arms[name]["setback"] for name in ("once", "twice", "past-it")] == [
        said,
        f"{said} That makes 2 failures in a row.",
        None,
    ]
    assert said in lab.cli("show", "once").out
    assert "Silent for 13m" in lab.cli("status", "silent").out


def test_settings_of_the_built_in_trainer_that_differ_count_as_params(lab, api):
    for name in ("adamw", "muon"):
        trainer = {
            "model": {"gpt": {}},
            "data": [{"path": "/d.bin"}],
            "optimizer": {"name": name},
            "schedule": {"updates": 9},
        }
        showcase.write_arm(lab.folder / "runs", "c", name, until=9, command=None, trainer=trainer)
    showcase.load(lab)

    found = compared(api, "/api/v1/campaigns/c", group="trainer.optimizer.name")

    assert names(found["groups"]) == ["trainer.optimizer.name=adamw", "trainer.optimizer.name=muon"]
    assert found["shared"] == {"seed": "0"}
