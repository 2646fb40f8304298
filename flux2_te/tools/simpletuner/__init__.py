"""SimpleTuner."""

from flux2_te.tools.simpletuner import cache, config
from flux2_te.tools.tool import MISTRAL_3_1, Tool

SIMPLETUNER = Tool(
    "simpletuner",
    cache.MODELS,
    cache.place,
    cache.serialize,
    cache.is_for,
    read_folder=lambda root, ending, trigger: cache.read_images(root, ending),
    read_config=config.read_config,
    is_own=lambda path, caption: True,  # the caption is in the name
    config_kind="SimpleTuner's config.json or its JSON of data backends",
    extra_prompts=(cache.DROPOUT,),
    pads=True,
    dev_weights=MISTRAL_3_1,
    dev_recipe="dev-simpletuner",
)
