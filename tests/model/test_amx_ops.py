"""They run on any CPU, only more slowly."""

from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from flux2_te.checkpoint.synthetic import SHAPES, RandomCheckpoint
from flux2_te.model.amx_ops import AmxOps
from flux2_te.model.forward import Residual, mlp_block
from flux2_te.model.weights import Stacked
from flux2_te.runtime.loading import blank_layer, fill_layer
from flux2_te.verify.accuracy import row_errors


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("kind", ["merged", "stacked", "biased"])
def test_the_mlp_is_transformers(rows, kind):
    config = replace(SHAPES["tiny"], mlp_bias=kind == "biased")
    tensors = RandomCheckpoint("m", config).tensors(1)
    layer = fill_layer(blank_layer(config, "bf16", torch.device("cpu")), tensors, 0)
    if kind == "stacked":
        layer = replace(layer, gate_up=Stacked.of(list(layer.gate_up.weight.chunk(2))))
    theirs = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=160, mlp_bias=config.mlp_bias))
    theirs.load_state_dict({n: tensors[f"layers.0.mlp.{n}"].read() for n in theirs.state_dict()})
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(rows))
    mlp_block(AmxOps(config, wide_stream=True), ours := Residual(x.clone()), layer)
    truth = theirs(torch.rms_norm(x, (64,), layer.mlp_gain.float(), config.eps))
    assert row_errors(ours.total - x, truth).max() < 0.015


@pytest.mark.parametrize(("threads", "rows", "kept"), [(2, 512, 1), (16, 96, 1), (16, 512, 0)])
def test_many_rows_on_many_cores_keep_the_usual_layout(monkeypatch, threads, rows, kept):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    ops = AmxOps(SHAPES["tiny"], wide_stream=True).for_rows(rows)
    assert isinstance(ops, AmxOps) == kept and ops.wide_stream
