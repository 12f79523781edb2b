"""Where programs import the arguments of `Client`'s methods from."""

from orchestrator.schemas.bodies import (
    AdoptBody,
    AmendBody,
    CurveQuery,
    EventQuery,
    ExportBody,
    HandoffBody,
    LogQuery,
    ReclaimBody,
    RehearseBody,
    ResealBody,
    RestartBody,
    Search,
    SubmitBody,
    UpdateQuery,
)

__all__ = [
    "AdoptBody",
    "AmendBody",
    "CurveQuery",
    "EventQuery",
    "ExportBody",
    "HandoffBody",
    "LogQuery",
    "ReclaimBody",
    "RehearseBody",
    "ResealBody",
    "RestartBody",
    "Search",
    "SubmitBody",
    "UpdateQuery",
]
