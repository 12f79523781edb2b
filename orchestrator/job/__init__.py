"""What runs inside an allocation, and the routines that jobs share with the service. No database, no web."""
