"""Arms that are spread over installations look as they do in one that has them all. No ssh is needed to show that."""

import json
import sqlite3
from contextlib import ExitStack, closing
from itertools import product

import pytest
from sqlalchemy import select
from support import showcase
from support.showcase import Job
from support.waiting import until

from orchestrator.errors import NotFoundError, UnreachableError
from orchestrator.schemas.comparison import ComparisonQuery
from orchestrator.schemas.filters import EventQuery, Search, Selection
from orchestrator.schemas.station import Station
from orchestrator.schemas.views import Pass
from orchestrator.sdk.connection import connect_to_fleet
from orchestrator.sdk.fleet import comparison, overview, served
from orchestrator.sdk.fleet.attendant import Attendant
from orchestrator.sdk.fleet.events import EventLog
from orchestrator.sdk.fleet.station import LocalStation
from orchestrator.sdk.ssh.remote import Remote
from orchestrator.sdk.ssh.wire import Signature
from orchestrator.service.context import open_context
from orchestrator.service.reports import arms, shares
from orchestrator.service.service import Service
from orchestrator.service.settings import InstallationSettings
from orchestrator.store.removal import remove_arm
from orchestrator.store.tables import ArmRow

CLUSTERS = ("newton", "leo", "mars")
SECRETS = {"env": {"HF_TOKEN": "hf_abcdefghij"}, "exports": {"MY_SECRET": "x7"}, "setup": ["export A_TOKEN=sesame123"]}
MOVED = "lr=1e-3-s1"  # from mars, where it is left behind


class World:
    """`whole` has every arm, and each cluster's database is a copy of that with only its own."""

    def __init__(self, lab, stack):
        self.down, self.calls, self.sent, self.stations = set(), [], [], {}
        self.why = "Connection refused"
        settings = InstallationSettings.load()
        self.whole = stack.enter_context(Service(open_context(settings, "me")))
        for name in CLUSTERS:
            (home := lab.folder / name).mkdir()
            with closing(sqlite3.connect(lab.home / "trainonce.db")) as old, closing(self._open(home)) as new:
                old.backup(new)
            station = LocalStation(settings.model_copy(update={"home": home}), "me", None)
            self.stations[name] = stack.enter_context(closing(station))
            with station._context.database.write() as session:
                for row in session.scalars(select(ArmRow)).all():
                    if (name, row.name) == ("mars", MOVED):
                        row.state, row.archived, row.changed_at = "handed_off", True, row.changed_at - 1
                    elif self.home_of(row.name) != name:
                        remove_arm(session, row.id)
            self.change(name, f"REPLACE INTO installation (number, name) VALUES (1, '{name}')")
        (home := lab.folder / "laptop").mkdir()
        (home / "clusters.yaml").write_text(json.dumps({name: {"ssh": name} for name in CLUSTERS}))
        self.fleet = stack.enter_context(connect_to_fleet(settings.model_copy(update={"home": home})))
        self.ends = self.fleet.roster, self.fleet.surveyor

    def home_of(self, arm):
        """A branch is with its parent, and a setting's seeds are apart."""
        return {"-s2": "leo", "-s3": "mars"}.get(arm[-3:], "newton")

    def change(self, cluster, statement):
        with closing(self._open(self.stations[cluster]._settings.home)) as database, database:
            database.execute(statement)

    def call(self, remote, method, *arguments, **options):
        """Through JSON both ways, as on the wire."""
        if (name := remote.entry.name) in self.down:
            raise remote.host.unreachable(self.why)
        self.calls.append((name, method))
        signature = Signature(getattr(Station, method))
        given = {
            k: v for k, v in signature.parameters.bind(None, *arguments, **options).arguments.items() if k != "self"
        }
        result = getattr(self.stations[name], method)(**signature.load(json.loads(json.dumps(signature.dump(given)))))
        self.sent.append(json.dumps(signature.dump({"return": result})))
        return signature.load(json.loads(self.sent[-1]))["return"]

    def _open(self, home):
        return sqlite3.connect(home / "trainonce.db")


