"""Compiles every launch of real shapes for one card, with no GPU, and prints the shared memory.

It runs as a program because a process either interprets Triton or compiles it. Launches go through
the real launchers, so kernels are specialised on alignment exactly as they are on a card.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.engine.weights.loading import blank_layer
from flux2_te.kernels.card import Card
from flux2_te.kernels.packed_matmul import packed_matmul
from flux2_te.kernels.public.feed_forward import mlp
from flux2_te.kernels.public.strided_rotary import strided_rotary
from flux2_te.kernels.unpack import Coded, unpack
from flux2_te.kernels.unrotate import unrotate
from flux2_te.kernels.warmup import ops_and_launches
from flux2_te.model.rotary import layer_tables
from flux2_te.model.weights import KVCache
from flux2_te.planning.machine import old_triton

card = Card(int(sys.argv[1]), int(sys.argv[2]), 100)
shared = {}


class NoCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", card.capability, 32)


def compile_only(function, grid):
    def launch(*arguments, **options):
        kernel = function.run(*arguments, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        assert "enable_fp_fusion" in options, "Triton 3.9 warns, and 3.10 no longer fuses"
        if kernel.name == "attention_kernel":
            # A head of 256 has one value of each half of Q's norm for each thread.
            norm_weights = 2 if options["HALF"] == 128 else 0
            singles = kernel.asm["ptx"].count("ld.global.b16")
            assert singles <= norm_weights, "K and V load an element at a time"
        if kernel.name == "pointer_matmul_kernel" and arguments[0].dtype != torch.float32:
            assert "mma" in kernel.asm["ptx"], "the sums do not use the tensor cores"
            has_steps = options["K"] > options["BLOCK_K"]
            assert not has_steps or "cp.async" in kernel.asm["ptx"], "the loads are not pipelined"
        if kernel.name == "matvec_kernel" and options["K"] >= options["BLOCK_K"]:
            assert kernel.metadata.shared <= 256, "threads exchange more than their last sums"
        if kernel.name == "packed_matmul_kernel" and not old_triton():
            barriers = kernel.asm["ptx"].count("bar.sync")
            assert 0 < barriers < 8, "threads exchange what they have loaded, and not only sums"
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    return launch


triton.runtime.driver.set_active(NoCard())
JITFunction.__getitem__ = compile_only
CPU = torch.device("cpu")
codes, scale, x = torch.zeros(99, dtype=torch.uint8), torch.zeros(1), torch.zeros(256).bfloat16()
matrices = [
    Coded("nvfp4 smoothed", (4, 256), [codes, codes, scale, x]),  # FP8 scales, on any card
    Coded("gguf Q6_K", (4, 256), [codes, None, None, None]),
    Coded("int8", (4, 256), [codes, scale, None, None], rotation=256),
    Coded("int8", (4, 256), [codes, scale, codes, scale], 2, 256, 3, 16),
]
for matrix in matrices:
    (unrotate if matrix.kind == "int8" else unpack)(matrix, x.new_zeros(4, 256))
    packed_matmul([(matrix, None)], x.new_zeros(1, 256), x.new_zeros(1, 4), False)
if "only-packed" in sys.argv:
    print(json.dumps(shared))
    sys.exit()
largest_heads = replace(SHAPES["tiny"], head_size=256, attention_bias=True, mlp_bias=True)
largest_heads = replace(largest_heads, activation="gelu")
# Each shape where it can be the limit: wide heads in the least shared memory, dev's rows in FP8.
more = {80: [], 89: [SHAPES["dev"]], 90: [SHAPES["dev"], largest_heads]}
for config in (SHAPES["klein-4b"], *more.get(card.capability, [largest_heads])):
    precisions = ["bf16", "fp32", *(["fp8"] if card.capability >= 89 else [])]
    for precision in [*precisions, *(["int8"] if config is not largest_heads else [])]:
        layer, rotary = blank_layer(config, precision, CPU), layer_tables(config, 8, CPU)[0]
        for call in ops_and_launches(config, rotary, layer, card, 1, torch.bfloat16)[1]:
            call()
for_writing = [(SHAPES["klein-4b"], "bf16"), (SHAPES["klein-4b"], "int8")]
if card.capability == 86:
    for_writing += [(largest_heads, "bf16"), (largest_heads, "fp32")]
for config, precision in for_writing:
    layer, rotary = blank_layer(config, precision, CPU), layer_tables(config, 8, CPU)[0]
    layer = replace(layer, past=KVCache(layer.mlp_norm.new_empty(1, 2 * config.kv_width)))
    for call in ops_and_launches(config, rotary, layer, card, 1, torch.bfloat16)[1]:
        call()
x, table = torch.zeros(2, 8, 4, 128, dtype=torch.bfloat16), torch.zeros(8, 1, 64)
for interleaved in (True, False):
    strided_rotary(*torch.broadcast_tensors(x[..., :64], table, table), 1, interleaved)
weights = x.new_zeros(3072, 768), x.new_zeros(3072), x.new_zeros(1, 3072), None
for activation in ("gelu", "gelu_tanh", "relu"):
    mlp(x.new_zeros(5, 768), *weights, activation, card)
codes, scale = x.new_zeros(99, dtype=torch.uint8), torch.zeros(1)
print(json.dumps(shared))
