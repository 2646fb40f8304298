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

from flux2_te.checkpoint.synthetic import SHAPES
from flux2_te.kernels.card import Card
from flux2_te.kernels.ops import TritonOps
from flux2_te.kernels.warmup import every_launch
from flux2_te.model.loading import blank_layer
from flux2_te.model.weights import Rotary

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
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    return launch


triton.runtime.driver.set_active(NoCard())
JITFunction.__getitem__ = compile_only
largest_heads = replace(SHAPES["tiny"], head_size=256, attention_bias=True, mlp_bias=True)
for config in (SHAPES["klein-4b"], SHAPES["klein-9b"], SHAPES["dev"], largest_heads):
    for precision in ("bf16", "fp32", "fp8")[: 3 if card.capability >= 89 else 2]:
        ops = TritonOps(config, Rotary.build(config, 8, "cpu"), card)
        for call in every_launch(ops, blank_layer(config, precision, torch.device("cpu"))):
            call()
print(json.dumps(shared))
