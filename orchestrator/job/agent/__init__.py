"""The process on each node that runs the command."""
