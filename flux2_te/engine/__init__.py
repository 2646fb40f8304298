"""Runs a trunk on requests. It knows weights, settings, rows and positions, and nothing of text."""
