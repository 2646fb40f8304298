"""Plans and builds a session's engines. It falls back from Triton, and says how the model runs."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.config.run_settings import RunSettings
from flux2_te.config.workload import Workload
from flux2_te.engine.build import build_engine, ready_to_encode
from flux2_te.engine.engine import Engine
from flux2_te.engine.fallback import TritonFailed
from flux2_te.engine.release import release_memory
from flux2_te.engine.retained import Retained
from flux2_te.engine.room import HostProgram, machine_for, make_room_to_generate
from flux2_te.engine.weights.pinning import PinnedLayers
from flux2_te.errors import NoRoom, OutOfMemory, log
from flux2_te.kernels import head_start
from flux2_te.planning.hardware import Gpu, Machine
from flux2_te.planning.plan import Plan

_RETRIES = 2  # in a host: a plan may prove too tight, and the host may have to unload its models
_SPARE_AFTER_OVERRUN = 2**30  # that the next plan leaves free


class Loader:
    """It serves one device and precision, and keeps what outlives an engine."""

    def __init__(self, host: HostProgram | None, is_quiet: bool) -> None:
        self._host = host
        self._has_reported = is_quiet
        self._triton_problem: str | None = None  # so that a broken Triton is tried once
        self._gpu: Gpu | None = None
        self.retained = Retained()
        self._check_cancelled: Callable[[], None] = lambda: None
        if host is not None:
            self._check_cancelled = host.check_cancelled
            self.retained.pinned = PinnedLayers(host.count_pinned)

    def load(self, weights: TrunkWeights, settings: RunSettings, workload: Workload) -> Engine:
        host = self._host
        if host is None or not settings.device.startswith("cuda"):
            return self._load(weights, settings, workload)
        if workload.generates:
            make_room_to_generate(host, weights, settings, workload, self.retained)
        spare = 0
        for _ in range(_RETRIES):
            try:
                return self._load(weights, settings, workload, spare)
            except OutOfMemory:
                spare += _SPARE_AFTER_OVERRUN
            except NoRoom as error:
                host.make_room(error.needed + spare, settings.device)
                continue
            release_memory()  # the error's traceback holds what was loaded, until it is collected
        return self._load(weights, settings, workload, spare)

    def ready_ops(self, engine: Engine, workload: Workload) -> bool:
        """Returns False if Triton failed. The engine must then be loaded again."""
        if workload.generates or workload.fewest_rows >= engine.fewest_rows:
            return True
        try:
            ready_to_encode(engine, workload, self._gpu)
        except TritonFailed as cause:
            self._note_failure(cause)
            return False
        return True

    def _note_failure(self, cause: TritonFailed) -> None:
        self._triton_problem = f"Triton failed to start ({cause})"
        self._has_reported = False

    def _load(
        self, weights: TrunkWeights, settings: RunSettings, workload: Workload, spare_bytes: int = 0
    ) -> Engine:
        machine = machine_for(settings.device, self.retained, self._host, spare_bytes)
        self._gpu = machine.gpu
        head_start.end()
        if self._triton_problem is None:
            try:
                return self._build(weights, settings, workload, machine)
            except TritonFailed as cause:
                self._note_failure(cause)
            gc.collect()  # torch's ops take more memory, so the weights too are placed anew
            torch.cuda.empty_cache()
        machine = replace(machine, triton_problem=self._triton_problem)
        return self._build(weights, settings, workload, machine)

    def _build(
        self, weights: TrunkWeights, settings: RunSettings, workload: Workload, machine: Machine
    ) -> Engine:
        plan = weights.plan(settings, machine, workload)
        stored = weights.first_layers(workload.depth)
        engine = build_engine(stored, plan, self.retained, machine.gpu, self._check_cancelled)
        if plan.slow_tokens:
            log.warning("%s", plan.slow_tokens)
        if not self._has_reported:
            _report(plan, machine)
            self._has_reported = True
        return engine


def _report(plan: Plan, machine: Machine) -> None:
    has_card = plan.device.startswith("cuda") or machine.unseen_gpu
    level = logging.WARNING if plan.fallback and has_card else logging.INFO
    log.log(level, "%s", plan.describe())
    if not plan.weights_stay and plan.device != "cpu":
        log.info("%s", plan.reasons["weights"])
