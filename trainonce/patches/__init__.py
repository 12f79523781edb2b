"""What is changed in a job's Python processes so that they behave on a cluster."""
