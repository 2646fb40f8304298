"""Writes a random klein image model as ComfyUI reads it: random_image_model.py SHAPE FILE."""

import sys

from benchmarks.random_file import random_values, save

# The width, the width of the text, and the counts of double and of single blocks.
SHAPES = {"klein-4b": (3072, 7680, 5, 20), "klein-9b": (4096, 12288, 8, 24)}
width, text, doubles, singles = SHAPES[sys.argv[1]]
matrices = {
    "img_in": (width, 128),
    "txt_in": (width, text),
    "time_in.in_layer": (width, 256),
    "time_in.out_layer": (width, width),
    "double_stream_modulation_img.lin": (6 * width, width),
    "double_stream_modulation_txt.lin": (6 * width, width),
    "single_stream_modulation.lin": (3 * width, width),
    "final_layer.linear": (128, width),
    "final_layer.adaLN_modulation.1": (2 * width, width),
}
norms = []
for half in (f"double_blocks.{n}.{side}" for n in range(doubles) for side in ("img", "txt")):
    matrices |= {f"{half}_attn.qkv": (3 * width, width), f"{half}_attn.proj": (width, width)}
    matrices |= {f"{half}_mlp.0": (6 * width, width), f"{half}_mlp.2": (width, 3 * width)}
    norms.append(f"{half}_attn.norm")
for block in (f"single_blocks.{n}" for n in range(singles)):
    matrices |= {f"{block}.linear1": (9 * width, width), f"{block}.linear2": (width, 4 * width)}
    norms.append(f"{block}.norm")
shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
shapes |= {f"{norm}.{kind}_norm.scale": (128,) for norm in norms for kind in ("query", "key")}
save({name: random_values(shape) for name, shape in shapes.items()}, sys.argv[2])
