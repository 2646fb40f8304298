"""The one owner of an engine. It loads it, grows it, moves it and frees it.

torch is imported only when an engine is first needed, so that mistakes are reported sooner.
"""

from __future__ import annotations

import os
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.config.workload import Workload
from flux2_te.engine.start import prepare_to_import_torch
from flux2_te.errors import Flux2TEError
from flux2_te.planning.plan import Plan

if TYPE_CHECKING:
    from flux2_te.engine.engine import Engine
    from flux2_te.engine.loader import Loader
    from flux2_te.engine.room import HostProgram


def _serves(plan: Plan, wanted: Workload) -> bool:
    """Whether an engine with this plan does the work as well as a new one would."""
    planned = plan.workload
    if wanted.generates:
        has_context = planned.context >= wanted.context
        return has_context and (planned.sequences or 0) >= (wanted.sequences or 0)
    if planned.states < wanted.states or plan.batch_size * planned.rows < wanted.rows:
        return False
    if planned.generates:
        return plan.holds_every_layer
    if plan.streamed_layers and not plan.mapped:
        # A pass that ended early would leave copies under way.
        return planned.depth == wanted.depth
    return planned.depth >= wanted.depth


def _grown(plan: Plan, wanted: Workload) -> Workload:
    """Returns the work to plan for next. An engine that holds the whole model goes on doing so."""
    planned = plan.workload
    if wanted.generates or not (planned.generates and plan.holds_every_layer):
        return wanted
    return replace(planned, states=wanted.states, rows=wanted.rows)


def _decisive(settings: RunSettings) -> tuple[object, ...]:
    """Returns what decides the arithmetic, and so whether retained layers and rows still serve."""
    asks_a_cpu_for_fp32 = settings.device == "cpu" and settings.dtype == "fp32"
    return settings.device, settings.precision, asks_a_cpu_for_fp32


class Session:
    """Hold `turn()` for as long as an engine is in use, and keep no reference to it afterwards."""

    def __init__(
        self,
        weights: TrunkWeights,
        settings: RunSettings,
        *,
        host: HostProgram | None = None,
        is_quiet: bool = False,
        owns_process: bool = False,
    ) -> None:
        """With `owns_process`, torch's own cache too is held to the limit on memory."""
        self.weights = weights  # may be replaced by more of the same model's
        self.loaded: Engine | None = None
        self._asked = settings
        self._settings = settings
        self._host = host
        self._is_quiet = is_quiet
        self._owns_process = owns_process
        self._loader: Loader | None = None
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._is_gpu_inherited = False

    def turn(self) -> threading.RLock:
        """Returns the lock, which a forked child makes anew: it may have inherited a held one."""
        if self._process == os.getpid():
            return self._lock
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._is_gpu_inherited = self._settings.device not in ("cpu", "auto")
        if not self._is_gpu_inherited:
            import torch

            torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads
            self.loaded = None
            self._loader = None
        return self._lock

    def engine(self, workload: Workload) -> Engine:
        """Returns an engine for this work: the loaded one, or one that takes over its layers."""
        with self.turn():
            if self._is_gpu_inherited:
                raise Flux2TEError(
                    "an encoder on a GPU cannot be used in a forked child. Start workers with "
                    'multiprocessing_context="spawn", or share one through `flux2-te serve`'
                )
            if self.loaded is None or not _serves(self.loaded.plan, workload):
                self.loaded = self._load(self._give_way(workload), self._settings)
            if not self._own_loader().ready_ops(self.loaded, workload):
                self.loaded = self._load(self._give_way(workload), self._settings)
            engine = self.loaded
            if self._settings.gpu_memory.offloads:
                self.loaded = None
            return engine

    def borrowed_engine(self, workload: Workload) -> Engine:
        """Returns an engine that may pass the limit on memory, and is then not kept."""
        with self.turn():
            if not self._settings.gpu_memory.is_limited:
                return self.engine(workload)
            self.offload()
            return self._load(
                workload, replace(self._settings, gpu_memory=GpuMemory(), batch_size=None)
            )

    def _own_loader(self) -> Loader:
        if self._loader is None:
            prepare_to_import_torch(self._settings)
            from flux2_te.engine.loader import Loader

            self._loader = Loader(self._host, self._is_quiet)
        return self._loader

    def _give_way(self, wanted: Workload) -> Workload:
        """Drops the loaded engine but keeps its layers. Returns the work to plan the next for."""
        if self.loaded is None:
            return wanted
        workload = _grown(self.loaded.plan, wanted)
        self._own_loader().retained.layers = self.loaded.weights.resident_layers()
        self.loaded = None
        return workload

    def _load(self, workload: Workload, settings: RunSettings) -> Engine:
        engine = self._own_loader().load(self.weights, settings, workload)
        self._settle(engine.plan)
        if self._owns_process and settings.gpu_memory.limit:
            from flux2_te.engine.release import limit_allocator

            limit_allocator(engine.device, settings.gpu_memory.limit)
        return engine

    def _settle(self, plan: Plan) -> None:
        """Keeps the device that "auto" meant. That also settles the precision of later loads."""
        self._settings = replace(self._settings, device=plan.device)

    def configure(self, settings: RunSettings) -> None:
        """Sets how later engines run. Any change takes the loaded one off its device."""
        with self.turn():
            if settings == self._asked:
                return
            self.offload()
            if _decisive(settings) != _decisive(self._asked):
                self._loader = None
            self._asked = settings
            self._settings = settings

    @property
    def is_on_device(self) -> bool:
        has_layers = self._loader is not None and bool(self._loader.retained.layers)
        return self.loaded is not None or has_layers

    def offload(self) -> None:
        """Gives back the device's memory. What main memory holds for streaming stays."""
        with self.turn():
            if self.is_on_device:
                self.loaded = None
                self._own_loader().retained.layers = []
                _release_memory()

    def unload(self) -> None:
        """Gives back main memory too."""
        with self.turn():
            if self._loader is not None:
                self.loaded = None
                self._loader = None
                _release_memory()


def _release_memory() -> None:
    from flux2_te.engine.release import release_memory

    release_memory()
