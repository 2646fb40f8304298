"""The files that embeddings are stored in, one format to a module. No torch."""
