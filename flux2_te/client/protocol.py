"""What the service and its client must agree on."""

import os

VERSION = 1
MAX_BODY_BYTES = 2**20
MAX_PROMPTS = 32
MAX_REPLY_BYTES = 2**29  # of several prompts, padded to their longest
MAX_COUNTED = 4096  # prompts in one request for token counts
SAFETENSORS = "application/x-safetensors"


def api_key() -> str | None:
    """Returns FLUX2_TE_API_KEY without its outer spaces, which a header cannot carry."""
    return os.environ.get("FLUX2_TE_API_KEY", "").strip() or None
