"""What a training process imports, and the formats on disk.

This package needs only the standard library of Python 3.10, because every job puts a copy of it on
the path of the user's own environment.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainonce.errors import ContractError, TrainonceError

if TYPE_CHECKING:
    from orchestrator.sdk.lab import Lab
    from trainonce.run import Run, attach

__version__ = "0.2.0.dev0"
__all__ = ["ContractError", "Run", "TrainonceError", "__version__", "attach", "connect"]


def connect(cluster: str | None = None) -> "Lab":
    """What the command line works on, by the same variables; or that cluster alone. It needs no running service."""
    try:
        lab, connection = (importlib.import_module(f"orchestrator.sdk.{name}") for name in ("lab", "connection"))
    except ImportError as error:
        raise TrainonceError(f"connect() needs trainonce installed in this environment: {error}.") from None
    connected: Lab = lab.Lab(connection.connect(cluster))
    return connected


def __getattr__(name: str) -> Any:
    """Every Python process of a job imports this package at its start, older ones too, and few need the calls."""
    if name not in ("Run", "attach"):
        raise AttributeError(f"module 'trainonce' has no attribute {name!r}")
    return getattr(importlib.import_module("trainonce.run"), name)
