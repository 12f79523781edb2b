"""Serving weights out of a training checkpoint. It runs on a login node: no torch, no unpickling, flat memory."""

from orchestrator.checkpoints.weights.export import write_weights
from orchestrator.checkpoints.weights.tensors import WeightsError, Written

__all__ = ["WeightsError", "Written", "write_weights"]
