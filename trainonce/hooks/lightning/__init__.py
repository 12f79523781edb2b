"""The hook for Lightning, under either of its names: `lightning` and `pytorch_lightning`."""
