"""Writes a model as one INT8 file, which ComfyUI reads too."""
