"""The trunk's ops in Triton, one kernel family to a file."""
