"""Timings of kernels and whole prompts, beside what limits them and what they replace."""
