"""From YAML and JSON to validated settings, with the file and line of every value."""
