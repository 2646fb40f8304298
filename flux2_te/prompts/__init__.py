"""Files of prompts, read and checked. No torch."""
