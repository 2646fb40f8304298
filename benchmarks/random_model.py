"""Writes a transformers folder of random weights: random_model.py SHAPE TOKENIZER_FOLDER FOLDER."""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import save_file

from flux2_te.checkpoint.containers.synthetic import SHAPES, RandomTensor
from flux2_te.checkpoint.tensor_names import needed_shapes

config, folder = SHAPES[sys.argv[1]], Path(sys.argv[3])
shutil.copytree(sys.argv[2], folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
folder.chmod(0o755)
settings = {
    "model_type": config.family,
    "hidden_size": config.hidden,
    "intermediate_size": config.mlp_width,
    "num_hidden_layers": config.depth,
    "num_attention_heads": config.heads,
    "num_key_value_heads": config.kv_heads,
    "head_dim": config.head_size,
    "vocab_size": config.vocabulary,
    "rms_norm_eps": config.eps,
    "rope_theta": config.theta,
    "tie_word_embeddings": True,
}
(folder / "config.json").write_text(json.dumps(settings))
shapes = needed_shapes(config, config.depth)
tensors = {f"model.{name}": RandomTensor(name, shape).read() for name, shape in shapes.items()}
save_file(tensors, folder / "model.safetensors", {"format": "pt"})
