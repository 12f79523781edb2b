"""Calling another cluster's installation through the user's own OpenSSH."""
