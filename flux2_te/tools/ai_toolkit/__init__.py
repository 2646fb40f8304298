"""ai-toolkit."""

from flux2_te.tools.ai_toolkit import cache, config
from flux2_te.tools.tool import MISTRAL_3_1, Tool

AI_TOOLKIT = Tool(
    "ai-toolkit",
    cache.MODELS,
    cache.place,
    cache.serialize,
    cache.is_for,
    read_folder=cache.read_folder,
    read_config=config.read_config,
    is_own=lambda path, caption: True,  # the caption is in the name
    config_kind="ai-toolkit's job YAML",
    needs_arch=True,
    takes_trigger=True,
    beside_images=True,
    dev_weights=MISTRAL_3_1,
)
