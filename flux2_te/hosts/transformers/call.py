"""One call on our layers. Each output is computed when the program reads it.

So no layer past the deepest state in use is loaded, and no logits are made for a program that
reads none. An output depends only on what was noted at the call, whatever has changed since.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from flux2_te.config.recipe_choice import taps_beginning_with
from flux2_te.config.run_settings import RunSettings
from flux2_te.errors import Flux2TEError
from flux2_te.hosts.transformers import patches
from flux2_te.hosts.transformers.outputs import Output
from flux2_te.hosts.transformers.source import Source
from flux2_te.hosts.transformers.trace import Logits, State, Trace
from flux2_te.hosts.transformers.weights import streamed_ops
from flux2_te.hosts.transformers.weights.memory import ModelMemory
from flux2_te.hosts.transformers.weights.weight import Weight
from flux2_te.hosts.trunk.pending import Pending, PendingTuple
from flux2_te.model.torch_ops import rms_norm


class Call:
    def __init__(
        self,
        source: Source,
        memory: ModelMemory,
        trace: Trace,
        settings: RunSettings,
        meanwhile: Callable[[], None],
    ) -> None:
        """Computes the layers that earlier calls were read for. Others follow if they are read.

        `meanwhile` is called once, while a card works.
        """
        self._source = source
        self._memory = memory
        self._trace = trace
        self._settings = settings
        self._changes = memory.changes
        self._computed: dict[int, Tensor] = {}  # by depth, as the engine gave them
        self._states: dict[State, Tensor] = {}
        self._last_layers_output: Tensor | None = None  # where hooks have seen it
        self._final_norm: Weight | None = None
        self._head: Weight | None = None
        self._logits: Tensor | None = None
        self._last = State(trace.depth, is_normed=True)
        kind = torch.device(settings.device).type
        is_on = torch.is_autocast_enabled(kind)
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), is_on)
        for prompt in trace.prompts:
            if not prompt.has_only_tokens_below(source.config.vocabulary):
                vocabulary = source.config.vocabulary
                raise IndexError(f"a token id is outside the {vocabulary} of {source.name}")
        if memory.trunk.taps:
            self._compute([], meanwhile)
        else:
            meanwhile()

    def _compute(self, depths: Sequence[int], meanwhile: Callable[[], None] = lambda: None) -> None:
        trunk = self._memory.trunk
        self._memory.make_room_for_engine(max([trunk.depth, *depths]))
        self._computed |= trunk.states(self._trace.prompts, depths, self._settings, meanwhile)
        if self._memory.changes != self._changes:  # the model may have left the card since
            trunk.session.offload()

    def _before_norm(self, depth: int) -> Tensor:
        if depth > self._source.config.depth:
            raise Flux2TEError(
                f"{self._source.name} is pruned: it has {self._source.config.depth} layers, and "
                "no later state"
            )
        if not self._memory.trunk.taps:  # one pass for each of them would repeat the early layers
            self._compute(taps_beginning_with(depth, self._source.config))
        if depth not in self._computed:
            guessed = self._likely_next(depth)
            self._compute([depth, *guessed])
            self._memory.trunk.forget(guessed)  # later calls compute only those that get read
        self._memory.trunk.expect(depth)
        return self._computed[depth]

    def _likely_next(self, depth: int) -> set[int]:
        """A program that reads a third state in a row is taken to read all that follow."""
        if not (depth - 1 in self._computed and depth - 2 in self._computed):
            return set()
        last = min(self._trace.depth, self._source.config.depth)
        return set(range(depth + 1, last + 1)) - set(self._memory.trunk.taps)

    def _input_of_norm(self) -> Tensor:
        if self._last_layers_output is None:
            return self._before_norm(self._trace.depth)
        return self._last_layers_output

    def state(self, state: State) -> Tensor:
        if state in self._states:
            return self._states[state]
        if state.is_normed:
            assert self._final_norm is not None
            rows = self._input_of_norm()
            norm_weight = self._memory.resident(self._final_norm)
            assert norm_weight is not None
            with torch.no_grad():
                normed = rms_norm(rows, norm_weight.to(rows.device), self._source.config.eps)
            self._states[state] = normed.to(rows.dtype)
        else:
            self._states[state] = self._before_norm(state.depth)
        return self._states[state]

    def run_hooks(self, last_layer: nn.Module) -> None:
        """Gives the last layer's output to its hooks, among which transformers' own records it."""
        depth = self._trace.depth
        given = (self.state(State(depth - 1, is_normed=False)),)
        output = self.state(State(depth, is_normed=False))
        for hook in list(last_layer._forward_hooks.values()):
            if patches.only_records(hook):
                self._states[State(depth, is_normed=False)] = output
                continue
            result = hook(last_layer, given, output)
            if result is not None:
                output = result
        self._last_layers_output = output

    def use_norm(self, norm: Weight | nn.Module) -> None:
        """Takes the weight of an unchanged final norm, or else calls the program's own now."""
        if isinstance(norm, Weight):
            self._final_norm = norm
        else:
            self._states[self._last] = norm(self._input_of_norm())

    def use_head(self, head: Weight | nn.Module) -> None:
        """Does the same for the output head."""
        if isinstance(head, Weight):
            self._head = head
        else:
            self._logits = head(self._input_of_head())

    def _input_of_head(self) -> Tensor:
        logits = next(each for each in self._trace.meanings if isinstance(each, Logits))
        return self.state(self._last)[:, -logits.rows :]

    def _read_logits(self) -> Tensor:
        if self._logits is None:
            assert self._head is not None
            rows = self._input_of_head()
            with self._autocast():
                self._logits = streamed_ops.linear(rows, self._head, None)
        return self._logits

    def output(self, cache: Callable[[], Cache], is_widened: bool) -> Any:
        """Returns the traced output, with a pending value in the place of each mark."""
        traced = self._trace.output
        values = [self._pending(meaning, cache, is_widened) for meaning in self._trace.meanings]
        if isinstance(traced, tuple):
            return PendingTuple(values)
        fields = dict(zip(traced, values, strict=True))
        return Output(traced, fields, Pending(partial(self.state, self._last)))

    def _pending(self, meaning: Any, cache: Callable[[], Cache], is_widened: bool) -> Any:
        if isinstance(meaning, State | Logits):
            return Pending(partial(self._read, meaning, is_widened))
        if isinstance(meaning, list):
            return PendingTuple(self._pending(item, cache, is_widened) for item in meaning)
        if isinstance(meaning, Cache):
            return Pending(cache)
        if isinstance(meaning, Tensor):  # such as rope_deltas, which depends on no weight
            return meaning.to(self._settings.device)
        return meaning

    def _read(self, meaning: State | Logits, is_widened: bool) -> Tensor:
        value = self.state(meaning) if isinstance(meaning, State) else self._read_logits()
        return value.float() if is_widened else value
