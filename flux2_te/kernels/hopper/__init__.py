"""The kernels that only Hopper cards run, such as the H100."""
