"""Benchmarks. docs/reference/performance.md has their method and their figures."""
