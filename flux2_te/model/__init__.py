"""The mathematics alone: rows, weights, the one forward and its torch ops."""
