"""The side that adopts a bundle: it is verified, staged, and made this installation's."""
