"""Several installations as one: this machine's, and those that `clusters.yaml` reaches over SSH."""
