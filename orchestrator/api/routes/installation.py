"""The routes of the installation as a whole, and `/metrics` for Prometheus."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel

from orchestrator.api.routing import Using, new_routers
from orchestrator.api.served import Served
from orchestrator.model.records import Outcome, State
from orchestrator.schemas.bodies import AdoptBody, ExportBody, ReindexBody, TickBody
from orchestrator.schemas.views import Adopted, ClusterView, Exported, InstallationView, Pass

reads, writes = new_routers()
unlisted = APIRouter(include_in_schema=False)


class Me(BaseModel):
    name: str
    may_write: bool


@reads.get("/me")
def me(request: Request) -> Me:
    """Whose token this is."""
    return Me.model_validate(request.state.caller, from_attributes=True)


@reads.get("/installation")
def installation(service: Using) -> InstallationView:
    """The name to give as `to` when an arm is handed off to here."""
    return service.installation()


@reads.get("/clusters")
def clusters(service: Using) -> list[ClusterView]:
    """The clusters that the service reaches over SSH, and why any of them cannot be asked just now."""
    return service.clusters()


@writes.post("/adoptions")
def adopt(body: AdoptBody, service: Using) -> Adopted:
    """Verify a bundle, and carry its arm on here. Adopting it again changes nothing."""
    return service.adopt(body)


@writes.post("/exports")
def exports(body: ExportBody, service: Using) -> list[Exported]:
    """Export several arms. If their updates differ, that is a conflict unless `mixed` allows it."""
    return service.export(body)


@writes.post("/reindex")
def reindex(body: ReindexBody, service: Using) -> Pass:
    """Take in every arm under a root that the database does not know."""
    return service.reindex(body.root)


@writes.post("/tick")
def tick(service: Using, body: TickBody | None = None) -> Pass:
    """One pass of the reconciler, which asks the scheduler now, and sends any alerts."""
    return service.tick(body.names if body else ())


@unlisted.get("/metrics")
def metrics(request: Request) -> Response:
    registry = CollectorRegistry()
    registry.register(_Figures(request.app.state.service, request.app.state.background.reconciled_at))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Figures(Collector):
    def __init__(self, service: Served, reconciled_at: float) -> None:
        self._service = service
        self._reconciled_at = reconciled_at

    def collect(self) -> Iterator[Metric]:
        now = self._service.statistics()
        states = GaugeMetricFamily("trainonce_arms", "Arms, by state.", labels=["state"])
        for state in State:
            states.add_metric([state.value], now.states.get(state, 0))
        outcomes = CounterMetricFamily("trainonce_allocations", "Ended allocations, by outcome.", labels=["outcome"])
        for outcome in Outcome:
            outcomes.add_metric([outcome.value], now.outcomes.get(outcome, 0))
        # A gauge: it falls a little when a job turns out to have ended before anyone looked.
        used = GaugeMetricFamily("trainonce_gpu_seconds", "GPU time allocated, by campaign.", labels=["campaign"])
        for campaign, seconds in now.gpu_seconds.items():
            used.add_metric([campaign], seconds)
        yield from (states, outcomes, used)
        yield GaugeMetricFamily("trainonce_arms_needing_attention", "Arms that need a person.", now.needing_attention)
        yield GaugeMetricFamily("trainonce_alerts_waiting", "Alerts not yet delivered.", self._service.alerts.waiting())
        yield GaugeMetricFamily(
            "trainonce_reconciled_timestamp_seconds", "When a pass last ended.", self._reconciled_at
        )
        if clusters := self._service.clusters():
            up = GaugeMetricFamily("trainonce_cluster_reachable", "1 if it answers over SSH.", labels=["cluster"])
            for cluster in clusters:
                up.add_metric([cluster.name], cluster.problem is None)
            yield up
        for name, text in (
            ("update", "newest update"),
            ("until", "last update"),
            ("seconds_left", "training time left"),
            ("loss", "newest loss"),
        ):
            gauge = GaugeMetricFamily(f"trainonce_arm_{name}", f"A running arm's {text}.", labels=["campaign", "arm"])
            for arm in now.running:
                if (value := arm.metrics.get(name) if name == "loss" else getattr(arm, name)) is not None:
                    gauge.add_metric([arm.campaign, arm.name], float(value))
            yield gauge
