"""A program that uses the Python client or the routes as a manual has shown them still works."""

import json
import re
from functools import partial
from pathlib import Path

import httpx2
import jsonschema_rs
import pytest
from support.releases import unpack
from support.waiting import until

import trainonce
from lasting.routes import routes_in
from lasting.test_how_to import SCRIPT
from orchestrator.api.client import Client
from orchestrator.errors import (
    BadInputError,
    ConflictError,
    ImpossibleError,
    NotFoundError,
    Problem,
    SpecError,
    UnavailableError,
)
from orchestrator.service.backend import every
from orchestrator.service.bodies import (
    AdoptBody,
    AmendBody,
    BranchBody,
    CurveQuery,
    EventQuery,
    ExportBody,
    HandoffBody,
    LogQuery,
    MoveBody,
    ReclaimBody,
    RehearseBody,
    ResealBody,
    RestartBody,
    Search,
    SubmitBody,
    UpdateQuery,
)

RELEASED = [
    each for path in Path(__file__).parent.glob("routes-*.json") for each in json.loads(path.read_text()).items()
]
ARM = "/api/v1/campaigns/c/arms/a"
METRICS = """
    trainonce_arms trainonce_allocations_total trainonce_gpu_seconds trainonce_arm_update trainonce_arm_until
    trainonce_arm_loss trainonce_arm_seconds_left trainonce_arms_needing_attention trainonce_alerts_waiting
    trainonce_reconciled_timestamp_seconds
"""


@pytest.fixture
def answers(monkeypatch):
    """Every answer that this process gets over HTTP."""
    got, send = [], httpx2.Client.send

    def recording(*arguments, **options):
        got.append(send(*arguments, **options))
        return got[-1]

    monkeypatch.setattr(httpx2.Client, "send", recording)
    return got


def submit_and_read(client, lab):
    lab.write("train.py", f"{SCRIPT}print('trained')")
    campaign = {"spec": lab.campaign(command="python3 train.py").read_text(), "base_dir": str(lab.project)}
    plan = client.submit(SubmitBody(**campaign, dry_run=True))
    assert client.submit(SubmitBody(**campaign, confirm=plan.fingerprint)).arms[0].new
    assert next(client.stream_events(after=0)).arm == "c/a"
    until(lambda: not client.arms(names=["c"]).items[0].active, "its last job to leave")
    assert client.tick(names=["c"]).problems == []

    assert client.show(campaign="c", arm="a").update == 10
    pages = partial(client.updates, "c", "a", UpdateQuery(metric=["loss"], first=2, last=5), limit=3)
    assert [(each.update, each.metrics) for each in every(pages)] == [(n, {"loss": 1 / n}) for n in range(2, 6)]
    assert [each.kind for each in client.events("c", "a", which=EventQuery(kind=["submitted"])).items] == ["submitted"]
    assert client.logs("c", "a", LogQuery(tail=1)).text == "trained\n"
    assert client.curves("c", "a", CurveQuery(metric=["loss"]))[0].counted.updates[-1] == 10
    assert 0 < client.timeline("c", "a").goodput < 1
    assert client.overview(Search(state="completed")).matching["arms"] == 1
    assert client.campaign("c", Search(search="a", sort="name", reverse=True)).arms[0].name == "a"
    assert [each.status for each in client.verify("c", "a", quick=True)] == ["valid"]
    assert client.rehearse(RehearseBody(**campaign, set=["gate=exit 1"], updates=2))[0].verdict == "failed"


def use_the_other_routes(http, lab):
    assert http.get("/healthz").is_success
    assert http.get("/api/v1/me", headers={"Host": "lab.example"}).json()["may_write"]
    assert http.get("/api/v1/events", params={"kind": "submitted", "tail": 1}).json()[0]["arm"] == "c/a"
    assert http.get(f"{ARM}/updates.csv", params={"first": 10, "metric": "loss"}).text.split()[1].endswith(",0.1")
    assert http.post(f"{ARM}/export", json={"out": str(lab.folder / "one")}).json()["update"] == 10
    assert set(METRICS.split()) <= set(re.findall(r"# TYPE (\w+)", http.get("/metrics").text))
    assert "trained" in http.get(f"{ARM}/logs.txt").text
    assert (
        http.get("/api/v1/campaigns/c/comparison", params={"group": "-seed"}).json()["groups"][0]["last"]["mean"] == 0.1
    )
    problem = http.get(f"{ARM}-unknown").json()
    assert (problem["status"], {"type", "title", "detail"} <= problem.keys()) == (404, True)


def compare_and_tidy(http, lab):
    def answer(method, path, **body):
        return http.request(method, path if "/api" in path else f"/api/v1/{path}", json=body or None).raise_for_status()

    assert answer("GET", "results").json()[0]["metrics"] == {"loss": 0.1}
    assert answer("GET", "results/groups").json()[0]["arms"] == ["a"]
    assert answer("GET", "results.csv").text.split()[1].endswith(",0.1")
    assert (answer("GET", "usage").json()[0]["name"], answer("GET", "names").json()) == ("a", ["c"])
    assert answer("POST", f"{ARM}/rollback", to=10, dry_run=True).json()["changed"]
    assert answer("POST", f"{ARM}/labels", add=["kept"]).json()["changed"]
    assert answer("POST", "cleanings", dry_run=True).json() == []
    spare = lab.campaign(command="true", arms={"spare": {}}, campaign="d").read_text()
    answer("POST", "campaigns", spec=spare, base_dir=str(lab.project), hold=True)
    assert http.get("/api/v1/differences", params={"left": "c/a", "right": "d/spare"}).json()["settings"]
    assert answer("POST", "campaigns/d/arms/spare/rename", name="gone").json()["arm"]["name"] == "gone"
    assert answer("POST", "deletions", names=["d"], dry_run=True).json()[0]["name"] == "gone"
    answer("DELETE", "campaigns/d/arms/gone")


