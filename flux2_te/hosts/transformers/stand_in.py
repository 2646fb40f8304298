"""Decides for each call of one model whether our layers serve it, and serves it if so."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flux2_te.checkpoint.tensor_names import FINAL_NORM
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.whole_model import whole_model
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.errors import Flux2TEError, log
from flux2_te.hosts.transformers import patches
from flux2_te.hosts.transformers.call import Call
from flux2_te.hosts.transformers.generating import read_generation
from flux2_te.hosts.transformers.images import has_embeddings
from flux2_te.hosts.transformers.model_state import (
    TrunkState,
    changed_setting,
    check_modes,
    shown_weight,
)
from flux2_te.hosts.transformers.put_off import PutOffQuantizer, Step, count_fallback
from flux2_te.hosts.transformers.settings import Settings
from flux2_te.hosts.transformers.source import Source
from flux2_te.hosts.transformers.trace import (
    Trace,
    Tracer,
    check_arguments,
    paths_down_to,
    text_model_path,
)
from flux2_te.hosts.transformers.twin import kv_cache, twin_of
from flux2_te.hosts.transformers.weights.mapped_tensor import MappedTensor, needs_gradient
from flux2_te.hosts.transformers.weights.memory import ModelMemory
from flux2_te.hosts.transformers.weights.tracking import prepare_for_autograd, release
from flux2_te.hosts.transformers.weights.weight import Weight
from flux2_te.hosts.trunk.prompt import Unsupported
from flux2_te.hosts.trunk.trunk import Trunk
from flux2_te.model.weights import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
OFFLOADERS_HOOKS = ("_hf_hook", "_diffusers_hook")


class StandIn:
    """It holds the model's modules only weakly, so that deleting the model frees the card."""

    def __init__(self, source: Source, twin: nn.Module, settings: Settings) -> None:
        self.source = source
        self.settings = settings
        self.parts = weakref.WeakValueDictionary[str, Any]()  # those that are a `TextEncoder`
        self.text_path = text_model_path(twin)
        trunk = Trunk(source.name, source.config, source.stored, settings.cache_bytes())
        put_off = PutOffQuantizer(source.name, self.parts)
        self.memory = ModelMemory(trunk, settings.gpu_memory, put_off, source.stored_head)
        self._twin = twin
        self._tracer = Tracer(twin_of(twin))
        self._state: TrunkState | None = None
        self.reported_fallbacks: set[str] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        """Shares the stored weights, which never change, with the model's copy."""
        other = StandIn(self.source, copy.deepcopy(self._twin, memo), self.settings)
        other.memory.is_shrunk = self.memory.is_shrunk
        other.memory.put_off.copy_from(self.memory.put_off)
        memo[id(self.memory)] = other.memory
        return other

    def report_fallback(self, reason: str) -> None:
        if reason not in self.reported_fallbacks:
            self.reported_fallbacks.add(reason)
            log.warning("transformers' own layers run for %s, since %s", self.source.name, reason)

    def prepare_fallback(self, module: nn.Module) -> None:
        """Gives values to the weights that a tracer or a fused kernel would take unseen."""
        if torch.jit.is_tracing():
            for tensor in (*module.parameters(), *module.buffers()):
                release(tensor)
        if not torch.is_grad_enabled() or not needs_gradient(*module.parameters()):
            return
        self.memory.quantize_after_all("it needs gradients")
        for parameter in module.parameters():
            if isinstance(parameter, MappedTensor) and needs_gradient(parameter):
                prepare_for_autograd(parameter)

    def _text_model(self, module: Any) -> Any:
        """Returns the text model under a module, if calling the module only leads there."""
        paths = paths_down_to(self.text_path)
        part: Any = module
        for path in paths[paths.index(module._path) :]:
            if path != module._path:
                inner = part._modules.get(path.rpartition(".")[2])
                if inner is None or inner is not self.parts.get(path):
                    raise Unsupported(f"the program has replaced its {path}")
                part = inner
                if patches.is_intercepted(part):
                    raise Unsupported(f"the program has hooked its {path}")
            if part.config is not self._twin.get_submodule(path).config:
                raise Unsupported("the program has replaced its config")
        return part

    def _unchanged(self, text: Any) -> TrunkState:
        state = self._state
        if state is None or not state.is_current():
            self._state = None
            twins = map(self._twin.get_submodule, paths_down_to(self.text_path))
            twin = self._twin.get_submodule(self.text_path)
            state = TrunkState(text, twin, self.source.stored, self.memory, set(map(type, twins)))
            self._state = state
        check_modes(text)
        return state

    def _is_on_a_card(self) -> bool:
        engine = self.memory.trunk.session.loaded
        return engine is not None and engine.device.type == "cuda"

    def _tail(self, module: Any, path: str, stored: Stored | None) -> Any:
        """Returns the weight of an unchanged final norm or head, or else the module itself."""
        twin: Any = self._twin.get_submodule(path)
        if type(module) is not type(twin) or patches.is_intercepted(module):
            return module
        weight = shown_weight(module.weight, stored)
        is_changed = changed_setting(module, twin) or getattr(module, "bias", None) is not None
        if weight is None or is_changed or needs_gradient(module.weight):
            return module
        return weight

    def _norm(self, text: Any) -> Any:
        path = f"{self.text_path}.norm".lstrip(".")
        return self._tail(text.norm, path, self.source.stored[FINAL_NORM])

    def _has_head(self, module: Any) -> bool:
        return module._path == "" and hasattr(self._twin, "lm_head")

    def _head(self, model: Any) -> Any:
        return self._tail(model.lm_head, "lm_head", self.source.stored_head)

    def _run_settings(
        self, module: Any, state: TrunkState, arguments: Iterable[object], prompts: int
    ) -> RunSettings:
        # An offloader may have moved only the inputs so far.
        devices = [state.device, *(each.device for each in arguments if isinstance(each, Tensor))]
        device = next((each for each in devices if each.type != "cpu"), state.device)
        dtype = _DTYPE_NAMES.get(state.dtype)
        if dtype is None or device.type not in ("cpu", "cuda", "mps"):
            raise Unsupported(f"it is on {device} in {state.dtype}")
        gpu_memory = self.memory.for_engine(any(name in vars(module) for name in OFFLOADERS_HOOKS))
        is_wide = self.settings.precision == "auto" and dtype == "fp32"
        return RunSettings(
            device=str(device) if device.type == "cuda" else device.type,
            precision="fp32" if is_wide else self.settings.precision,
            dtype=dtype,
            gpu_memory=GpuMemory() if device.type == "cpu" else gpu_memory,
            batch_size=1 if gpu_memory.offloads and prompts == 1 else None,
        )

    def _trace(self, module: Any, text: Any, arguments: Mapping[str, Any]) -> Trace:
        trace = self._tracer.trace(module, text, arguments)
        most = self.source.most_positions
        if most and max(prompt.positions.max() for prompt in trace.prompts) >= most:
            raise Unsupported(f"its queries are scaled after position {most}")
        return trace

    def call(self, module: Any, arguments: dict[str, Any]) -> Any:
        """Returns what the module's own forward would, or raises `Unsupported`."""
        self.source.check_files()
        check_arguments(arguments)
        text = self._text_model(module)
        state = self._state
        # Comparing the model takes a tenth of a prompt's time, so a card starts on it meanwhile.
        if state is not None and self._is_on_a_card() and not has_embeddings(arguments):
            try:
                check_modes(text)
                return self._serve(module, text, state, arguments, state.check_current)
            except Exception:
                if state.is_current():
                    raise
        return self._serve(module, text, self._unchanged(text), arguments)

    def _serve(
        self,
        module: Any,
        text: Any,
        state: TrunkState,
        arguments: dict[str, Any],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        if state.needs_gradients():
            raise Unsupported("it needs gradients. If it is not being trained, use torch.no_grad()")
        trace = self._trace(module, text, arguments)
        run_settings = self._run_settings(module, state, arguments.values(), len(trace.prompts))
        call = Call(self.source, self.memory, trace, run_settings, meanwhile)
        if self._tracer.has_recording_hooks:
            patches.install_recording_hooks(text)
        self.memory.put_off.fallbacks_in_a_row = 0
        last_layer = text.layers[-1]
        if trace.depth == len(text.layers) and patches.forward_hooks(last_layer):
            call.run_hooks(last_layer)
        call.use_norm(self._norm(text))
        if self._has_head(module):
            call.use_head(self._head(module))
        cache = partial(kv_cache, self._twin, state.weights, trace, state.device)
        # Under mixed precision, accelerate's wrapper would widen each tensor of the output.
        return call.output(cache, is_widened="_original_forward" in vars(module))

    def generate(self, model: Any, values: tuple[Any, ...], named: dict[str, Any]) -> Tensor:
        """Returns what the model's own `generate` would, or raises `Unsupported`."""
        self.source.check_files()
        text = self._text_model(model)
        state = self._unchanged(text)
        with torch.no_grad():
            tails = [self._norm(text), *([self._head(model)] if self._has_head(model) else [])]
        if not all(isinstance(tail, Weight) for tail in tails):
            raise Unsupported("the program has changed its final norm or its output head")
        is_wrapped = not patches.has_own_forward(model) and "_hf_hook" not in vars(model)
        has_hooks = patches.forward_hooks(model) or model._forward_pre_hooks
        if is_wrapped or has_hooks or patches.forward_hooks(text.layers[-1]):
            raise Unsupported("the program generates text through hooks")
        call = read_generation(model.generation_config, values, named)
        with torch.no_grad():
            trace = self._trace(model, text, call.forward_arguments())
        if trace.depth != len(text.layers):
            raise Unsupported("it runs only some of its layers")
        prompts = call.prompts(trace)
        run_settings = self._run_settings(model, state, [*values, *named.values()], len(prompts))
        whole = self.source.whole_file() if self.source.whole_file else whole_model(self.source)
        if call.keys.sum(1).max() >= whole.context:
            raise Unsupported("the prompt is longer than its context or its sliding window")
        self.memory.put_off.fallbacks_in_a_row = 0
        self.memory.make_room_for_engine(None)
        trunk = self.memory.trunk
        generated = trunk.generate(whole, prompts, call.sampling, run_settings, None, call.process)
        if state.device != torch.device(run_settings.device):
            trunk.session.offload()
        for part in self.parts.values():
            if hasattr(part, "rope_deltas") and not call.images:  # its note of the last prompt
                part.rope_deltas = torch.zeros_like(call.ids[:, :1])
        return call.result(generated)

    def generate_from_file(
        self, model: Any, values: tuple[Any, ...], named: dict[str, Any]
    ) -> Tensor:
        """Generates from one weight file, for which transformers has no model with a head."""
        assert self.source.whole_file and self.source.stops
        self.source.whole_file()  # which refuses a file that cannot write
        if "eos_token_id" not in named and model.generation_config.eos_token_id is None:
            model.generation_config.eos_token_id = self.source.stops()
        try:
            return self.generate(model, values, named)
        except Unsupported as reason:
            raise Flux2TEError(
                f"{self.source.name} cannot write text here, since {reason}. Load the model's "
                "folder, so that transformers' own layers can run"
            ) from None

    def device(self) -> torch.device | None:
        """Returns where the text model is said to be."""
        text = self.parts.get(self.text_path)
        parameter = None if text is None else next(text.parameters(), None)
        return None if parameter is None else parameter.device

    def is_unchanged(self, module: Any) -> bool:
        try:
            self._unchanged(self._text_model(module))
        except Unsupported:
            return False
        return True

    def skip(self, what: str) -> None:
        """Notes that a quantiser or an offloader was not run, since we save the memory."""
        log.warning(
            "%s is skipped for %s, whose weights flux2-te keeps off the GPU in its own way",
            what,
            self.source.name,
        )
        self.memory.shrink()
        first_layer = self.parts[self.text_path].layers[0]
        if count_fallback not in first_layer._forward_pre_hooks.values():
            first_layer.register_forward_pre_hook(count_fallback)

    def put_off(self, module: Any, step: Step) -> None:
        self.memory.put_off.steps.append((module._path, step))
