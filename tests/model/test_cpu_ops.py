"""They run on any CPU, only more slowly."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.engine.weights.loading import blank_layer, fill_layer
from flux2_te.model import cpu_ops
from flux2_te.model.cpu_ops import CpuOps
from flux2_te.model.forward import Residual, attention_block, mlp_block
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import Rows, Span
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import DTYPES, Prefix, Stacked
from flux2_te.verify.accuracy import row_errors
from tests import references as ref
from tests.engine.test_agreement import CAPTIONS, prompts_of_lengths

CPU = torch.device("cpu")


@pytest.mark.parametrize(("rows", "in_columns"), [(1, True), (37, True), (37, False)])
@pytest.mark.parametrize("kind", ["merged", "stacked", "biased"])
def test_the_mlp_is_transformers(rows, in_columns, kind):
    config = replace(SHAPES["tiny"], mlp_bias=kind == "biased")
    tensors = RandomCheckpoint("m", config).tensors(1)
    layer = fill_layer(blank_layer(config, "bf16", CPU), tensors, 0)
    if kind == "stacked":
        layer = replace(layer, gate_up=Stacked.of(list(layer.gate_up.weight.chunk(2))))
    theirs = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=160, mlp_bias=config.mlp_bias))
    theirs.load_state_dict({n: tensors[f"layers.0.mlp.{n}"].read() for n in theirs.state_dict()})
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(rows))
    mlp_block(CpuOps(config, True, in_columns=in_columns), ours := Residual(x.clone()), layer)
    truth = theirs(torch.rms_norm(x, (64,), layer.mlp_norm.float(), config.eps))
    assert row_errors(ours.total - x, truth).max() < 0.015


@pytest.mark.parametrize(("rows", "in_columns"), [(128, True), (129, False)])
def test_many_rows_keep_the_usual_layout(rows, in_columns):
    ops = CpuOps(SHAPES["tiny"], wide_stream=True).for_rows(rows)
    assert ops.in_columns == in_columns and ops.wide_stream


@pytest.mark.parametrize("seed", range(24))
def test_attention_is_the_plain_ops_for_any_spans_and_tables(seed, monkeypatch):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    family = "llama" if seed % 2 else "qwen3"  # only Qwen's heads have norms
    kinds = {"family": family, "attention_bias": seed % 3 == 0}
    config, spans, count = replace(SHAPES["tiny"], **kinds), [], 0
    if seed == 7:  # as for a very long prompt
        monkeypatch.setattr(cpu_ops, "MOST_SCORES", 0)
    for _ in range(rng.randint(1, 3)):
        keys, pads, shared = rng.randint(1, 70), rng.choice([0, 1, 40]), rng.randint(0, 5)
        rewind, unseen = rng.randint(0, keys), rng.randrange(keys)
        spans.append(Span(count, keys + pads, keys, shared, rewind, unseen))
        count += keys + pads + rng.randint(0, 3)
    tensors = RandomCheckpoint("m", config).tensors(1)
    prefix = Prefix(torch.randn(5, 2 * config.kv_width, generator=generator), torch.ones(()))
    layer = replace(fill_layer(blank_layer(config, "fp32", CPU), tensors, 0), past=prefix)
    x, rows = torch.randn(count, 64, generator=generator), Rows.on(CPU, spans)
    tables = [layer_tables(replace(config, theta=theta), 128, CPU)[0] for theta in (10.0, 1e6)]
    results = []
    for ops in (CpuOps(config).for_rows(count), TorchOps(config)):
        stream = Residual(x.clone())
        for rotary in tables:
            attention_block(ops, stream, layer, rotary, rows)
        results.append(torch.cat([(stream.total - x)[s.start : s.start + s.rows] for s in spans]))
    assert row_errors(*results).max() < 1e-5


@pytest.mark.parametrize("length", [64, 512])
def test_bf16_meets_its_limit_and_neighbours_change_no_bit(qwen, length, cpu_with_bf16):
    tokenizer, edges = ref.load_tokenizer(qwen), [length + n for n in (-12, -1, 0, 88)]
    prompts = ["", *CAPTIONS, *prompts_of_lengths(tokenizer, "x", edges)[0]]
    peer, truth = (
        ref.diffusers_embeds(ref.load_model(qwen, DTYPES[kind]), tokenizer, prompts, length=length)
        for kind in ("bf16", "fp32")
    )
    encoder = Encoder.load(qwen, device="cpu", precision="bf16", max_length=length, batch_size=2)
    assert isinstance(encoder.embedder.engine().ops, CpuOps)
    ref.assert_as_close_as(encoder.encode(prompts), peer, truth)
    first, second = (encoder.encode([other, "a red fox"]) for other in ("a", CAPTIONS[1]))
    assert torch.equal(first.prompt_embeds[1], second.prompt_embeds[1])
