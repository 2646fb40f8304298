"""Judges embeddings by the limits in docs/accuracy.md."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.encoder import Encoder
from flux2_te.model.forward import Ops
from flux2_te.model.torch_ops import TorchOps
from flux2_te.planning.machine import probe
from flux2_te.runtime.loop import explaining_gpu_errors
from flux2_te.runtime.start import start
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


def encode_once(spec: Spec, prompts: Sequence[str], ops: Ops | None = None) -> Tensor:
    """On the host, with the device's memory given back."""
    engine = start(spec, len(prompts))
    engine.ops = ops or engine.ops
    embeds = Encoder(engine).encode(prompts).prompt_embeds.cpu()
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    return embeds


def judge(
    spec: Spec, prompts: Sequence[str], embeds: Tensor, precision: str
) -> tuple[str, list[Verdict]]:
    """Names the reference, and gives a verdict on each group of rows made in `precision`."""
    plan = spec.plan(probe(spec.options.device, idle=True), prompt_count=1)

    def on_torch_ops(prompts: Sequence[str], precision: str) -> Tensor:
        plain = spec.using(backend="torch", dtype=None, precision=precision)
        return encode_once(plain, prompts, TorchOps(spec.config))  # they round as transformers does

    try:
        embed = TransformersReference(spec, torch.device(plan.device)).embed
        reference = "transformers in fp32"
    except Unavailable as error:
        embed, reference = on_torch_ops, f"flux2-te's torch ops in fp32 ({error})"
    mask, taps = torch.from_numpy(spec.mask(spec.tokenize.count(prompts))), len(spec.taps)
    rounding = torch.finfo(embeds.dtype).eps / 2  # of what is stored
    with explaining_gpu_errors("the reference does not fit; use --device cpu"):
        truth = embed(prompts, "fp32")
        ours = group_errors(embeds, truth, mask, taps)
        if precision == "fp32":
            measure, limits = "worst", [FP32_WORST + rounding] * len(ours)
        else:
            peer = embed(prompts, precision).to(torch.bfloat16).to(embeds.dtype)
            measure = "mean"
            limits = [
                TIMES_THE_PEER * group.mean for group in group_errors(peer, truth, mask, taps)
            ]
    verdicts = [
        Verdict(spec.taps[group.slot], group, measure, limit)
        for group, limit in zip(ours, limits, strict=True)
    ]
    return reference, verdicts
