"""One adapter for each framework whose training loop is followed from inside."""
