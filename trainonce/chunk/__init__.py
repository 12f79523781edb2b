"""One chunk of training, as the process that leads it sees it."""
