"""What the modules of one stand-in share: the trunk, and the way to hand over to transformers."""

import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flux2_te.checkpoint.whole_model import WholeModel
from flux2_te.config.options import LEAST_MEMORY, Options, parse_held
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.transformers.call import pending_output
from flux2_te.hosts.transformers.generating import read_generation
from flux2_te.hosts.transformers.trace import State, Tracer
from flux2_te.hosts.trunk.pieces import Prompt, Unsupported
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.model.torch_ops import rms_norm
from flux2_te.model.weights import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FROM_THE_REAL_MODEL = ("config", "generation_config")


@dataclass
class Source:
    """The weights, as the stand-in and as transformers need them."""

    name: str
    config: Config
    trunk: Trunk
    final_gain: Tensor | None  # as it is stored; a pruned file has none
    load_theirs: Callable[[], nn.Module]
    whole: Callable[[], WholeModel]  # opens what only writing text needs
    stops: Callable[[], list[int]] | None = None  # of one file, which has no generation config


class StandIn:
    def __init__(
        self, source: Source, tracer: Tracer, norm: Any, precision: str, gpu_memory: str | int
    ) -> None:
        self.source, self.norm = source, norm  # the final norm, which is the one real module
        self.shells = weakref.WeakValueDictionary[str, Any]()  # by their paths in the model
        self.is_shrunk = False  # the program has tried to quantise or offload it
        # Calls for the real model, should it load: a module's path, a method and its arguments.
        self.put_off: list[tuple[str, str, tuple[Any, ...], dict[str, Any]]] = []
        self._tracer, self._precision, self._gpu_memory = tracer, precision, gpu_memory
        self._lock, self._has_handed_over = threading.RLock(), False
        self._last_device = torch.device("cpu")

    def _options(self, shell: Any, device: torch.device, prompts: int) -> Options:
        dtype = _DTYPE_NAMES.get(self.norm.weight.dtype)
        if dtype is None or device.type not in ("cpu", "cuda", "mps"):
            raise Unsupported(f"it is on {device} in {self.norm.weight.dtype}")
        is_offloaded = any(name in vars(shell) for name in ("_hf_hook", "_diffusers_hook"))
        cap = None
        if self._gpu_memory != "auto":
            cap = parse_held(self._gpu_memory, "gpu_memory")
        elif self.is_shrunk or is_offloaded:
            cap = LEAST_MEMORY
        is_wide = self._precision == "auto" and dtype == "fp32"
        return Options(
            device=str(device) if device.type == "cuda" else device.type,
            precision="fp32" if is_wide else self._precision,
            dtype=dtype,
            max_memory=None if device.type == "cpu" else cap,
            batch_size=1 if cap == LEAST_MEMORY and prompts == 1 else None,
        )

    def _check_unchanged(self, shell: Any) -> None:
        for other in self.shells.values():
            is_wrapped = "forward" in vars(other) and "_hf_hook" not in vars(other)
            has_hooks = other._forward_hooks or other._forward_pre_hooks
            if len(other._path) > len(shell._path) and (has_hooks or is_wrapped):
                raise Unsupported(f"the program has hooked its {other._path}")
        if shell.training and getattr(shell.config.get_text_config(), "attention_dropout", 0):
            raise Unsupported("it is in training mode, with dropout")

    def _device_for(self, arguments: Iterable[object]) -> torch.device:
        given = (value.device for value in arguments if isinstance(value, Tensor))
        # An offloader may have moved only the inputs.
        devices = [self.norm.weight.device, *given]
        device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
        self._last_device = device
        return device

    def generate(self, shell: Any, values: tuple[Any, ...], named: dict[str, Any]) -> Tensor:
        """Returns what the real model's `generate` would, or raises `Unsupported`."""
        device = self._device_for([*values, *named.values()])
        self._check_unchanged(shell)
        if any(part._forward_hooks or part._forward_pre_hooks for part in (shell, self.norm)):
            raise Unsupported("the program generates text through hooks")
        call = read_generation(shell.generation_config, values, named)
        options = self._options(shell, device, len(call.prompts))
        try:
            whole = self.source.whole()
        except Flux2TEError as reason:
            raise Unsupported(str(reason)) from None
        written = self.source.trunk.write(whole, call.prompts, call.sampling, options)
        if self.norm.weight.device != device:
            self.source.trunk.leave_device()
        return call.result(written)

    def generate_alone(self, shell: Any, *values: Any, **named: Any) -> Tensor:
        """Generates from one file, for which transformers has no model with a head."""
        assert self.source.stops
        self.source.whole()  # which refuses a file that cannot write
        if "eos_token_id" not in named and shell.generation_config.eos_token_id is None:
            shell.generation_config.eos_token_id = self.source.stops()
        try:
            return self.generate(shell, values, named)
        except Unsupported as reason:
            raise Flux2TEError(
                f"{self.source.name} cannot write text here, since {reason}. Load the model's "
                "folder, so that transformers can take over"
            ) from None

    def call(self, shell: Any, arguments: dict[str, Any]) -> Any:
        """Returns what the shell's real module would for these arguments."""

        def theirs(reason: str) -> Any:
            self.hand_over(reason)
            return type(shell).forward(shell, **arguments)

        device = self._device_for(arguments.values())
        try:
            self._check_unchanged(shell)
            prompts, traced = self._tracer.trace(shell._path, arguments)
            options = self._options(shell, device, len(prompts))
        except Unsupported as reason:
            return theirs(str(reason))
        # Under mixed precision, accelerate's wrapper would widen each tensor of the output.
        dtype = torch.float32 if "_original_forward" in vars(shell) else self.norm.weight.dtype
        ours = self._states(prompts, options, dtype)
        last = State(shell.config.get_text_config().num_hidden_layers, True)
        if self.norm._forward_hooks or self.norm._forward_pre_hooks:
            ours(last)  # now, since the hook may be removed before the output is read
        is_trained = torch.is_grad_enabled() and self.norm.weight.requires_grad
        return pending_output(traced, last, ours, theirs, self.norm.weight if is_trained else None)

    def _states(
        self, prompts: list[Prompt], options: Options, dtype: torch.dtype
    ) -> Callable[[State], Tensor]:
        """Computes the layers that earlier calls were read for. Others follow if they are read."""
        source, config = self.source, self.source.config
        ids = np.stack([prompt.ids for prompt in prompts])
        if not 0 <= ids.min() <= ids.max() < config.vocabulary:
            raise IndexError(f"a token id is outside the {config.vocabulary} of {source.name}")
        place, compute = self.norm.weight.device, partial(source.trunk.states, prompts)
        raw = compute((), options) if source.trunk.taps else {}

        @cache
        def state_of(state: State) -> Tensor:
            if state.depth > config.depth or (state.is_normed and source.final_gain is None):
                raise Flux2TEError(
                    f"{source.name} is pruned: it has {config.depth} layers, and no later state"
                )
            if state.depth not in raw:
                raw.update(compute([state.depth], options))
                if self._has_handed_over or self.norm.weight.device != place:
                    source.trunk.leave_device()
            with torch.no_grad():
                rows = self._normed(raw[state.depth]) if state.is_normed else raw[state.depth]
                return rows.to(dtype, memory_format=torch.contiguous_format).contiguous()

        return state_of

    def _normed(self, rows: Tensor) -> Tensor:
        if self.norm._forward_hooks or self.norm._forward_pre_hooks:
            return self.norm(rows)
        gain = self.source.final_gain if self.norm.weight.is_meta else self.norm.weight
        assert gain is not None
        return rms_norm(rows, gain.to(rows.device), self.source.config.eps).to(rows.dtype)

    def moved(self, before: torch.device) -> None:
        """Follows the norm's weight, after `.to()` or its like."""
        if self.norm.weight.is_meta:
            self.source.trunk.unload()
        elif self.norm.weight.device != before:
            self.source.trunk.leave_device()

    def hand_over(self, reason: str) -> None:
        """Loads transformers' own model, and turns each shell into its part of that."""
        with self._lock, torch.inference_mode(False):
            if self._has_handed_over:
                return
            log.warning(
                "transformers' own model takes over for %s, since %s%s",
                self.source.name,
                reason,
                ". It is not quantised or offloaded" if self.is_shrunk else "",
            )
            self.source.trunk.unload()
            real, weight = self.source.load_theirs(), self.norm.weight
            if not getattr(real, "is_quantized", False) and real.dtype != weight.dtype:
                real.to(weight.dtype)
            real.to(self._last_device if weight.is_meta else weight.device)
            if not weight.requires_grad:
                real.requires_grad_(False)
            for path, method, values, named in self.put_off:
                getattr(real.get_submodule(path), method)(*values, **named)
            for path, shell in sorted(self.shells.items()):
                _become(shell, real.get_submodule(path))
            self._has_handed_over = True


def _become(shell: Any, real: nn.Module) -> None:
    """Makes a shell the real module. It keeps its hooks, and what the program has set on it."""
    kept, fields = dict(shell._modules), vars(shell)
    if "norm" in kept and kept["norm"].weight.is_meta:
        del kept["norm"]
    real.train(shell.training)
    del fields["_stand_in"], fields["_path"], fields["_absent"]
    fields |= {k: v for k, v in vars(real).items() if k not in fields or k in _FROM_THE_REAL_MODEL}
    fields["_modules"] = {**real._modules, **kept}
    object.__setattr__(shell, "__class__", type(real))
