"""The programs whose caches we write: one folder or file for each, listed in `known.py`."""
