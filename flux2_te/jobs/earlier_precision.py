"""Keeps stored files right where `auto` meant another precision when they were made.

That happens on another machine, and on a CPU with bf16, where 0.1.0 took fp32.
"""

from typing import Any

from flux2_te.errors import log
from flux2_te.jobs.preflight import Job
from flux2_te.spec import Spec

_OTHER_MEANING = {"bf16": "fp32", "fp32": "bf16"}


def other_settings(job: Job, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a job's settings with the other meaning of `auto`, unless it names a precision."""
    other = _OTHER_MEANING.get(settings["precision"])
    if job.options.precision != "auto" or other is None:
        return None
    return settings | {"precision": other}


def keeping(spec: Spec, settings: dict[str, Any]) -> Spec:
    """Returns the spec in the precision of these settings, and says so."""
    kept = settings["precision"]
    log.info(
        f"keeping {kept}, in which the earlier files were made; "
        f"--precision {spec.options.precision} would encode them all again"
    )
    return spec.using(precision=kept)
