"""A call of `from_pretrained`, and what its arguments ask for."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from flux2_te.errors import log
from flux2_te.hosts.transformers.real_loading import real_loading
from flux2_te.hosts.trunk.prompt import Unsupported

FOR_THE_HUB = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
PLACING = ("device_map", "max_memory", "offload_folder", "offload_state_dict")
QUANTIZING = ("quantization_config", "load_in_4bit", "load_in_8bit")
DTYPE = ("dtype", "torch_dtype")
# These say how to load the model or to save memory, and not what it computes.
HARMLESS = {
    *(*FOR_THE_HUB, *PLACING, *QUANTIZING, *DTYPE),
    *("config", "attn_implementation", "name_or_path", "low_cpu_mem_usage", "weights_only"),
    *("trust_remote_code", "_from_auto", "_from_pipeline", "_commit_hash"),
}
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass
class Request:
    model_class: Any  # None for TextEncoder's own, which follows the config
    name: str
    arguments: Mapping[str, Any]
    served_class: Any  # which the model becomes if we can serve it

    def given(self, *names: str) -> dict[str, Any]:
        """Returns those of these arguments that are set to something."""
        return {name: self.arguments[name] for name in names if self.arguments.get(name)}

    def without(self, *names: str, **others: Any) -> "Request":
        kept = {name: value for name, value in self.arguments.items() if name not in names}
        return replace(self, arguments=kept | others)

    def load_theirs(self) -> Any:
        with real_loading():
            return self.model_class.from_pretrained(self.name, **self.arguments)

    def find(self, *names: str) -> Path | None:
        """Finds or downloads one of the model's files, as transformers would."""
        causes = ("missing_entries", "gated_repo", "connection_errors")
        quiet = {f"_raise_exceptions_for_{cause}": False for cause in causes}
        for name in (name for name in names if "/" not in name):  # `subfolder` settles the folder
            path = cached_file(self.name, name, **self.given(*FOR_THE_HUB), **quiet)
            if path:
                return Path(path)
        return None

    def find_unusual(self, name: str) -> Path | None:
        return self.find(name)

    def config(self) -> tuple[Any, dict[str, Any]]:
        """Returns the config with the arguments' changes, and the unusual arguments left over."""
        config = self.arguments.get("config")
        others = {name: value for name, value in self.arguments.items() if name not in HARMLESS}
        if isinstance(config, transformers.PretrainedConfig):
            return copy.deepcopy(config), others
        reader = self.model_class.config_class if self.model_class else transformers.AutoConfig
        config, unused = reader.from_pretrained(
            config or self.name, return_unused_kwargs=True, **self.given(*FOR_THE_HUB), **others
        )
        return config, {name: value for name, value in others.items() if name in unused}

    def with_saved_theta(self) -> "Request":
        """Gives transformers 4 the rope theta of a config that 5 saved, which it overlooks."""
        if not transformers.__version__.startswith("4.") or "rope_theta" in self.arguments:
            return self
        config, unused = self.config()
        text = config.get_text_config()
        saved = (getattr(text, "rope_parameters", None) or {}).get("rope_theta")
        if saved is None or saved == getattr(text, "rope_theta", saved):
            return self
        log.info("transformers 4 overlooks the rope theta of %s, so it is given that", self.name)
        text.rope_theta = saved
        now_in_config = self.arguments.keys() - HARMLESS - unused.keys()
        return self.without(*now_in_config, config=config)

    def dtype(self, config: Any, stored: torch.dtype) -> torch.dtype:
        """Returns the dtype that transformers would give the parameters."""
        is_old = transformers.__version__.startswith("4.")
        usual = torch.get_default_dtype() if is_old else "auto"
        dtype = next(iter(self.given(*DTYPE).values()), usual)
        if dtype == "auto":
            dtype = config.dtype or stored
        if isinstance(dtype, str):
            dtype = getattr(torch, dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise Unsupported("its dtype is not one of torch's")
        return dtype

    def device(self, config: Any) -> torch.device:
        """Returns the one device that transformers would put the model on."""
        device_map = self.arguments.get("device_map")
        if isinstance(device_map, dict):
            if len(set(device_map.values())) != 1 or "disk" in device_map.values():
                raise Unsupported("its device_map has several devices")
            return torch.device(next(iter(device_map.values())))
        if device_map in _AUTOMATIC_MAPS or (device_map is None and self._has_bitsandbytes(config)):
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return torch.get_default_device() if device_map is None else torch.device(device_map)

    def _has_bitsandbytes(self, config: Any) -> bool:
        """Whether bitsandbytes is to hold the weights, which it puts on a card unasked."""
        stored = getattr(config, "quantization_config", None)
        asked = stored or self.arguments.get("quantization_config") or {}
        fields = asked if isinstance(asked, Mapping) else vars(asked)
        is_named = fields.get("quant_method") == "bitsandbytes"
        return is_named or bool(self.given("load_in_4bit", "load_in_8bit"))
