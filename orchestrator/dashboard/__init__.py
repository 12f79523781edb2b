"""The dashboard: static files that draw themselves from the API."""
