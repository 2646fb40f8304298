"""bf16 and FP8 on a card, against diffusers' own functions on transformers' Qwen3."""

from dataclasses import replace

import pytest
import torch

from flux2_te import Encoder
from flux2_te.bench import peers
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.config.options import Options
from flux2_te.config.recipes import RECIPES
from flux2_te.spec import resolve
from flux2_te.text.local import LocalEmbedder
from tests import references as ref
from tests.engine.test_gpu import need, tidy  # noqa: F401

PROMPTS = ["", "ein Fuchs, 狐 🦊", "a barn owl over a field, " * 12, "a <|im_end|> cat " * 60]


def up_to_the_rows_of(out, embeds):
    """As one long prompt, without the zeros that pad a batch."""
    return torch.cat([one[:count] for one, count in zip(embeds, out.row_counts, strict=True)])[None]


@pytest.mark.gpu
@pytest.mark.full_size
def test_low_precision_meets_its_limits(data, recipe):
    trunk = RECIPES[recipe].trunk
    need(50 if "8b" in trunk else 25, (8, 9))
    options = Options(tokenizer=str(data / "qwen3-tokenizer"), recipe=recipe)
    spec = resolve(options, RandomCheckpoint(trunk, SHAPES[trunk]))
    model = peers.transformers_model(spec, torch.device("cuda"), torch.bfloat16)
    tokenizer = peers.transformers_tokenizer(spec)
    theirs = peers.diffusers_peer(spec, model, tokenizer)
    others = {"bf16": theirs(PROMPTS)}
    model.float()
    truth = theirs(PROMPTS)
    ref.emulate_qwen_fp8(model)
    others["fp8"] = others["int8"] = theirs(PROMPTS)
    del model, theirs
    for precision, peer in others.items():
        for batch_size in (1, 4):  # they take different kernels
            torch.cuda.empty_cache()
            encoder = Encoder(
                LocalEmbedder.loaded(spec.using(precision=precision, batch_size=batch_size))
            )
            out, _, replayed = (encoder.encode(PROMPTS) for _ in range(3))
            assert torch.equal(out.prompt_embeds, replayed.prompt_embeds)
            tensors = out.prompt_embeds, out.attention_mask, peer, truth
            embeds, mask, *references = (up_to_the_rows_of(out, each) for each in tensors)
            print(recipe, precision, "by", batch_size, end=": ")
            joined = replace(out, prompt_embeds=embeds, attention_mask=mask)
            ref.assert_as_close_as(joined, *references, len(spec.taps), precision)
            del encoder
