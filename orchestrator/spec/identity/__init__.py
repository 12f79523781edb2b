"""What an arm is known by: the digests of its science and of its code."""
