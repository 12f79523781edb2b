"""What the command line, the API and its client exchange with the service."""
