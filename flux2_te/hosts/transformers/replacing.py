"""Makes transformers' `from_pretrained` give the stand-in, in a program that knows nothing of it.

This module is imported as Python starts, so it imports nothing large. transformers is patched when
the program imports it: a program may set environment variables first that torch or the hub read.
"""

import atexit
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from flux2_te.errors import log, printable

REPLACED = (
    *("Qwen3Model", "Qwen3ForCausalLM", "MistralModel", "MistralForCausalLM"),
    *("Qwen3VLModel", "Qwen3VLTextModel", "Qwen3VLForConditionalGeneration"),
    *("Mistral3Model", "Mistral3ForConditionalGeneration"),
)
PRECISION, GPU_MEMORY = "FLUX2_TE_RUN_PRECISION", "FLUX2_TE_RUN_GPU_MEMORY"
NOTE = "FLUX2_TE_RUN_NOTE"  # names a file, which any process of the run makes once it replaces
_OWNER = "FLUX2_TE_RUN_OWNER"  # set by the first process, which reports at its end
_MODELS = "transformers.modeling_utils"
_wants_real = ContextVar("wants_real", default=False)


@dataclass(frozen=True)
class _Settings:
    precision: str
    gpu_memory: str


_active: list[_Settings] = []


@contextmanager
def real_loading() -> Iterator[None]:
    """Lets `from_pretrained` be transformers' own within the block."""
    token = _wants_real.set(True)
    try:
        yield
    finally:
        _wants_real.reset(token)


def _patch(module: ModuleType) -> None:
    theirs, said = module.PreTrainedModel.from_pretrained.__func__, set[tuple[str, str]]()

    def from_pretrained(cls: Any, *values: Any, **named: Any) -> Any:
        is_theirs = cls.__module__.startswith("transformers.models.") and cls.__name__ in REPLACED
        rest = dict(named)
        name = values[0] if values else rest.pop("pretrained_model_name_or_path", None)
        if not is_theirs or name is None or values[1:] or _wants_real.get():
            return theirs(cls, *values, **named)
        from flux2_te.hosts.transformers.loading import Request, load
        from flux2_te.hosts.transformers.text_encoder import TextEncoder

        request = Request(cls, os.fspath(name), rest)
        model = load(request, _active[0].precision, _active[0].gpu_memory)
        if isinstance(model, TextEncoder) and (cls.__name__, request.name) not in said:
            said.add((cls.__name__, request.name))
            log.info("standing in for the %s of %s", cls.__name__, request.name)
            if note := os.environ.get(NOTE):
                with suppress(OSError):
                    Path(note).touch()
        return model

    from_pretrained.__doc__ = theirs.__doc__
    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


class _PatchOnImport:
    """A finder that finds nothing itself, and patches transformers once that has been run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODELS:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # the caller may be only asking whether it exists
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


class _AlwaysHeard(logging.Logger):
    """Prints our few lines, whatever the program does to logging. ai-toolkit turns it all off."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.INFO

    def handle(self, record: logging.LogRecord) -> None:
        print(f"flux2-te: {printable(record.getMessage())}", file=sys.stderr)


def activate(precision: str = "auto", gpu_memory: str = "auto") -> None:
    """Replaces text encoders in this process from now on. The first call's settings hold."""
    if _active:
        return
    _active.append(_Settings(precision, gpu_memory))
    log.__class__ = _AlwaysHeard
    if _MODELS in sys.modules:
        _patch(sys.modules[_MODELS])
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def _report(process: int, note: Path) -> None:
    if os.getpid() != process:  # a forked child
        return
    if not note.exists():
        print(
            "flux2-te: nothing was replaced. The program loaded no Qwen3, Qwen3-VL or Mistral "
            "model with transformers' from_pretrained that flux2-te could stand in for",
            file=sys.stderr,
        )
    note.unlink(missing_ok=True)


def activate_for_run() -> None:
    """Activates as `flux2-te run` has asked, in the program or in any Python that it starts."""
    activate(os.environ[PRECISION], os.environ[GPU_MEMORY])
    if os.environ.get(_OWNER) != os.environ[NOTE]:
        os.environ[_OWNER] = os.environ[NOTE]
        atexit.register(_report, os.getpid(), Path(os.environ[NOTE]))
