"""The use cases and the reconciler. The API and the command line are thin layers over these."""
