"""Rotary and attention together, against transformers' own functions in float64."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.engine.weights.loading import blank_layer
from flux2_te.kernels.attention import attention, tile_for
from flux2_te.kernels.rotary import rotate_keys
from flux2_te.kernels.token_attention import token_attention
from flux2_te.model.rotary import layer_tables
from flux2_te.model.rows import Rows, Span
from flux2_te.model.weights import KVCache, Prefix
from tests.kernels.devices import DEVICE, HALF, assert_rows_close, has_fp8, has_loops, randn


def expected_for(qkv, keys, norm_weights, config):
    from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

    heads = qkv.double().nan_to_num().unflatten(1, (-1, config.head_size)).transpose(0, 1)[None]
    q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], 1)
    if norm_weights[0] is not None:
        q, k = (
            F.rms_norm(x, g.shape, g.double(), config.eps)
            for x, g in zip((q, k), norm_weights, strict=True)
        )
    i = torch.arange(len(qkv), device=DEVICE)
    steps = torch.arange(0, config.head_size, 2, device=DEVICE).double() / config.head_size
    angles = (i[:, None] / config.theta**steps).repeat(1, 2)[None]
    q, k = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
    mixed = F.scaled_dot_product_attention(q, k, v, (i <= i[:, None]) & (i < keys), enable_gqa=True)
    return k[0, :, :keys].transpose(0, 1).flatten(1), mixed[0].transpose(0, 1).flatten(1)


@has_loops
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "normed"),
    [(9, 3, 64, False), (8, 2, 128, True), (2, 2, 10, True), (5, 1, 80, True), (1, 1, 256, False)],
)
def test_ragged_prompts(dtype, heads, kv_heads, head_size, normed):
    rng = random.Random(head_size)
    torch.manual_seed(head_size)
    config = replace(SHAPES["tiny"], heads=heads, kv_heads=kv_heads, head_size=head_size)
    spans, total = [], 0
    for count, keys in [(77, rng.randint(2, 76)), (1, 1), (130, 129), (40, 1), (64, 64)]:
        spans.append(Span(total, count, keys))
        total += count
    qkv = randn(total, config.q_width + 2 * config.kv_width, dtype=dtype)
    for start, count, keys, *_ in spans:
        qkv[start + keys : start + count, config.q_width :] = torch.nan  # must never be read
    norm_weights = [
        torch.rand(head_size, device=DEVICE).add(0.5).to(dtype) if normed else None for _ in "qk"
    ]
    rows, rotary, before = Rows.on(DEVICE, spans), layer_tables(config, 130, DEVICE)[0], qkv.clone()

    rotate_keys(qkv, norm_weights[1], rotary, rows, config)
    out = attention(qkv, norm_weights[0], rotary, rows, config)

    for start, count, keys, *_ in spans:
        k, mixed = expected_for(before[start : start + count], keys, norm_weights, config)
        assert_rows_close(qkv[start : start + keys, config.q_width :][:, : config.kv_width], k)
        assert_rows_close(out[start : start + count], mixed)


@has_loops
@pytest.mark.parametrize(("shared", "keys", "rows"), [(0, 200, 200), (1, 191, 260), (70, 150, 151)])
def test_the_tile_for_long_prompts(shared, keys, rows):
    torch.manual_seed(rows)
    config = replace(SHAPES["tiny"], heads=2, kv_heads=1, head_size=32)
    before = randn(shared + rows, 4 * 32, dtype=HALF)
    k, expected = expected_for(before, shared + keys, [None, None], config)
    before[: shared + keys, 64:96] = k
    before[shared + keys :, 64:] = torch.nan
    prefix = Prefix(before[: shared + 1, 64:].contiguous(), None)
    rotary = layer_tables(config, len(before), DEVICE)[0]
    spans = Rows.on(DEVICE, [Span(0, rows, keys, shared)])
    tile = tile_for(64, hopper=True, rows=4096)
    assert tile.is_long
    out = attention(before[shared:].clone(), None, rotary, spans, config, tile, prefix)
    assert_rows_close(out, expected[shared:])


@has_loops
@pytest.mark.parametrize("parts", [1, 3, 16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype"),
    [(4, 1, 128, HALF), (6, 2, 10, torch.float32), (20, 1, 80, torch.float32)],
)
def test_new_tokens_see_their_own_cached_keys_and_add_theirs(
    heads, kv_heads, head_size, dtype, parts
):
    torch.manual_seed(head_size)
    config = replace(SHAPES["tiny"], heads=heads, kv_heads=kv_heads, head_size=head_size)
    width = config.q_width + 2 * config.kv_width
    norm_weights = [torch.rand(head_size, device=DEVICE).add(0.5).to(dtype) for _ in "qk"]
    common = randn(5, width, dtype=dtype)
    texts = [torch.cat([common, randn(count, width, dtype=dtype)]) for count in (140, 60)]
    texts.append(randn(1, width, dtype=dtype))
    spans = [Span(0, 1, 1, 144), Span(1, 1, 1, 64, 0, 0, 150, 5), Span(2, 1, 1, 0, 0, 0, 230)]
    full = torch.full((240, 2 * config.kv_width), torch.nan, device=DEVICE, dtype=dtype)
    expected = []
    for span, text in zip(spans, texts, strict=True):
        k, mixed = expected_for(text, len(text), norm_weights, config)
        kept = torch.cat([k, text[:, -config.kv_width :]], 1)[span.common :]
        full[span.cache_start + span.common :][: len(kept)] = kept
        expected.append(mixed[-1])
    new = [span.cache_start + span.shared for span in spans]
    cache = full.clone()
    cache[new] = torch.nan
    layer = replace(
        blank_layer(config, "fp32", DEVICE),
        q_norm=norm_weights[0],
        k_norm=norm_weights[1],
        past=KVCache(cache),
    )
    qkv = torch.stack([text[-1] for text in texts])
    rotary = layer_tables(config, 145, DEVICE)[0]

    out = token_attention(qkv, layer, rotary, Rows.on(DEVICE, spans), config, parts, False)

    assert_rows_close(out, torch.stack(expected))
    assert_rows_close(cache[new], full[new])
    cache[new] = full[new]
    assert torch.equal(cache.nan_to_num(7), full.nan_to_num(7))


@pytest.mark.gpu
@has_fp8
def test_fp8_results_are_scaled_by_their_own_prompts_values():
    torch.manual_seed(0)
    config = replace(SHAPES["tiny"], heads=8, kv_heads=8, head_size=64)
    spans = [Span(0, 600, 590, 2), Span(600, 50, 3, 1)]
    qkv, rows = randn(650, 3 * 512, dtype=HALF), Rows.on(DEVICE, spans)
    qkv[589, -1] = 5000
    kept = randn(2, 2 * 512, dtype=HALF) * 9
    prefix, rotary = (
        Prefix(kept, kept[:, 512:].abs().max().float()),
        layer_tables(config, 602, DEVICE)[0],
    )
    peaks = rotate_keys(qkv, None, rotary, rows, config, with_peaks=True)
    plain = attention(qkv, None, rotary, rows, config, None, prefix).float()
    codes, scales, _ = attention(qkv, None, rotary, rows, config, None, prefix, peaks)
    expected = torch.cat([qkv[589, -1].float().repeat(600), prefix.peak.repeat(50)]) / 448
    torch.testing.assert_close(scales, expected)
    assert ((codes.float() * scales[:, None] - plain).norm(dim=1) <= plain.norm(dim=1) / 16).all()
