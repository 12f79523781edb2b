"""One validator for each format that checkpoints are written in."""
