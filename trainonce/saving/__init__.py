"""Saving checkpoints: staging, sealing, publishing and pruning them."""