@pytest.fixture
def world(lab, monkeypatch):
    root = lab.folder / "runs"
    showcase.write_sweep(root, until=400)
    broken = Job(30, "crashed", 20, reason="It broke.", fatal=True)
    keys = {"until": 40, "every": 20, "command": "train --api_key abc123def456ghi"}
    showcase.write_arm(
        root, "other", "x-s1", [broken], seed=1, ended=50, params={"lr": 1, "password": "pw"}, **keys, **SECRETS
    )
    showcase.write_arm(root, "other", "x-s2", [Job(40, "finished")], seed=2, ended=500, params={"lr": 2}, **keys)
    showcase.write_arm(root, "other", "x-s3", seed=3, params={"lr": 3}, **keys)
    showcase.load(lab)
    for module in (arms, shares):  # the copies share their directories, which would undo what is made of them here
        monkeypatch.setattr(module, "reconcile_active", lambda *_, **__: None)
    with ExitStack() as stack:
        world = World(lab, stack)
        monkeypatch.setattr(Remote, "call", lambda remote, _, *call, **options: world.call(remote, *call, **options))
        yield world


def plain(view, without=("cluster", "version")):
    def tidy(value):
        if isinstance(value, dict):
            return {key: tidy(each) for key, each in value.items() if key not in without}
        if isinstance(value, list):
            return [*map(tidy, value)]
        return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value

    return tidy(view.model_dump(mode="json"))


def same(ours, theirs):
    assert plain(ours) == plain(theirs)


def test_the_overview_and_a_campaign_are_those_of_one_installation(world):
    searches = [
        *(Search(sort=sort, reverse=back, limit=4) for sort, back in product(("activity", "name", "loss"), (0, 1))),
        *(Search(search=text, sort="name") for text in ("lr=3e-4", "x-s2", "broke", "nothing")),
        *(Search(state=state, sort="name") for state in ("attention", "held")),
        Search(archived=True, sort="name"),
        Search(search="other", sort="progress"),
        Search(search="other", sort="gpu_hours"),
    ]
    for search in searches:
        same(world.fleet.overview(search), world.whole.overview(search))
        same(world.fleet.campaign("other", search), world.whole.campaign("other", search))
    assert {(arm.name[-2:], arm.cluster) for arm in world.fleet.overview(Search(search="other")).arms} == {
        ("s1", "newton"),
        ("s2", "leo"),
        ("s3", "mars"),
    }
    ours, theirs = overview.statistics(*world.ends), world.whole.statistics()
    assert (ours.states, ours.outcomes, ours.needing_attention) == (theirs.states, theirs.outcomes, 1)
    assert ours.gpu_seconds == pytest.approx(theirs.gpu_seconds)
    with pytest.raises(NotFoundError, match="no campaign 'none'"):
        world.fleet.campaign("none", Search())


def test_a_comparison_is_that_of_one_installation_in_four_round_trips(world):
    queries = [
        {},
        {"group": ["-seed"], "metric": ["eval_loss", "loss"], "archived": True},
        {"group": ["-seed"], "metric": ["loss"], "first": 100, "last": 120, "draw": ["lr=3e-4"]},
        {"group": ["optimizer"], "metric": ["accuracy"], "filter": ["group.arms:>3"]},
        {"search": "lion", "filter": ["last:<2.35"], "sort": "best", "reverse": True, "limit": 3},
    ]
    for query in (ComparisonQuery(**each) for each in queries):
        world.calls.clear()
        same(comparison.compare(*world.ends, "sweep", query), world.whole.compare("sweep", query))
        assert len(world.calls) == len(set(world.calls)) <= 4 * len(CLUSTERS)


def test_an_arm_that_has_arrived_counts_once_before_its_old_cluster_is_told(world):
    world.change("mars", f"UPDATE arms SET archived = 0 WHERE name = '{MOVED}'")

    same(world.fleet.overview(Search(sort="name")), world.whole.overview(Search(sort="name")))
    same(comparison.compare(*world.ends, "sweep", ComparisonQuery()), world.whole.compare("sweep", ComparisonQuery()))


def test_a_cluster_out_of_reach_is_searched_summed_and_ranked_as_it_was_seen(world):
    world.fleet.surveyor.look((), Selection(archived=True))
    counted = overview.statistics(*world.ends).outcomes
    world.down.add("newton")

    for search in (Search(sort="name"), Search(search="lr=3e-4", sort="loss"), Search(state="attention")):
        ours = world.fleet.overview(search)
        assert plain(ours, ("cluster", "as_of")) == plain(world.whole.overview(search), ("cluster", "as_of"))
        assert [bool(arm.as_of) for arm in ours.arms] == [arm.cluster == "newton" for arm in ours.arms]
    query = ComparisonQuery(group=["-seed"])
    ours, theirs = comparison.compare(*world.ends, "sweep", query), world.whole.compare("sweep", query)
    assert [(each.name, each.last) for each in ours.groups] == [(each.name, each.last) for each in theirs.groups]
    assert {each.name: max(each.bands["eval_loss"].arms) for each in ours.drawn} == dict.fromkeys(
        ("lr=1e-4", "lr=3e-4", "lr=1e-3"), 2
    )
    assert overview.statistics(*world.ends).outcomes == counted


