"""Declares flags, and gives a command the model flags, which are the fields of `Options`."""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from inspect import Parameter, Signature, signature
from typing import Any

from typer import Option

from flux2_te.config.options import Options

Command = Callable[..., None]


def _from_home(given: Any) -> Any:
    """Expands a path's `~`, which Windows' shells pass on as it is."""
    if isinstance(given, list):
        return list(map(_from_home, given))
    if sys.platform == "win32" and str(given).startswith(("~/", "~\\")):
        return type(given)(os.path.expanduser(given))  # noqa: PTH111 (it keeps a last slash)
    return given


def flag(metavar: str, help: str, *names: str, default: object = None) -> Any:
    callback = _from_home if metavar in ("PATH", "FILE") else None
    return Option(default, *names, metavar=metavar, help=help, callback=callback)


def switch(name: str, help: str) -> Any:
    return Option(False, name, help=help)


def with_model_flags(*left_out: str) -> Callable[[Command], Command]:
    """Adds the model flags to a command, which gets them as an `Options` in its first argument."""
    flags = {}
    for field in (field for field in fields(Options) if field.name not in left_out):
        kind, *shown = field.metadata["flag"]
        option = flag(*shown, default=field.default)
        name = field.name
        flags[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            options = Options.parse(**{name: given.pop(name) for name in flags})
            command(options, **given)

        _, *own = signature(command).parameters.values()
        run.__signature__ = Signature([*own, *flags.values()])  # type: ignore[attr-defined]
        return run

    return decorate
