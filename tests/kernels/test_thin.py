"""The ops for few rows, against the torch ops in fp32 on the same weights."""

import random
from dataclasses import replace

import pytest
import torch

from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomCheckpoint
from flux2_te.engine.weights.loading import blank_layer, fill_layer
from flux2_te.kernels.hopper import thin_matmul
from flux2_te.kernels.ops import TritonOps
from flux2_te.model.forward import Residual, attention_block, forward, mlp_block
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import Rows, Span
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import Prefix
from tests.kernels.devices import (
    DEVICE,
    HALF,
    ON_GPU,
    SMALL_HOPPER,
    assert_rows_close,
    has_hopper,
    has_loops,
    randn,
)

pytestmark = [has_loops, has_hopper]
CONFIG = replace(SHAPES["tiny"], hidden=256, mlp_width=640, heads=2, kv_heads=1, head_size=128)
NARROW = "bf16" if ON_GPU else "fp16"


def layer_of(config, precision):
    layer = blank_layer(config, precision, DEVICE)
    return fill_layer(layer, RandomCheckpoint("m", config).tensors(1), 0)


def random_spans(rng, count):
    """With gaps, pad rows, a prefix, and pad rows that have other positions and keys."""
    spans, start = [], 0
    while start < count:
        rows = rng.randint(1, count - start)
        keys, shared = rng.randint(1, rows), rng.randint(0, 3)
        spans.append(Span(start, rows, keys, shared, rng.randrange(keys), rng.randrange(keys)))
        start += rows + rng.choice([0, 2])
    return spans


@pytest.mark.parametrize(
    ("count", "multiprocessors", "tiles", "settings"),
    [
        (128, 8, (64, 2, 16), {}),
        (77, 7, (128, 3, 32), {"family": "mistral", "activation": "gelu"}),
        (96, 12, (64, 3, 0), {"heads": 4, "kv_heads": 2}),
        (1, 1, (64, 1, 32), {}),
    ],
)
def test_a_layer(count, multiprocessors, tiles, settings):
    torch.manual_seed(count)
    config, card = (
        replace(CONFIG, **settings),
        replace(SMALL_HOPPER, multiprocessors=multiprocessors),
    )
    assert (*thin_matmul.split_of(256, card), thin_matmul.more_outputs(640, card)) == tiles
    spans = random_spans(random.Random(count), count)
    rows, rotary = Rows.on(DEVICE, spans), layer_tables(config, 131, DEVICE)[0]
    used = [row for start, some, *_ in spans for row in range(start, start + some)]
    x, kept = randn(count, 256, dtype=HALF), randn(3, 2 * config.kv_width, dtype=HALF)
    narrow = replace(layer_of(config, NARROW), past=Prefix(kept, None))
    wide = replace(layer_of(config, "fp32"), past=Prefix(kept.float(), None))
    thin = TritonOps(config, narrow, card).for_rows(count)
    assert type(thin).__name__ == "ThinOps"
    for block, more in ((attention_block, (rotary, rows)), (mlp_block, ())):
        block(thin, ours := Residual(x.clone()), narrow, *more)
        block(TorchOps(config), truth := Residual(x.float()), wide, *more)
        thin.tap(ours, None, out := torch.empty_like(x))
        assert_rows_close(out[used], truth.total[used])


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_taps_land_in_their_places_and_change_no_bit(dtype):
    layer, rows = layer_of(CONFIG, NARROW), Rows.on(DEVICE, [Span(0, 5, 5)])
    ops, rotaries = TritonOps(CONFIG, layer, SMALL_HOPPER), layer_tables(CONFIG, 5, DEVICE)
    x, norm_weight = randn(5, 256, dtype=HALF), randn(256, dtype=HALF)

    def run(taps, norm_weight=None):
        out = x.new_empty(5, len(taps), 256, dtype=dtype)
        forward(ops, x.clone(), [layer] * max(taps), rotaries, norm_weight, rows, taps, out)
        return out.unbind(1)

    normed, embedded, first, again = run((2, 0, 1, 1), norm_weight)
    assert torch.equal(embedded, x.to(dtype)) and torch.equal(first, again)
    assert torch.equal(first, run((1,))[0]) and torch.equal(normed, run((2,), norm_weight)[0])
    last = run((2,))[0].double()
    assert_rows_close(
        normed.to(HALF), torch.rms_norm(last, (256,), norm_weight.double(), CONFIG.eps)
    )


@pytest.mark.parametrize("settings", [{"mlp_bias": True}, {"head_size": 64}, {"hidden": 192}])
def test_other_trunks_keep_the_usual_ops(settings):
    config = replace(CONFIG, **settings)
    ops = TritonOps(config, blank_layer(config, NARROW, DEVICE), SMALL_HOPPER)
    assert ops.for_rows(32) is ops
