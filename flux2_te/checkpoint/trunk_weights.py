"""A trunk's stored tensors, which are all that the engine knows of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from flux2_te.checkpoint.mapping import mapped_type
from flux2_te.checkpoint.quant.base import all_have_kernels, packed_sizes, sixteen_bit_type
from flux2_te.checkpoint.quant.comfy_int8 import all_run_as_stored
from flux2_te.checkpoint.tensor_names import EMBEDDING, layer_of
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.run_settings import RunSettings
from flux2_te.config.shapes import Config
from flux2_te.config.workload import Workload
from flux2_te.planning.hardware import Machine
from flux2_te.planning.needs import Files
from flux2_te.planning.plan import Plan, make_plan


@dataclass(frozen=True)
class TrunkWeights:
    name: str  # for messages
    config: Config
    tensors: Mapping[str, Stored]  # the embedding table, the first layers, and any final norm
    head: Stored | None = None  # for generating text. A tied one is the embedding table itself.

    @property
    def has_own_head(self) -> bool:
        return self.head is not None and self.head is not self.tensors[EMBEDDING]

    def first_layers(self, depth: int) -> "TrunkWeights":
        tensors = {}
        for name, stored in self.tensors.items():
            layer = layer_of(name)
            if layer is None or layer < depth:
                tensors[name] = stored
        return replace(self, tensors=tensors)

    def plan(self, settings: RunSettings, machine: Machine, workload: Workload) -> Plan:
        tensors = self.first_layers(workload.depth).tensors
        files = Files(
            packed_sizes=partial(packed_sizes, tensors),
            have_kernels=all_have_kernels(tensors),
            are_sixteen_bits=bool(sixteen_bit_type(tensors)),
            are_int8=bool(tensors) and all_run_as_stored(tensors),
            mapped_type=mapped_type(tensors),
            have_own_head=self.has_own_head,
        )
        return make_plan(settings, machine, self.config, workload, files)
