"""What a client must know to store the files that the service's own machine would."""

import hashlib
import json
import threading
from dataclasses import asdict
from typing import Any

from flux2_te.checkpoint.base import public_name
from flux2_te.client import protocol
from flux2_te.config.run_settings import DTYPE_BYTES, WITH_FP32_ROWS
from flux2_te.spec import Spec


class Identity:
    """The reply to /model. It is worked out on first use, since that reads every weight."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known = dict[str, Any]()

    def of(self, spec: Spec) -> dict[str, Any]:
        with self._lock:
            self._known = self._known or _describe(spec)
        return self._known


def offered_dtypes(spec: Spec) -> list[str]:
    """Returns the types that clients may ask for: all, unless the results are already rounded."""
    kept = str(spec.options.dtype)
    precision = spec.options.precision
    is_exact = kept == "fp32" or (kept == "bf16" and precision not in WITH_FP32_ROWS)
    return list(DTYPE_BYTES) if is_exact else [kept]


def _describe(spec: Spec) -> dict[str, Any]:
    about = {
        "protocol": protocol.VERSION,
        "config": asdict(spec.config),
        "recipe": spec.recipe.name,
        "layers": spec.taps,
        "max_length": spec.length,
        "dropped_tokens": spec.recipe.dropped,
        "precision": spec.options.precision,
        "fingerprint": spec.fingerprint,
        "weights_sha256": spec.weights_sha256({}),
        "tokenizer_sha256": spec.tokenize.sha256,
    }
    return about | {
        "tag": f'"{hashlib.sha256(json.dumps(about).encode()).hexdigest()}"',
        "model": public_name(spec.checkpoint.name),
        "dtypes": offered_dtypes(spec),
        "warning": spec.checkpoint.notice,
    }
