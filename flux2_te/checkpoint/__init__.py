"""From a name or a path to a config and checked tensors. Opening one imports no torch."""
