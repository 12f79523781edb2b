"""What watches the world for a running chunk. A monitor decides nothing: it turns what it sees into events."""
