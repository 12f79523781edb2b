"""Telling a whole checkpoint from a torn one by its own contents, without torch and without unpickling."""

from trainonce.layouts.inspection import Report, inspect

__all__ = ["Report", "inspect"]
