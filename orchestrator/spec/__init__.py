"""From a campaign file to resolved arms and their digests."""
