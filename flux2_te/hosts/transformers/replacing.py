"""Makes transformers' `from_pretrained` give a `TextEncoder`, in a program that is unaware.

This module is imported as Python starts, so it imports nothing large. transformers is patched when
the program imports it: a program may set environment variables first that torch or the hub read.
"""

import atexit
import logging
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from flux2_te.errors import Flux2TEError, log, printable
from flux2_te.hosts.transformers.import_hooks import when_imported
from flux2_te.hosts.transformers.real_loading import wants_real
from flux2_te.hosts.transformers.settings import Settings

REPLACED = (
    *("Qwen3Model", "Qwen3ForCausalLM", "MistralModel", "MistralForCausalLM"),
    *("Qwen3VLModel", "Qwen3VLTextModel", "Qwen3VLForConditionalGeneration"),
    *("Qwen2_5_VLModel", "Qwen2_5_VLTextModel", "Qwen2_5_VLForConditionalGeneration"),
    *("Ministral3Model", "Ministral3ForCausalLM"),
    *("Mistral3Model", "Mistral3ForConditionalGeneration"),
)
PRECISION = "FLUX2_TE_RUN_PRECISION"
GPU_MEMORY = "FLUX2_TE_RUN_GPU_MEMORY"
CACHE_MEMORY = "FLUX2_TE_RUN_CACHE_MEMORY"
MODEL = "FLUX2_TE_RUN_MODEL"
NOTE = "FLUX2_TE_RUN_NOTE"  # names a file, which any process of the run makes once it loads a model
RUN_REPORTS = "FLUX2_TE_RUN_REPORTS"  # if not empty, `run` outlives the program, and reports for it
_OWNER = "FLUX2_TE_RUN_OWNER"  # set by the first Python, which reports at its end
_MODELS = "transformers.modeling_utils"
_active: list[Settings] = []


class OwnWeights(NamedTuple):
    """A weight file to use in place of the one that the program would download."""

    name: str
    is_required: bool  # or else it is meant for some of the program's jobs only


def is_replaced(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.") and kind.__name__ in REPLACED


def _with_own_weights(request: Any, weights: OwnWeights, settings: Settings) -> Any:
    """Returns None if the program is to have the weights that it asked for."""
    from flux2_te.hosts.transformers.own_weights import load_for_program

    try:
        return load_for_program(request, weights.name, settings)
    except Flux2TEError as error:
        if weights.is_required:
            raise Flux2TEError(f"--model cannot be used: {error}") from None
        log.warning("--model is not used for this job: %s", error)
        return None


def _note_a_load() -> None:
    if NOTE in os.environ:
        with suppress(OSError):
            Path(os.environ[NOTE]).touch()


def _patch(settings: Settings, weights: OwnWeights | None, module: ModuleType) -> None:
    theirs = module.PreTrainedModel.from_pretrained.__func__
    reported: set[str] = set()

    def report(line: str) -> None:
        if line not in reported:
            reported.add(line)
            log.info("%s", line)

    def from_pretrained(cls: Any, *values: Any, **named: Any) -> Any:
        if wants_real.get():
            return theirs(cls, *values, **named)
        _note_a_load()
        rest = dict(named)
        name = values[0] if values else rest.pop("pretrained_model_name_or_path", None)
        if not is_replaced(cls) or name is None or values[1:]:
            report(
                f"the {cls.__name__} of {name} stays transformers' own: only its classes for "
                "Qwen3, Qwen3-VL, Qwen2.5-VL and Mistral are replaced, when they are loaded by name"
            )
            return theirs(cls, *values, **named)
        from flux2_te.hosts.transformers.loading import load
        from flux2_te.hosts.transformers.request import Request
        from flux2_te.hosts.transformers.text_encoder import TextEncoder

        request = Request(cls, os.fspath(name), rest, TextEncoder)
        line = f"standing in for the {cls.__name__} of {request.name}"
        if weights is not None:
            model = _with_own_weights(request, weights, settings)
            if model is not None:
                report(f"{line}, with the weights in {weights.name}")
                return model
        model = load(request, settings)
        if isinstance(model, TextEncoder):
            report(line)
        return model

    from_pretrained.__doc__ = theirs.__doc__
    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


class _AlwaysHeard(logging.Logger):
    """Prints our few lines, whatever the program does to logging. ai-toolkit turns it all off."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.INFO

    def handle(self, record: logging.LogRecord) -> None:
        print(f"flux2-te: {printable(record.getMessage())}", file=sys.stderr)


def _activate(settings: Settings, weights: OwnWeights | None) -> None:
    if _active:
        return
    _active.append(settings)
    log.__class__ = _AlwaysHeard
    when_imported(_MODELS, partial(_patch, settings, weights))


def activate(
    precision: str = "auto", gpu_memory: str = "auto", cache_memory: str = "auto", model: str = ""
) -> None:
    """Replaces text encoders in this process from now on. The first call's settings hold."""
    weights = OwnWeights(model, is_required=False) if model else None
    _activate(Settings(precision, gpu_memory, cache_memory), weights)


def report_at_the_end(process: int, note: Path) -> None:
    if os.getpid() != process:  # a forked child
        return
    if not note.exists():
        print(
            "flux2-te: nothing was replaced. No Python that we reached loaded a model with "
            "transformers' from_pretrained",
            file=sys.stderr,
        )
    note.unlink(missing_ok=True)


def activate_for_run() -> None:
    """Activates as `flux2-te run` has asked, in the program or in any Python that it starts."""
    settings = Settings(os.environ[PRECISION], os.environ[GPU_MEMORY], os.environ[CACHE_MEMORY])
    model = os.environ[MODEL]
    _activate(settings, OwnWeights(model, is_required=True) if model else None)
    if os.environ.get(_OWNER) == os.environ[NOTE]:
        return
    os.environ[_OWNER] = os.environ[NOTE]
    if not os.environ[RUN_REPORTS]:
        atexit.register(report_at_the_end, os.getpid(), Path(os.environ[NOTE]))
