"""The folder that `flux2-te run` puts on PYTHONPATH."""
