"""What a running chunk hears from: the scheduler, requests, nodes, logs and saves."""
