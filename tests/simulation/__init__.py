"""A seeded, deterministic simulation of one arm's life.

The real rules, lease, chain, takeover and allocation life run against a simulated Slurm, storage and clock.
What stands in for real code is the chunk itself (work.py): its ranks are a pulse, and its checkpoints are empty.
"""
