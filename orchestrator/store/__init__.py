"""The database: which arms exist, who is whose twin, and an index of what the arm directories say."""
