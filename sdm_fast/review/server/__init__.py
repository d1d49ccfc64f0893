"""The HTTP layer over a ``ReviewSession``. It imports no torch, and refers to images only by index."""
