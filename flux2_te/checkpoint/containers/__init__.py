"""The kinds of file and folder that hold a model. Each is a `Checkpoint`."""
