"""Describes a model, or a file of embeddings, as plain data."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from flux2_te.checkpoint.containers.folder import FolderCheckpoint
from flux2_te.checkpoint.hub import Hub
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.checkpoint.trunk_weights import TrunkWeights
from flux2_te.client.service import Service
from flux2_te.commands.describe_store import cut_in
from flux2_te.config.options import Options, parse_layers
from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.outputs.stored import StoredEmbeddings
from flux2_te.planning.advice import int8_advice, ways_to_be_faster
from flux2_te.planning.needs import layer_bytes
from flux2_te.spec import needed_tensors, settle_recipe

_UNSHOWN = ("windows", "frequencies")  # of a config


def describe_service(url: str) -> dict[str, Any]:
    service = Service(url)
    return {
        "kind": "service",
        "model": service.name,
        "published_shape": service.config.published,
        "recipe": service.recipe.name,
        "layers": list(service.taps),
        "max_length": service.length,
        "precision": service.precision,
    }


def describe_model(options: Options) -> dict[str, Any]:
    """Describes a model from its headers. Of a hub repository only the config is fetched."""
    with naming_read_errors():
        checkpoint = open_checkpoint(options.model_name)
        recipe = settle_recipe(options, checkpoint)
        taps = recipe.taps
        remote = isinstance(checkpoint, FolderCheckpoint) and isinstance(checkpoint.source, Hub)
        named = {} if remote else needed_tensors(checkpoint, recipe)
    config = checkpoint.config
    tensors = named.values()
    about = {
        "kind": "model",
        "model": checkpoint.name,
        "published_shape": config.published,
        "config": {key: value for key, value in asdict(config).items() if key not in _UNSHOWN},
        "recipe": recipe.name,
        "layers": list(taps),
        "max_length": options.length_for(recipe),
        "layers_needed": max(taps),
        "matrices": None if remote else dict(Counter(t.kind for t in tensors if len(t.shape) == 2)),
        "stored_bytes_needed": None if remote else sum(tensor.size for tensor in tensors),
    }
    from flux2_te.planning.machine import probe

    weights = TrunkWeights(checkpoint.name, config, named)
    settings = options.run_settings()
    workload = recipe.workload(options.length_for(recipe))
    try:
        machine = probe(options.device)
        plan = weights.plan(settings, machine, workload)
    except Flux2TEError as error:
        return {**about, "cannot_run": str(error)}
    choices = {name: getattr(plan, name) for name in plan.reasons if name != "weights"}
    choices["weights"] = "streamed" if plan.streamed_layers else "resident"
    if plan.packed:
        choices["weights"] += ", packed"
    ways = ways_to_be_faster(plan, machine)
    if plan.precision != "int8":
        with suppress(Flux2TEError):  # this machine cannot run it
            in_int8 = weights.plan(replace(settings, precision="int8"), machine, workload)
            ways += filter(None, [int8_advice(plan, in_int8, machine)])
    return {
        **about,
        "loaded_bytes_needed": max(taps) * layer_bytes(config, plan.precision),
        "plan": {name: {"choice": choices[name], "why": why} for name, why in plan.reasons.items()},
        "to_be_faster": "; ".join(ways) or None,
    }


def describe_embeddings(stored: StoredEmbeddings) -> dict[str, Any]:
    """Describes a file, with its first prompt's row norms. With no metadata it has three taps."""
    about = dict(stored.metadata)
    about.pop("prompts", None)
    about.pop("token_counts", None)
    counts = {"row_counts": json.loads(about.pop("row_counts"))} if "row_counts" in about else {}
    taps = parse_layers(about.pop("layers", None))
    names = [f"tap {tap}" for tap in taps] if taps else [f"third {n}" for n in (1, 2, 3)]
    if stored.shape[2] % len(names):
        names = ["all"]
    norms = stored.rows([0])[0].float().unflatten(1, (len(names), -1)).norm(dim=2).T
    return {
        "kind": "embeddings",
        "shape": list(stored.shape),
        "dtype": stored.dtype,
        "layers": taps and list(taps),
        **about,
        **counts,
        "cut": cut_in(stored),
        "prompts": stored.prompts,
        "row_norms": [
            {"name": name, "norms": [n if 0 <= n < float("inf") else None for n in some.tolist()]}
            for name, some in zip(names, norms, strict=True)
        ],
    }
