"""What `verify` found, as a table and as a record that is fit to post."""

import math
from dataclasses import dataclass
from typing import Any

from flux2_te.checkpoint.base import public_name
from flux2_te.planning.machine import probe
from flux2_te.planning.versions import versions
from flux2_te.spec import Spec
from flux2_te.verify.compare import Judgement

_REPORT_VERSION = 1


@dataclass(frozen=True)
class Report:
    spec: Spec
    precision: str
    judgement: Judgement
    damaged: bool  # the stored file, by its checksum

    @property
    def failure(self) -> str | None:
        verdicts = self.judgement.verdicts
        faults = [self.judgement.mask_fault]
        failed = sum(not verdict.passed for verdict in verdicts)
        if failed:
            faults.insert(0, f"{failed} of {len(verdicts)} groups of rows are past their limit")
        if self.damaged:
            faults.append("the file does not match its checksum: it is damaged or edited")
        return "; ".join(filter(None, faults)) or None

    def lines(self) -> list[str]:
        judgement = self.judgement
        return [
            "reference: transformers in fp32",
            *(f"{name}: {value}" for name, value in judgement.sources.items()),
            f"{'tap':>4} {'rows':<5}{'mean':>9}{'worst':>9}  limit",
            *(
                f"{v.tap:>4} {v.error.rows:<5}{v.error.mean:>9.1e}{v.error.worst:>9.1e}  "
                f"{v.measure} {v.limit:.1e}  {'ok' if v.passed else 'FAILED'}"
                for v in judgement.verdicts
            ),
        ]

    def record(self) -> dict[str, Any]:
        """Returns the JSON report, which holds no prompt, and no path but the model's last name."""
        spec = self.spec
        machine = probe(self.spec.options.device, idle=True)
        plan = spec.plan(machine)
        name = spec.checkpoint.name

        def number(value: float) -> float | None:
            return value if math.isfinite(value) else None

        return {
            "format_version": _REPORT_VERSION,
            "passed": self.failure is None,
            "failure": self.failure,
            "model": public_name(name),
            "model_fingerprint": spec.fingerprint,
            "matrices": sorted({t.kind for t in spec.tensors.values() if len(t.shape) == 2}),
            "recipe": spec.recipe.name,
            "layers": spec.taps,
            "max_length": spec.length,
            "precision": self.precision,
            "device": plan.device,
            "backend": plan.backend,
            "card": machine.gpu and f"{machine.gpu.name} ({machine.gpu.architecture})",
            "versions": versions(),
            "reference": self.judgement.sources,
            "groups": [
                {"tap": v.tap, "rows": v.error.rows, "passed": v.passed, "limit_on": v.measure}
                | {"mean": number(v.error.mean), "worst": number(v.error.worst)}
                | {"limit": number(v.limit)}
                for v in self.judgement.verdicts
            ],
        }