def test_arms_of_two_clusters_are_compared_and_no_secret_leaves_either(world):
    ours = comparison.differences(world.fleet.surveyor, "other/x-s1", "other/x-s2", with_code=True)

    assert ours.settings == world.whole.differences("other/x-s1", "other/x-s2", with_code=True).settings
    assert {"seed", "params.lr", "env.HF_TOKEN"} <= {each.key for each in ours.settings}
    likenesses = [text for text in world.sent if "code_digest" in text]
    assert len(likenesses) == 2
    for secret in ("hf_abcdefghij", '"x7"', "sesame123", "abc123def456ghi", '"pw"'):
        assert secret not in "".join(likenesses)


def test_events_are_numbered_once_and_keep_their_numbers(world):
    world.down.add("leo")
    stream, log = world.fleet.stream_events(after=0), EventLog(world.fleet.roster)
    first, early = next(stream), log.page(limit=10_000).items
    world.down.clear()
    log.collect(world.fleet.roster.remotes["leo"], attendant=True)

    later = EventLog(world.fleet.roster).page(str(early[-1].id), 10_000).items
    assert first == early[0]
    assert {event.arm[-3:] for event in later} == {"-s2"}
    told = [
        sorted(e.model_dump_json(exclude={"id"}) for e in each)
        for each in (early + later, world.whole.all_events(limit=10_000).items)
    ]
    assert told[0] == told[1]
    submitted = [event for event in early + later if event.kind == "submitted"]
    assert log.page(which=EventQuery(kind=["submitted"], tail=2)).items == submitted[-2:]
    assert log.page(limit=2).cursor == str(early[1].id)


def test_a_service_asks_a_lost_cluster_in_no_request_and_never_prompts_once_it_has_started(world, monkeypatch):
    monkeypatch.setattr(Attendant, "attend", lambda *_: None)
    monkeypatch.setattr(served, "_tick", lambda *_: None)
    leo = world.fleet.roster.remotes["leo"]
    leo.remote.host.prompts = True
    with served.serving(world.fleet, world.whole) as service:
        world.down.add("leo")
        service.overview(Search())
        world.down.clear()
        world.calls.clear()

        assert [arm.name for arm in service.overview(Search(search="other")).arms if arm.as_of] == ["x-s2"]
        with pytest.raises(UnreachableError, match="leo cannot be reached: Connection refused"):
            service.timeline("other", "x-s2")
        assert {name for name, _ in world.calls} == {"newton", "mars"}
        assert [each.name for each in service.clusters() if each.problem] == ["leo"]
        assert not leo.remote.host.prompts


def test_retries_slow_down_and_a_refused_login_is_hardly_repeated(world):
    leo, pauses = world.fleet.roster.remotes["leo"], []
    attendant = Attendant(leo, world.fleet.surveyor, EventLog(world.fleet.roster), 60)
    world.down.add("leo")
    for world.why in [*["Connection refused"] * 8, "me@leo: Permission denied (publickey)"]:
        attendant.visit()
        pauses.append(attendant._pause())
    world.down.clear()
    attendant.visit()

    assert pauses == [2, 4, 8, 16, 32, 64, 120, 120, 900]
    assert (attendant.view().problem, attendant._pause()) == (None, 60)


def test_a_service_ticks_and_logs_each_move_and_a_lasting_problem_once(world, monkeypatch, caplog):
    passes = [Pass(arms=[], moves=[move], problems=["c/b was not moved."]) for move in ("One moved.", "Two moved.")]
    monkeypatch.setattr(Attendant, "attend", lambda *_: None)
    monkeypatch.setattr(served, "_SHORTEST_TICK", 0.01)
    monkeypatch.setattr(world.fleet.roster.settings, "poll_interval", 0.01)
    monkeypatch.setattr(world.fleet, "tick", lambda: passes.pop(0) if passes else Pass(arms=[], problems=["The end."]))

    with served.serving(world.fleet, world.whole):
        until(lambda: "The end." in caplog.messages, "three passes")

    assert caplog.messages == ["One moved.", "c/b was not moved.", "Two moved.", "The end."]
