"""What a job does before any command runs."""
