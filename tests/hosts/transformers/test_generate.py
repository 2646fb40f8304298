"""`generate` on our layers, against transformers' own."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError, TextEncoder
from tests import references as ref
from tests.hosts.transformers.conftest import assert_rows_agree, batch

pytestmark = pytest.mark.usefixtures("no_fallback")


def left_padded():
    return {name: batch()[name].flip(1) for name in ("input_ids", "attention_mask")}


@pytest.mark.parametrize(
    "named",
    [
        {"max_new_tokens": 9, "use_cache": True},
        {"max_length": 17},
        {"max_new_tokens": 9, "do_sample": True, "temperature": 0.15, "top_k": 1},
    ],
)
def test_it_writes_transformers_tokens(pair, named):
    stop = pair[1].generate(**left_padded(), max_new_tokens=3)[0, -1].item()
    named = named | {"eos_token_id": [stop], "pad_token_id": 1, **left_padded()}
    ours, theirs = (model.generate(**named) for model in pair)
    assert torch.equal(ours, theirs) and ours[0, -1] in (1, stop)
    assert_rows_agree(*(model(**batch()).hidden_states[2] for model in pair))


@pytest.mark.parametrize(
    "named", [{"min_new_tokens": 6}, {"forced_eos_token_id": 0}, {"logits_processor": True}]
)
def test_logits_processors_see_and_do_what_they_would_in_transformers(pair, named):
    stop = pair[1].generate(**left_padded(), max_new_tokens=3)[0, -1].item()
    plain = {"eos_token_id": [stop], "pad_token_id": 1, "max_new_tokens": 7, **left_padded()}
    results = []
    seen = []

    def no_repeats(ids, scores):
        seen.append(ids.tolist())
        scores = scores.scatter(1, ids, -torch.inf)
        scores[0, stop] += 99 * (ids.shape[1] == 14)
        return scores

    if "logits_processor" in named:
        named = {"logits_processor": transformers.LogitsProcessorList([no_repeats])}
    for model in pair:
        results.append(model.generate(**plain, **named))
    assert torch.equal(*results) and seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert results[0].tolist() != pair[1].generate(**plain).tolist()


def test_a_processor_that_leaves_no_token_is_an_error(pair):
    processors = [lambda _, scores: scores - torch.inf]
    with pytest.raises(Flux2TEError, match="no token to draw"):
        pair[0].generate(
            **left_padded(), max_new_tokens=3, do_sample=True, logits_processor=processors
        )


def test_processors_get_all_their_tokens_past_the_context(small, fallbacks):
    model = TextEncoder.from_pretrained(small, max_position_embeddings=15)
    written = model.generate(**left_padded(), max_new_tokens=9, forced_eos_token_id=0)
    assert written.shape[1] == 21 and not written[:, -1].any()
    assert "more tokens than its context" in fallbacks.pop()


def test_a_bad_value_is_named_as_generate_names_it(pair):
    with pytest.raises(Flux2TEError, match=r"^top_p must be from 0 to 1"):
        pair[0].generate(**left_padded(), max_new_tokens=3, do_sample=True, top_p=2)


def test_it_follows_the_saved_generation_config_and_torchs_seed(small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "model")
    ref.edit_json(folder / "generation_config.json", repetition_penalty=5.0, max_new_tokens=30)
    ours = TextEncoder.from_pretrained(folder)
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(folder)
    ids = batch()["input_ids"][:1]
    assert torch.equal(ours.generate(ids), theirs.generate(ids))
    drawn = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        drawn.append(ours.generate(ids, do_sample=True).tolist())
    assert drawn[0] == drawn[2] != drawn[1] and isinstance(ours, TextEncoder)


def test_qwen3_vl_writes_from_text_alone(tmp_path):
    from tests.recipes.models import random_vl

    (theirs := random_vl(num_hidden_layers=2)).save_pretrained(tmp_path)
    ours, given = TextEncoder.from_pretrained(tmp_path), left_padded()
    given |= {"mm_token_type_ids": torch.zeros_like(given["input_ids"]), "max_new_tokens": 5}
    assert torch.equal(ours.generate(**given), theirs.generate(**given))
    assert isinstance(ours, TextEncoder)


@pytest.fixture
def one_file(small, tmp_path):
    shutil.copy(small / "tokenizer.json", tmp_path)
    return shutil.copy(small / "model.safetensors", tmp_path / "qwen.safetensors")


def test_one_file_writes_up_to_its_tokenizers_end_of_turn(small, one_file):
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(small)
    ids = batch()["input_ids"][:1]
    whole = theirs.generate(ids, max_new_tokens=9, eos_token_id=[0])
    ours = TextEncoder.from_pretrained(one_file, dtype=torch.float32)
    assert torch.equal(ours.generate(ids, max_new_tokens=9, eos_token_id=[0]), whole)

    end = ref.load_tokenizer(small).convert_tokens_to_ids("<|im_end|>")
    weights = load_file(one_file)
    weights["lm_head.weight"] = head = theirs.lm_head.weight.detach().clone()
    head[end] = 2 * head[whole[0, ids.shape[1]]]
    save_file(weights, ending := one_file.with_name("ending.safetensors"))
    ours = TextEncoder.from_pretrained(ending, dtype=torch.float32)
    assert ours.generate(ids, max_new_tokens=9).tolist() == [[*ids[0].tolist(), end]]


def test_one_file_says_why_it_cannot_write(one_file):
    ids = batch()["input_ids"][:1]
    with pytest.raises(Flux2TEError, match=r"qwen.safetensors cannot write .* given num_beams"):
        TextEncoder.from_pretrained(one_file).generate(ids, max_new_tokens=3, num_beams=2)
    pruned = shutil.copy(one_file, one_file.with_name("pruned.safetensors"))
    ref.drop_tensor(pruned, "model.norm.weight")
    with pytest.raises(Flux2TEError, match=r"it is pruned, .* whole language model$"):
        TextEncoder.from_pretrained(pruned).generate(ids, max_new_tokens=3)


def test_a_max_length_with_no_room_is_named(pair):
    with pytest.raises(Flux2TEError, match="max_length must be over the 12 tokens"):
        pair[0].generate(batch()["input_ids"][:1], max_length=12)
