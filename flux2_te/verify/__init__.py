"""Compares embeddings with a reference in fp32, on the user's own weights and machine."""
