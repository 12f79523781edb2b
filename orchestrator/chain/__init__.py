"""Applies the rules to an arm: queues its jobs, and gets its lease."""
