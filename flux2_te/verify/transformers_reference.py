"""transformers as the reference. It reads the checkpoint itself, so our loader is checked too."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flux2_te.checkpoint.config_json import has_nested_rope
from flux2_te.checkpoint.files import FileCheckpoint, read_json
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.model.fp8 import FP8, FP8_MAX, SMALLEST_PEAK
from flux2_te.model.weights import DTYPES
from flux2_te.spec import Spec


class Unavailable(Exception):
    """Says why transformers cannot be the reference."""


def without_cudnn() -> AbstractContextManager[None]:
    """sdpa gives a row with no keys zeros, except in cuDNN's kernel, which Hopper gets in bf16."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def qwen_fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Qwen's recipe, emulated: weights scaled per 128 x 128 block, and activations per 1 x 128."""

    def rounded(values: Tensor, rows: int) -> Tensor:
        flat = values.flatten(0, -2).float()
        padded = F.pad(flat, (0, -flat.shape[1] % 128, 0, -len(flat) % rows))
        blocks = padded.view(len(padded) // rows, rows, -1, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(SMALLEST_PEAK) / FP8_MAX
        back = ((blocks / scales).to(FP8).float() * scales).view_as(padded)
        return back[: len(flat), : flat.shape[1]].reshape(values.shape)

    return F.linear(rounded(x, 1), rounded(weight, 128), bias)


def _load(spec: Spec) -> Any:
    checkpoint = spec.checkpoint
    if find_spec("transformers") is None:
        raise Unavailable("transformers is not installed; it is in the extra `verify`")
    plain = all(isinstance(tensor, FileTensor) for tensor in spec.tensors.values())
    if not (isinstance(checkpoint, FileCheckpoint) and plain):
        raise Unavailable("transformers reads only folders of unquantised weights faithfully")
    if has_nested_rope(read_json(checkpoint.folder / "config.json")):
        raise Unavailable(f"transformers' {spec.config.family} has only one rope theta")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder)
        text = config.get_text_config()
        text.num_hidden_layers = min(text.num_hidden_layers, max(spec.taps) or 1)
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[: text.num_hidden_layers]
        model, report = transformers.AutoModel.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=next(iter(spec.tensors.values())).kind,
            attn_implementation="sdpa",
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:  # it raises whatever its many loaders do
        raise Unavailable(f"transformers cannot read it: {str(error).splitlines()[0]}") from None
    trunk = getattr(model, "language_model", model)
    missing = [name.removeprefix("language_model.") for name in report["missing_keys"]]
    if missing := [name for name in missing if name in spec.tensors]:
        raise Unavailable(f"transformers does not find {missing[0]}")
    if "norm.weight" not in spec.tensors:  # cut to the last tap, it would put that norm there
        trunk.norm = torch.nn.Identity()
    return trunk.eval().requires_grad_(False)


@contextmanager
def _one_layer_at_a_time(trunk: Any, device: torch.device, precision: str) -> Iterator[None]:
    """Each layer is widened and moved only while it runs, so the model need fit nowhere."""
    dtype, stored = DTYPES.get(precision, torch.float32), {p: p.data for p in trunk.parameters()}

    def bring(module: torch.nn.Module, *_: object) -> None:
        for parameter in module.parameters():
            parameter.data = stored[parameter].to(device, dtype)

    def drop(module: torch.nn.Module, *_: object) -> None:
        for parameter in module.parameters():
            parameter.data = stored[parameter]

    hooks = []
    for module in (*trunk.layers, trunk.norm):
        hooks += [module.register_forward_pre_hook(bring), module.register_forward_hook(drop)]
    for linear in trunk.modules() if precision == "fp8" else ():
        if isinstance(linear, torch.nn.Linear):
            hooks.append(
                linear.register_forward_hook(
                    lambda m, x, _: qwen_fp8_linear(x[0], m.weight, m.bias)
                )
            )
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class TransformersReference:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._spec, self._device, self._trunk = spec, device, _load(spec)

    def embed(self, prompts: Sequence[str], precision: str) -> Tensor:
        spec, tokenizer = self._spec, self._spec.tokenize.copy()
        side, length = spec.recipe.pad_side, spec.tokenize.limit
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(direction=side, pad_id=spec.tokenize.pad_id, length=length)
        batch = tokenizer.encode_batch(
            list(map(spec.recipe.render, prompts)), add_special_tokens=False
        )
        embedded = self._trunk.embed_tokens(torch.tensor([each.ids for each in batch]))
        mask = torch.tensor([each.attention_mask for each in batch], device=self._device)
        with without_cudnn(), _one_layer_at_a_time(self._trunk, self._device, precision):
            states = self._trunk(
                inputs_embeds=embedded.to(self._device, DTYPES.get(precision, torch.float32)),
                attention_mask=mask,
                output_hidden_states=True,
                use_cache=False,
            ).hidden_states
        return torch.cat([states[tap].cpu() for tap in spec.taps], -1)
