"""The quantised weight formats: one file for each, listed in `known.py`."""
