"""Where programs import the way to page through what `Client` lists."""

from orchestrator.schemas.backend import every

__all__ = ["every"]
