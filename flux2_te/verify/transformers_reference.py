"""transformers as the reference. It shares no reader, tokenizer or template with our own path."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flux2_te.errors import Flux2TEError
from flux2_te.model.fp8 import FP8, FP8_MAX, SMALLEST_PEAK
from flux2_te.model.weights import DTYPES
from flux2_te.spec import Spec
from flux2_te.verify.their_tokens import TheirTokens
from flux2_te.verify.their_weights import NoReference, Read, their_trunk


def without_cudnn() -> AbstractContextManager[None]:
    """Turns off cuDNN's sdpa, the only one that does not give zeros for a row with no keys."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def qwen_fp8(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Qwen's recipe, emulated: weights scaled per 128 x 128 block, and activations per 1 x 128."""

    def rounded(values: Tensor, rows: int) -> Tensor:
        flat = values.flatten(0, -2).float()
        padded = F.pad(flat, (0, -flat.shape[1] % 128, 0, -len(flat) % rows))
        blocks = padded.view(len(padded) // rows, rows, -1, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(SMALLEST_PEAK) / FP8_MAX
        back = ((blocks / scales).to(FP8).float() * scales).view_as(padded)
        return back[: len(flat), : flat.shape[1]].reshape(values.shape)

    return F.linear(rounded(x, 1), rounded(weight, 128), bias)


@contextmanager
def _one_layer_at_a_time(
    trunk: Any, read: Read, device: torch.device, precision: str
) -> Iterator[None]:
    """Reads and widens each layer only while it runs, so that the model need fit nowhere."""
    dtype = DTYPES.get(precision, torch.float32)
    names = {m: n for n, m in trunk.named_modules()}

    def bring(module: torch.nn.Module, *_: object) -> None:
        state = {}
        for name, blank in module.state_dict().items():
            unpadded = read(f"{names[module]}.{name}")[tuple(map(slice, blank.shape))]
            state[name] = unpadded.to(device, dtype)
        module.load_state_dict(state, assign=True)

    def drop(module: torch.nn.Module, *_: object) -> None:
        module.to("meta")

    hooks = []
    for module in (*trunk.layers, trunk.norm):
        hooks += [module.register_forward_pre_hook(bring), module.register_forward_hook(drop)]
    for linear in trunk.modules() if precision == "fp8" else ():
        if isinstance(linear, torch.nn.Linear) and "lora_" not in names[linear]:
            hook = linear.register_forward_hook(lambda m, x, _: qwen_fp8(x[0], m.weight, m.bias))
            hooks.append(hook)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class TransformersReference:
    def __init__(self, spec: Spec, prompts: Sequence[str], stack: ExitStack) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            trunk, self._read, reader, fields = their_trunk(spec, stack)
            tokens = TheirTokens(spec, fields)
            self._inputs = ids, mask, *_, dropped = tokens(prompts)
            self.mask = mask[:, dropped:]
            self._embedded = self._read("embed_tokens.weight")[ids][..., : trunk.config.hidden_size]
        except Flux2TEError:
            raise
        except Exception as error:  # the libraries raise whatever their many loaders do
            cause = str(error).strip().partition("\n")[0]
            raise NoReference(f"{type(error).__name__}: {cause}") from None
        # A model that is cut to the last tap would put the final norm there.
        if "norm.weight" not in spec.tensors or not tokens.recipe.final_norm:
            trunk.norm = torch.nn.Identity()
        self._trunk = trunk.eval().requires_grad_(False)
        self._taps = spec.taps
        self.sources = {
            "weights read by": reader,
            "template": "the checkpoint's" if tokens.has_template else "the published one",
            "padding": tokens.side,
        }

    def embed(self, device: torch.device, precision: str) -> Tensor:
        embedded = self._embedded.to(device, DTYPES.get(precision, torch.float32))
        _, mask, positions, read, dropped = self._inputs
        states = [embedded]
        if max(self._taps):
            self._trunk.rotary_emb.to(device)  # Qwen3-VL's does not follow its input
            with without_cudnn(), _one_layer_at_a_time(self._trunk, self._read, device, precision):
                states = self._trunk(
                    inputs_embeds=embedded,
                    attention_mask=mask.to(device),
                    position_ids=None if positions is None else positions.to(device),
                    output_hidden_states=True,
                    use_cache=False,
                ).hidden_states
        joined = torch.cat([states[tap].cpu() for tap in self._taps], -1)
        return joined if read is None else (joined * read[..., None])[:, dropped:]
