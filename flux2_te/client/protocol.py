"""What the service and its client must agree on."""

VERSION = 1
MAX_BODY_BYTES = 2**20
MAX_PROMPTS = 32
MAX_COUNTED = 4096  # prompts in one request for token counts
SAFETENSORS = "application/x-safetensors"
