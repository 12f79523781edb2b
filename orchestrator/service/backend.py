"""Where programs import the way to page through what `Client` lists."""

from orchestrator.schemas.paging import every

__all__ = ["every"]
