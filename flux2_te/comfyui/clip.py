"""ComfyUI's own CLIP, changed in two ways: it loads lazily, and it runs on our trunk."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sd

from flux2_te.comfyui.reports import report_fallback, report_ours
from flux2_te.comfyui.stand_in import StandIn, reason_of
from flux2_te.errors import Flux2TEError
from flux2_te.overriding import overriding


class Clip(comfy.sd.CLIP):
    stand_in: StandIn | None = None  # which all clones share
    has_weights = False  # ComfyUI has found all its layers in the file
    fallback_reason = "a node loads or schedules its weights"  # why its own encoder would now run
    _is_on_ours = False

    def load_sd(self, tensors: dict[str, Any], *values: Any, **named: Any) -> Any:
        """Takes the file's mapped tensors as they are, as ComfyUI does only with dynamic VRAM."""
        if self.stand_in is None and self.has_weights:  # it is ComfyUI's own in all but reports
            return super().load_sd(tensors, *values, **named)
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
        other.fallback_reason = self.fallback_reason
        return other

    def load_model(self, *values: Any, **named: Any) -> Any:
        """Moves ComfyUI's own encoder to the card, unless our trunk is doing the work."""
        if self._is_on_ours:
            return self.patcher
        if self.stand_in:
            self.stand_in.hand_over(self.fallback_reason, self.has_weights)
        return super().load_model(*values, **named)

    def _run(
        self, tokens: Any, work: Callable[[], Any], checked: Callable[[Any], Any], title: str
    ) -> Any:
        """Does ComfyUI's `work` on our trunk, or else on its own, and tells the page which."""
        began = time.perf_counter()
        reason = self.fallback_reason
        if self.stand_in is not None:
            try:
                with self.stand_in.serving(self, tokens), overriding(self, "_is_on_ours", True):
                    result = checked(work())
            except (Flux2TEError, comfy.model_management.InterruptProcessingException):
                raise
            except Exception as error:  # what we know that we cannot do, or a change in ComfyUI
                reason = reason_of(error)
            else:
                report_ours(title, time.perf_counter() - began)
                return result
        with overriding(self, "fallback_reason", reason):  # which `load_model` reports
            result = work()
        report_fallback(title, time.perf_counter() - began, reason)
        return result

    def encode_from_tokens(self, tokens: Any, *values: Any, **named: Any) -> Any:
        work = partial(super().encode_from_tokens, tokens, *values, **named)
        checked = self.stand_in.checked if self.stand_in else _as_it_is
        return self._run(tokens, work, checked, "encoded a prompt")

    def generate(self, tokens: Any, *values: Any, **named: Any) -> Any:
        work = partial(super().generate, tokens, *values, **named)
        if self.stand_in is not None:
            self.stand_in.check_generating()
        return self._run(tokens, work, _as_it_is, "generated text")


def _as_it_is(result: Any) -> Any:
    return result


def with_reports(clip: Any, reason: str) -> Any:
    """Makes ComfyUI's own CLIP say on the page why it is used. Nothing else about it changes."""
    if type(clip) is comfy.sd.CLIP:
        clip.__class__ = Clip
        clip.has_weights = True
        clip.fallback_reason = reason
    return clip


@contextmanager
def building_lazily() -> Iterator[None]:
    """Makes ComfyUI's loaders build our subclass. It runs nodes one at a time."""
    with overriding(comfy.sd, "CLIP", Clip):
        yield
