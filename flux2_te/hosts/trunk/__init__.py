"""The trunk alone, for a host that brings its own tokenizer, template and padding."""
