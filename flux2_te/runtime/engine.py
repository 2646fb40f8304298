"""Puts a spec on this machine: settles the plan, readies the ops and loads the weights."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError, Flux2TEWarning
from flux2_te.model.forward import Ops
from flux2_te.model.rotary import layer_tables
from flux2_te.model.torch_ops import TorchOps
from flux2_te.planning.machine import probe
from flux2_te.planning.plan import Plan, make_plan
from flux2_te.runtime.placement import loading_weights
from flux2_te.runtime.trunk import Trunk
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import describe_cut, quote

log = logging.getLogger("flux2_te")


@dataclass(frozen=True)
class Engine:
    spec: Spec
    plan: Plan
    trunk: Trunk

    def encode(self, texts: Sequence[str]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Embeddings, mask, text ids, and the peaks that `check_result` takes. It does not wait.

        The card idles until the first batch is launched, so all that can come after it does.
        """
        size, lengths, peaks = self.plan.batch_size, [], []
        try:
            for first in range(0, len(texts), size):
                batch = self.spec.tokenize(texts[first : first + size])
                part, peak = self.trunk.run([tokens.ids for tokens in batch])
                peaks.append(peak)
                if first == 0:
                    whole = len(texts) == len(part)
                    embeds = part if whole else part.new_empty(len(texts), *part.shape[1:])
                if embeds is not part:
                    embeds[first : first + size] = part
                for index, (ids, uncut) in enumerate(batch, first):
                    lengths.append(len(ids))
                    if uncut > len(ids):
                        cut = describe_cut(texts[index], f"prompt {index + 1}", uncut, len(ids))
                        warnings.warn(cut, Flux2TEWarning, stacklevel=3)
            return embeds, *self._describe_rows(lengths), peak if whole else torch.cat(peaks)
        except torch.OutOfMemoryError:
            raise _out_of_memory("lower batch_size, or encode fewer prompts in one call") from None

    def _describe_rows(self, lengths: list[int]) -> tuple[Tensor, Tensor]:
        mask = self.spec.recipe.mask(lengths, self.spec.max_length)
        text_ids = np.zeros((*mask.shape, 4), np.int64)
        text_ids[..., 3] = np.arange(self.spec.max_length)
        return self.trunk.send(torch.from_numpy(mask)), self.trunk.send(torch.from_numpy(text_ids))

    def check_result(self, prompts: Sequence[str], peaks: Sequence[float]) -> None:
        for prompt, peak in zip(prompts, peaks, strict=True):
            if peak == torch.inf and self.plan.dtype == "fp16":
                raise Flux2TEError(
                    f"the embedding of {quote(prompt)} overflows fp16; use --dtype bf16 or fp32"
                )
            if not peak < torch.inf:
                raise Flux2TEError(
                    f"the embedding of {quote(prompt)} is not finite: "
                    f"the weights of {self.spec.checkpoint.name} may hold NaN or be damaged"
                )


def _out_of_memory(advice: str) -> Flux2TEError:
    return Flux2TEError(f"the GPU ran out of memory; {advice}")


@contextmanager
def explaining_gpu_errors(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise _out_of_memory(advice) from None
    except RuntimeError as error:
        if "CUDA" not in str(error):  # torch, cuBLAS and Triton share no class, only this word
            raise
        raise Flux2TEError(f"the GPU failed: {str(error).splitlines()[0]}") from None


def start(spec: Spec, options: Options) -> Engine:
    machine = probe(options.device)
    plan = make_plan(options, machine, spec.config, spec.taps)
    with (
        torch.inference_mode(False),  # the reader threads could not write to inference tensors
        explaining_gpu_errors("lower --max-memory, or use --device cpu"),
        loading_weights(spec.config, spec.tensors, max(spec.taps), plan) as weights,
    ):
        rotaries = layer_tables(spec.config, spec.max_length, plan.device)
        ops: Ops = TorchOps(spec.config)
        if plan.backend == "triton":
            try:
                from flux2_te.kernels.warmup import ready_ops

                ops = ready_ops(spec.config, rotaries[0], weights.example)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever a broken Triton, compiler or cache folder raises
                cause = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
                machine = replace(machine, triton_problem=f"Triton failed to start ({cause})")
                fallback = make_plan(options, machine, spec.config, spec.taps).fallback
                plan = replace(plan, backend="torch", graphs=False, fallback=fallback)
        trunk = Trunk(weights, ops, rotaries, plan, spec)
    unexpected = plan.fallback and plan.device.startswith("cuda")
    log.log(logging.WARNING if unexpected else logging.INFO, "%s", plan.describe())
    if plan.streamed_layers and plan.device != "cpu":
        log.info("%s", plan.reasons["weights"])
    return Engine(spec, plan, trunk)
