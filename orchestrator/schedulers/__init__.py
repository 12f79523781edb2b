"""Slurm and the local scheduler, behind one narrow interface."""
