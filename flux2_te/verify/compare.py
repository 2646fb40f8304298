"""Judges embeddings by the limits in docs/accuracy.md."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flux2_te.config.options import Options
from flux2_te.encoder import Encoder
from flux2_te.planning.machine import probe
from flux2_te.planning.plan import make_plan
from flux2_te.runtime.engine import explaining_gpu_errors, start
from flux2_te.spec import Spec
from flux2_te.verify.accuracy import GroupError, group_errors
from flux2_te.verify.transformers_reference import TransformersReference, Unavailable

FP32_WORST = 1e-3
TIMES_THE_PEER = 1.25


@dataclass(frozen=True)
class Verdict:
    tap: int
    error: GroupError
    measure: str  # "mean" or "worst": the one that the limit is on
    limit: float

    @property
    def passed(self) -> bool:
        return bool(getattr(self.error, self.measure) <= self.limit)


def encode_once(spec: Spec, options: Options, prompts: Sequence[str]) -> Tensor:
    """On the host, with the device's memory given back."""
    engine = start(spec, replace(options, prompt_count=len(prompts)))
    embeds = Encoder(engine).encode(prompts).prompt_embeds.cpu()
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    return embeds


class _OwnReference:
    name = "flux2-te's torch ops"

    def __init__(self, spec: Spec, options: Options) -> None:
        self._spec, self._options = spec, replace(options, backend="torch", dtype=None)

    def embed(self, prompts: Sequence[str], precision: str) -> Tensor:
        return encode_once(self._spec, replace(self._options, precision=precision), prompts)


def judge(
    spec: Spec, options: Options, prompts: Sequence[str], embeds: Tensor, precision: str
) -> tuple[str, list[Verdict]]:
    """Names the reference, and gives a verdict on each group of rows made in `precision`."""
    plan = make_plan(
        replace(options, prompt_count=1), probe(options.device), spec.config, spec.taps
    )
    reference: TransformersReference | _OwnReference
    try:
        reference, why = TransformersReference(spec, torch.device(plan.device)), ""
    except Unavailable as error:
        reference, why = _OwnReference(spec, options), f" ({error})"
    counts = [len(tokens.ids) for tokens in spec.tokenize(prompts)]
    mask, taps = torch.from_numpy(spec.recipe.mask(counts, spec.max_length)), len(spec.taps)
    rounding = torch.finfo(embeds.dtype).eps / 2  # of what is stored
    with explaining_gpu_errors("the reference does not fit; use --device cpu"):
        truth = reference.embed(prompts, "fp32")
        ours = group_errors(embeds, truth, mask, taps)
        if precision == "fp32":
            measure, limits = "worst", [FP32_WORST + rounding] * len(ours)
        else:
            peer = reference.embed(prompts, precision).to(torch.bfloat16).to(embeds.dtype)
            measure = "mean"
            limits = [
                TIMES_THE_PEER * group.mean for group in group_errors(peer, truth, mask, taps)
            ]
    verdicts = [
        Verdict(spec.taps[group.slot], group, measure, limit)
        for group, limit in zip(ours, limits, strict=True)
    ]
    return f"{reference.name} in fp32{why}", verdicts
