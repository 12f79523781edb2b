"""The side that an arm leaves: it stops for good, and its bundle is written."""
