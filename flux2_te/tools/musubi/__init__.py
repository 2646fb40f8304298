"""musubi-tuner."""

from flux2_te.tools.musubi import cache, config
from flux2_te.tools.tool import Tool

MUSUBI = Tool(
    "musubi",
    cache.MODELS,
    cache.place,
    cache.serialize,
    cache.is_for,
    read_folder=cache.read_images,
    read_config=config.read_config,
    is_own=cache.is_own,
    config_kind="musubi-tuner's dataset TOML",
    dtypes=("bf16",),
    needs_arch=True,
    names_by_id=True,
    keeps_using_files=True,
)
