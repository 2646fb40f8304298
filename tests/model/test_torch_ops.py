from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.engine.weights.loading import blank_layer, fill_layer
from flux2_te.model.forward import Residual, attention_block
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import Rows, Span
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import KVCache


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -99.0, 99.0])
def test_a_peak_shows_a_value_wherever_it_lies(dtype, value):
    generator, places = torch.Generator().manual_seed(0), [0, 17, 40_000, 70_002]
    rows = torch.randn(len(places) + 1, 70_003, generator=generator).to(dtype)
    rows[range(len(places)), places] = value
    expected = np.abs(rows.float().numpy()).max(1)
    _, peaks = TorchOps(SHAPES["tiny"]).gather_rows(rows[:, None], torch.arange(len(rows))[:, None])
    np.testing.assert_array_equal(peaks.float().numpy(), expected)


@pytest.mark.parametrize("new_tokens", [1, 2])
def test_few_rows_on_a_mac_keep_away_from_torchs_vector_kernels(monkeypatch, new_tokens):
    """Those of torch 2.8 to 2.10 are wrong for up to 8 query rows and 1,024 keys or more."""
    config = SHAPES["tiny"]
    cpu = torch.device("cpu")
    tensors = RandomCheckpoint("m", config).tensors(1)
    generator = torch.Generator().manual_seed(0)
    cache = KVCache(torch.randn(1200, 2 * config.kv_width, generator=generator))
    layer = replace(fill_layer(blank_layer(config, "fp32", cpu), tensors, 0), past=cache)
    x = torch.randn(new_tokens, config.hidden, generator=generator)
    rows = Rows.on(cpu, [Span(0, new_tokens, new_tokens, shared=1100)])
    rotary = layer_tables(config, 1200, cpu)[0]

    def attended():
        stream = Residual(x.clone())
        attention_block(TorchOps(config), stream, layer, rotary, rows)
        return stream.total - x

    expected = attended()
    sound = F.scaled_dot_product_attention

    def as_on_a_mac(q, k, *others):
        is_faulty = q.shape[2] <= 8 and k.shape[2] >= 1024
        return sound(q, k, *others) * (2 if is_faulty else 1)

    monkeypatch.setattr(F, "scaled_dot_product_attention", as_on_a_mac)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    torch.testing.assert_close(attended(), expected)
