"""The encoder as a local HTTP service."""
