import json
import warnings

import pytest

from flux2_te import Encoder, Flux2TEError, Flux2TEWarning
from flux2_te.config.recipe_choice import choose_recipe


@pytest.fixture
def pipeline(own_qwen, tmp_path):
    """Makes the model a part of a diffusers folder, and gives the recipe that it then gets."""
    own_qwen.rename(tmp_path / "text_encoder")

    def recipe(index, **flags):
        (tmp_path / "model_index.json").write_text(index)
        return Encoder.load(tmp_path, **flags)._engine.spec.recipe.name

    return recipe


def named(name):
    return json.dumps({"_class_name": name})


def test_the_pipeline_chooses_among_a_familys_recipes(pipeline):
    assert pipeline(named("ZImagePipeline")) == "z-image"
    assert pipeline(named("Flux2KleinPipeline")) == pipeline("{}") == "klein"
    assert pipeline(named("ZImagePipeline"), recipe="klein") == "klein"


def test_another_models_folder_draws_a_warning_until_the_recipe_is_named(pipeline):
    with pytest.warns(Flux2TEWarning, match="part of a ZImageOmniPipeline.*--recipe klein"):
        assert pipeline(named("ZImageOmniPipeline")) == "klein"
    with pytest.raises(Flux2TEError, match=r"model_index\.json is not valid JSON"):
        pipeline("{")
    with warnings.catch_warnings():
        warnings.simplefilter("error", Flux2TEWarning)
        assert pipeline("{", recipe="klein") == "klein"


@pytest.mark.filterwarnings("error::flux2_te.Flux2TEWarning")
def test_every_flux2_pipeline_of_diffusers_is_known():
    import diffusers

    names = [name for name in dir(diffusers) if name[:5] + name[-8:] == "Flux2Pipeline"]
    assert len(names) > 4
    for name in names:
        family, recipe = ("qwen3", "klein") if "Klein" in name else ("mistral", "dev")
        assert choose_recipe(family, name).name == recipe
