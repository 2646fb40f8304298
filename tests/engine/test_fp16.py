"""fp16, in which cards without bf16 multiply. A CPU stands in for them where there is no card."""

import pytest
import torch

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.config.sampling import Sampling
from flux2_te.model.fp16_ops import Fp16Ops
from flux2_te.model.weights import Matrix
from flux2_te.verify.accuracy import row_errors
from tests import quantized
from tests import references as ref
from tests.engine.test_decoder import DEVICE, PROMPTS, decoder_for, greedy
from tests.engine.test_isolation import during_forward
from tests.verify.test_formats import FORMATS

PROMPT = "a red fox in the snow"


@pytest.mark.parametrize("has_bias", [False, True])
def test_rows_far_outside_fp16s_range_keep_its_precision(has_bias):
    torch.manual_seed(0)
    sizes = torch.tensor([0, 1e-12, 1e-5, 1, 7e4, 1e12])
    x = (torch.randn(6, 256) * sizes[:, None]).to(DEVICE)
    x[3, 7] = 2e4  # as a massive activation stands out
    weight = torch.randn(96, 256).half().to(DEVICE)
    bias = torch.randn(96).to(DEVICE) if has_bias else None
    (ours,) = Fp16Ops(SHAPES["tiny"]).products(x, Matrix(weight, bias=bias), torch.float32)
    truth = x.double() @ weight.double().T + (bias if has_bias else 0)
    assert torch.equal(ours[0].double(), truth[0])
    errors = (ours - truth).norm(dim=1) / truth.norm(dim=1)
    assert errors[1:].max() < 2**-10


def test_a_model_that_overflows_in_transformers_fp16_is_as_exact_as_bf16(tmp_path):
    model = ref.load_model(ref.save_random_model(tmp_path, num_hidden_layers=3), torch.bfloat16)
    with torch.no_grad():
        mlp = model.model.layers[1].mlp
        mlp.gate_proj.weight *= 2**10
        mlp.up_proj.weight *= 2**10
    model.save_pretrained(tmp_path)
    tokenizer = ref.load_tokenizer(tmp_path)
    out = Encoder.load(tmp_path, precision="fp16", layers=(2,), max_length=64).encode(PROMPT)

    def theirs(dtype):
        model = ref.load_model(tmp_path, dtype)
        return ref.diffusers_embeds(model, tokenizer, [PROMPT], (2,), 64).float()

    assert not theirs(torch.float16).isfinite().all()
    truth = theirs(torch.float32)
    ours = row_errors(out.prompt_embeds.cpu(), truth).mean()
    assert ours < row_errors(theirs(torch.bfloat16), truth).mean() / 2


@pytest.mark.parametrize("kind", quantized.FILES)
def test_each_format_is_near_its_own_fp32(tmp_path, kind):
    path = FORMATS[kind](tmp_path)
    ours, truth = (
        Encoder.load(path, precision=precision, layers=(1, 2), max_length=64).encode(PROMPT)
        for precision in ("fp16", "fp32")
    )
    assert 0 < row_errors(ours.prompt_embeds, truth.prompt_embeds).mean() < 2**-8


def test_it_writes_transformers_tokens(tmp_path):
    ref.save_random_model(tmp_path, num_hidden_layers=4)
    decoder = decoder_for(tmp_path, precision="fp16")
    assert decoder.engine.weights.example.qkv.weight.dtype == torch.float16
    assert decoder.generate(PROMPTS, Sampling(8)) == greedy(ref.load_model(tmp_path), PROMPTS, 8)


def test_a_hosts_sums_in_fp16_are_off_during_a_forward_alone(monkeypatch):
    matmul = torch.backends.cuda.matmul
    encoder = Encoder.load("tiny", precision="fp16", layers=(2,), max_length=64)
    seen = []
    during_forward(monkeypatch, lambda: seen.append(matmul.allow_fp16_accumulation))
    matmul.allow_fp16_accumulation = True
    try:
        encoder.encode(PROMPT)
        assert seen == [False] and matmul.allow_fp16_accumulation
    finally:
        matmul.allow_fp16_accumulation = False
