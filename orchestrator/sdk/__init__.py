"""An installation from Python: `trainonce.connect()`, and the way to a backend that the command line shares."""
