"""ComfyUI's own CLIP, changed in two ways: it loads lazily, and it runs on our trunk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sd

from flux2_te.comfyui.stand_in import StandIn, reason_of
from flux2_te.errors import Flux2TEError
from flux2_te.overriding import overriding


class Clip(comfy.sd.CLIP):
    stand_in: StandIn | None = None  # which all clones share
    has_weights = False  # ComfyUI has found all its layers in the file
    _request = "a node loads or schedules its weights"  # why its own encoder would now be needed
    _is_on_ours = False

    def load_sd(self, tensors: dict[str, Any], *values: Any, **named: Any) -> Any:
        """Takes the file's mapped tensors as they are, as ComfyUI does only with dynamic VRAM."""
        if any(tensor.is_meta for tensor in tensors.values()):
            return [], []
        with overriding(self.patcher, "is_dynamic", lambda: True):
            missing, unexpected = super().load_sd(tensors, *values, **named)
        self.has_weights = not any("layers." in name and "visual" not in name for name in missing)
        return missing, unexpected

    def clone(self, *values: Any, **named: Any) -> "Clip":
        other = super().clone(*values, **named)
        other.__class__ = Clip
        other.stand_in = self.stand_in
        other.has_weights = self.has_weights
        return other

    def load_model(self, *values: Any, **named: Any) -> Any:
        """Moves ComfyUI's own encoder to the card, unless our trunk is doing the work."""
        if self._is_on_ours:
            return self.patcher
        if self.stand_in:
            self.stand_in.hand_over(self._request, self.has_weights)
        return super().load_model(*values, **named)

    def _on_ours(self, tokens: Any, work: Callable[[], Any], checked: Callable[[Any], Any]) -> Any:
        """Does ComfyUI's `work` on our trunk, or else on its own."""
        assert self.stand_in
        try:
            with self.stand_in.serving(self, tokens), overriding(self, "_is_on_ours", True):
                return checked(work())
        except (Flux2TEError, comfy.model_management.InterruptProcessingException):
            raise
        except Exception as reason:  # what we know that we cannot do, or a change in ComfyUI
            request = reason_of(reason)
        with overriding(self, "_request", request):
            return work()

    def encode_from_tokens(self, tokens: Any, *values: Any, **named: Any) -> Any:
        work = partial(super().encode_from_tokens, tokens, *values, **named)
        return self._on_ours(tokens, work, self.stand_in.checked) if self.stand_in else work()

    def generate(self, tokens: Any, *values: Any, **named: Any) -> Any:
        work = partial(super().generate, tokens, *values, **named)
        if self.stand_in is None:
            return work()
        self.stand_in.check_generating()
        return self._on_ours(tokens, work, list)


@contextmanager
def building_lazily() -> Iterator[None]:
    """Makes ComfyUI's loaders build our subclass. It runs nodes one at a time."""
    with overriding(comfy.sd, "CLIP", Clip):
        yield
