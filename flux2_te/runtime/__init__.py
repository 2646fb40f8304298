"""A model on a device: the start, the batch loop, placement, streaming and graphs."""
