"""The verbs, by what they act on."""
