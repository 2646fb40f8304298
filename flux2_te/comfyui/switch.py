"""The switch in ComfyUI's Settings, with which Load CLIP itself gives our CLIP."""

import json
import sys
from collections.abc import Callable
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

from flux2_te.comfyui import host
from flux2_te.config.options import PRECISIONS, check_choice
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.errors import Flux2TEError, log

# The settings' ids in `web/flux2-te.js`, and their defaults.
_DEFAULTS = {"flux2-te.Enabled": False, "flux2-te.Precision": "auto", "flux2-te.GpuMemory": "none"}
_INPUTS = {"clip_name", "type", "device"}  # of Load CLIP


def _chosen() -> dict[str, Any] | None:
    """Returns the settings that ComfyUI has saved for its default user, if the switch is on."""
    import folder_paths

    path = Path(folder_paths.get_user_directory(), "default", "comfy.settings.json")
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError):  # ComfyUI too then goes by the defaults
        return None
    chosen = {name: saved.get(name, default) for name, default in _DEFAULTS.items()}
    return chosen if chosen["flux2-te.Enabled"] is True else None


def _run_settings(chosen: dict[str, Any]) -> RunSettings:
    precision = chosen["flux2-te.Precision"]
    check_choice("flux2-te's precision in Settings", precision, PRECISIONS)
    memory = GpuMemory.parse(chosen["flux2-te.GpuMemory"], "flux2-te's GPU memory in Settings")
    return RunSettings(precision=precision, batch_size=1, gpu_memory=memory)


def _our_clip(inputs: dict[str, Any], chosen: dict[str, Any]) -> Any:
    """Returns None for a file that is no encoder of ours, which Load CLIP then opens or refuses."""
    from flux2_te.checkpoint.opening import open_without_warnings
    from flux2_te.comfyui.loading import NodeInputs, from_checkpoint

    try:
        path = host.weight_path(inputs["clip_name"])
        checkpoint = open_without_warnings(path)
    except Flux2TEError:
        return None
    node_inputs = NodeInputs(inputs["type"], inputs["device"], _run_settings(chosen))
    return from_checkpoint(path, checkpoint, node_inputs)


def _switched(load_clip: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load_clip)
    def switched(node: object, *values: Any, **named: Any) -> Any:
        chosen = _chosen()
        if chosen is not None:
            bound = signature(load_clip).bind(node, *values, **named)
            bound.apply_defaults()
            _, *inputs = bound.arguments.items()
            clip = _our_clip(dict(inputs), chosen)
            if clip is not None:
                return (clip,)
        return load_clip(node, *values, **named)

    switched.is_flux2_tes = True  # type: ignore[attr-defined]
    return switched


def _is_changed(earlier: Callable[..., object] | None) -> Any:
    """ComfyUI keeps a loader's output until this changes, so a new setting loads the file anew."""

    def is_changed(_: type, **inputs: object) -> object:
        ours = repr(_chosen())
        return ours if earlier is None else [earlier(**inputs), ours]

    return classmethod(is_changed)


def install() -> None:
    """Adds our script to ComfyUI's page, and the switch to Load CLIP, if ComfyUI is running."""
    nodes = sys.modules.get("nodes")
    loader = getattr(nodes, "NODE_CLASS_MAPPINGS", {}).get("CLIPLoader")
    if nodes is None or loader is None:
        return
    nodes.EXTENSION_WEB_DIRS["flux2-te"] = str(Path(__file__).with_name("web"))
    load_clip = getattr(loader, "load_clip", None)
    if load_clip is None or set(list(signature(load_clip).parameters)[1:]) != _INPUTS:
        log.warning("flux2-te: Load CLIP has changed, so the switch does nothing. Use our node")
    elif not hasattr(load_clip, "is_flux2_tes"):
        loader.load_clip = _switched(load_clip)
        loader.IS_CHANGED = _is_changed(getattr(loader, "IS_CHANGED", None))
