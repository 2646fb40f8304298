"""FP8's anchors, against the inputs that transformers' own matrices get."""

import pytest
import torch
import torch.nn.functional as F

from flux2_te import Encoder
from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.model.anchors import PAD_POSITIONS
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.torch_ops import TorchOps
from flux2_te.model.weights import Anchor, Matrix
from flux2_te.text.requests import USUAL_CAPTION
from flux2_te.verify.accuracy import row_errors
from tests import references as ref


@pytest.mark.parametrize("length", [8, 512])
def test_anchors_are_pad_rows_inputs_and_their_exact_products(tmp_path, length):
    biased = {"family": "llama", "attention_bias": True, "mlp_bias": True}
    ref.save_random_model(tmp_path, num_hidden_layers=3, **biased)
    flags = {"recipe": "klein", "layers": (3,), "max_length": length, "precision": "fp8"}
    *_, ours = Encoder.load(tmp_path, **flags).embedder.engine().layers()
    model, inputs = ref.load_model(tmp_path), {}
    attention, mlp = model.model.layers[2].self_attn, model.model.layers[2].mlp
    parts = {
        "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
        "gate_up": [mlp.gate_proj, mlp.up_proj],
        "down": [mlp.down_proj],
    }
    for first, *_ in parts.values():
        first.register_forward_pre_hook(lambda module, x: inputs.update({module: x[0][0]}))
    ref.diffusers_embeds(model, ref.load_tokenizer(tmp_path), [USUAL_CAPTION], (3,))
    for field, modules in parts.items():
        row, product = (tensor.float().cpu() for tensor in getattr(ours, field).anchor)
        usual = F.normalize(inputs[modules[0]][list(PAD_POSITIONS)]).mean(0)
        assert row_errors(row, F.normalize(usual, dim=0)) < 2**-8
        assert row_errors(product, torch.cat([each.weight @ row for each in modules])) < 1e-5


def test_rows_near_the_anchor_lose_their_error_and_others_gain_none():
    torch.manual_seed(0)
    weight, usual, others = torch.randn(300, 256), torch.randn(256), torch.randn(40, 256)
    usual[7] = 500  # as a trained model's pad rows have, and its text rows lack
    row, (codes, scales) = F.normalize(usual, dim=0).bfloat16(), quantize_rows(weight)

    def error(x, anchor):
        product = TorchOps(SHAPES["tiny"]).project(
            x, Matrix(codes, None, scales, anchor), torch.float32
        )
        return row_errors(product, x @ weight.T).mean()

    anchor, near = Anchor(row, weight @ row.float()), usual * torch.logspace(0, 2, 40)[:, None]
    assert error(near + others, anchor) < error(near + others, None) / 10
    assert error(others, anchor) < error(others, None) * 1.02
