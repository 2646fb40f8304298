"""The one forward, its weights, its torch ops, and what runs it."""
