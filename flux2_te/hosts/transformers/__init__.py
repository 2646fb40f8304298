"""`TextEncoder`, which stands in for a transformers model, and how programs are given it."""
