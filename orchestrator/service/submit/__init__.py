"""`submit`: from a campaign file to recorded arms with queued jobs. Start at `submission`."""