def meet_the_errors(client, lab):
    with pytest.raises(SpecError) as bad:
        client.submit(SubmitBody(spec="campaign: c\narms: {a: {}}\ncomand: x", base_dir=str(lab.project), file="f"))
    assert (Problem, 3, True) in [(type(each), each.line, "comand" in each.message) for each in bad.value.problems]
    assert bad.value.problems[0].file.endswith("f")
    with pytest.raises(NotFoundError):
        client.show("c", "unknown")
    with pytest.raises(BadInputError):
        client.amend("c", "a", AmendBody(set=["until=never"]))
    with pytest.raises(ConflictError):
        client.submit(SubmitBody(spec=lab.file.read_text(), base_dir=str(lab.project), set=["seed=1"]))
    weights = Path(client.show("c", "a").output, "checkpoint-10/model.safetensors")
    away = weights.rename(lab.folder / "away")
    with pytest.raises(ImpossibleError):
        client.export(ExportBody(names=["c"], out=str(lab.folder / "none")))
    away.rename(weights)


def change_and_move(client, lab):
    assert client.export(ExportBody(names=["c"], out=str(lab.folder / "all")))[0].update == 10
    assert client.amend("c", "a", AmendBody(set=["resources.time=12h"])).changed
    assert client.branch("c", "a", BranchBody(name="b", update=10, set=["until=20"], dry_run=True)).arms[0].new
    assert client.restart("c", "a", RestartBody(dry_run=True)).changed
    assert [client.cancel("c", "a", now=True).changed, client.resume("c", "a").changed] == [False, False]
    Path(client.show("c", "a").output, "checkpoint-10/manifest.txt").write_text("new paths")
    assert client.reseal("c", "a", ResealBody(accept="new paths")).changed
    assert client.handoff("c", "a", HandoffBody(out=str(lab.folder / "lost"), to="anyone")).checkpoints == [10]
    assert client.reclaim("c", "a", ReclaimBody(force="it was lost")).arm.state == "completed"
    assert client.installation().name
    unpack(Path(__file__).with_name("format-1.tar.xz").read_bytes(), lab.folder, only="bundle")
    assert client.adopt(AdoptBody(bundle=str(lab.folder / "bundle"), set=["root=runs"])).checkpoints[0] == 6
    assert client.reindex(root=str(lab.project / "runs")).problems == []


def move_among_clusters(lab, monkeypatch):
    """To where it is already, which takes no second installation."""
    (lab.home / "clusters.yaml").write_text("here: {scheduler: local}")
    monkeypatch.setenv("TRAINONCE_CLUSTER", "here")
    with lab.service() as server, Client(server.url, "sesame") as client:
        assert client.clusters() == []
        assert not client.move("c", "a", MoveBody(to="here")).changed
    monkeypatch.delenv("TRAINONCE_CLUSTER")


def test_every_method_and_route_answers_as_it_did(lab, answers, monkeypatch):
    for name, value in {"TOKEN": "sesame", "HOST": "127.0.0.2", "ALLOWED_HOSTS": "one.example,lab.example"}.items():
        monkeypatch.setenv(f"TRAINONCE_{name}", value)
    signed_in = {"Authorization": "Bearer sesame"}
    with (
        lab.service() as server,
        Client(server.url, "sesame") as client,
        httpx2.Client(base_url=server.url, headers=signed_in, trust_env=False, timeout=None) as http,
    ):
        assert server.url.startswith("http://127.0.0.2:")
        submit_and_read(client, lab)
        use_the_other_routes(http, lab)
        meet_the_errors(client, lab)
        compare_and_tidy(http, lab)
        change_and_move(client, lab)
        today = routes_in(http.get("/api/v1/openapi.json").json())
    with pytest.raises(UnavailableError), Client(url=server.url, token="sesame") as client:
        client.arms()
    move_among_clusters(lab, monkeypatch)

    assert RELEASED
    for route, shown in (*RELEASED, *today.items()):
        assert set(shown["takes"]) <= set(today[route]["takes"]), route
        assert set(shown["needs"]) >= set(today[route]["needs"]), route
        pattern = re.sub(r"\{\w+\}", "[^/]+", route)
        got = [
            one for one in answers if one.is_success and re.fullmatch(pattern, f"{one.request.method} {one.url.path}")
        ]
        assert got, f"{route} was not used"
        for answer in got if shown["answer"] else ():
            jsonschema_rs.validate(shown["answer"], answer.json())


def test_the_errors_can_be_caught_by_their_kinds():
    assert all(issubclass(each, BadInputError) for each in (SpecError, NotFoundError))
    kinds = (BadInputError, ConflictError, ImpossibleError, UnavailableError, trainonce.ContractError)
    assert all(issubclass(each, trainonce.TrainonceError) for each in kinds)
