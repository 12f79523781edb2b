"""Follows a torch loop that has no hook, from its optimizer, its backward passes and the files that it writes."""
