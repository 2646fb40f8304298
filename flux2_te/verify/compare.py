"""Judges embeddings by the limits in docs/accuracy.md."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from flux2_te.encoder import Encoder
from flux2_te.engine.gpu_errors import explaining_gpu_errors
from flux2_te.planning.machine import probe
from flux2_te.spec import Spec
from flux2_te.text.local import LocalEmbedder
from flux2_te.verify.accuracy import GroupError, group_errors
from flux2_te.verify.transformers_reference import TransformersReference

FP32_WORST = 1e-3
# For each other precision: whose error in transformers it is held to, and the most times that.
PEERS = {"bf16": ("bf16", 1.25), "fp16": ("bf16", 1.25), "fp8": ("fp8", 1.25), "int8": ("fp8", 0.5)}


@dataclass(frozen=True)
class Verdict:
    tap: int
    error: GroupError
    measure: str  # "mean" or "worst": the one that the limit is on
    limit: float

    @property
    def passed(self) -> bool:
        return bool(getattr(self.error, self.measure) <= self.limit)


@dataclass(frozen=True)
class Judgement:
    sources: dict[str, str]  # of the reference
    verdicts: list[Verdict]
    mask_fault: str | None


def encode_once(spec: Spec, prompts: Sequence[str]) -> Tensor:
    """Encodes to the host, and gives the device's memory back."""
    with Encoder(LocalEmbedder.loaded(spec, len(prompts))) as encoder:
        return encoder.encode(prompts).prompt_embeds.cpu()


def judge(spec: Spec, prompts: Sequence[str], embeds: Tensor, precision: str) -> Judgement:
    """A verdict on each group of rows that were made in `precision`."""
    device = torch.device(spec.plan(probe(spec.options.device, idle=True)).device)
    taps = spec.taps
    rounding = torch.finfo(embeds.dtype).eps / 2  # of what is stored
    with (
        ExitStack() as stack,
        explaining_gpu_errors("the reference does not fit; use --device cpu"),
    ):
        reference = TransformersReference(spec, prompts, stack)
        truth = reference.embed(device, "fp32")
        mask = reference.mask
        # A stored file may be padded to a longer prompt than these.
        unread = embeds[:, mask.shape[1] :]
        embeds = embeds[:, : mask.shape[1]]
        if embeds.shape != truth.shape or unread.any():
            rows = f"the reference has {truth.shape[1]} rows, and the embeddings another count"
            return Judgement(reference.sources, [], rows)
        ours = group_errors(embeds, truth, mask, len(taps))
        if precision == "fp32":
            measure = "worst"
            limits = [FP32_WORST + rounding] * len(ours)
        else:
            peers_precision, times = PEERS[precision]
            peer = reference.embed(device, peers_precision).to(torch.bfloat16).to(embeds.dtype)
            theirs = group_errors(peer, truth, mask, len(taps))
            measure = "mean"
            limits = [times * group.mean for group in theirs]
    verdicts = [
        Verdict(taps[group.slot], group, measure, limit)
        for group, limit in zip(ours, limits, strict=True)
    ]
    fault = None
    if not torch.equal(torch.from_numpy(spec.mask(spec.tokenize.count(prompts))), mask):
        side = reference.sources["padding"]
        fault = "the attention_mask is not the reference's"
        if side != spec.recipe.pad_side:
            fault += f"; the checkpoint pads on the {side}, so see --pad-side"
    return Judgement(reference.sources, verdicts, fault)
