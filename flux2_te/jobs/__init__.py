"""From prompts to files: batch, encode and write, overlapped."""
