"""Keeps stored files right where `auto` meant another precision when they were made.

That happens on another machine, and on an RTX 20 or a CPU with bf16, where 0.1.0 took fp32.
"""

from typing import Any

from flux2_te.errors import log
from flux2_te.jobs.preflight import Job
from flux2_te.spec import Spec

_MEANINGS = ("bf16", "fp16", "fp32")


def other_settings(job: Job, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a job's settings with each other meaning of `auto`, unless it names a precision."""
    own = settings["precision"]
    if job.options.precision != "auto" or own not in _MEANINGS:
        return []
    return [settings | {"precision": other} for other in _MEANINGS if other != own]


def keeping(spec: Spec, settings: dict[str, Any]) -> Spec:
    """Returns the spec in the precision of these settings, and says so."""
    kept = settings["precision"]
    log.info(
        f"keeping {kept}, in which the earlier files were made; "
        f"--precision {spec.options.precision} would encode them all again"
    )
    return spec.using(precision=kept)
