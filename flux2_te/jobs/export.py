"""Prompts to another program's caches, encoding only what is missing or stale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from flux2_te.config.options import DEFAULT_MODEL, check_choice
from flux2_te.config.recipe_choice import padded_on
from flux2_te.config.recipes import RECIPES, InTool
from flux2_te.config.run_settings import DTYPE_BYTES
from flux2_te.config.shapes import PUBLISHED
from flux2_te.errors import Flux2TEError, log, warn
from flux2_te.jobs.cache import Cache, by_name
from flux2_te.jobs.earlier_precision import keeping, other_settings
from flux2_te.jobs.preflight import Job, Preflight
from flux2_te.jobs.run import FILE_OVERHEAD, running
from flux2_te.jobs.writer import Destination, Task, settings_of
from flux2_te.outputs.checksums import Findings
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.ledger import write_noted
from flux2_te.prompts.prompt import Prompt
from flux2_te.spec import ServedSpec, Spec, resolve
from flux2_te.tools.tool import Tool

_COPIES = 16  # files from one encoding of a text; more would keep one writer thread busy alone


@dataclass(frozen=True)
class Export:
    tool: Tool
    caches: Mapping[Path, Sequence[Prompt]]
    arch: str | None
    arch_from: str = "--arch"
    length: int | None = None  # the most rows, where a trainer's config sets them


def _model_in_tool(spec: Spec, export: Export) -> InTool:
    """How the tool names this model. FLUX.2's three are told apart by their shapes, or --arch."""
    published = spec.config.published
    name = spec.checkpoint.name
    tool = export.tool
    if not spec.recipe.is_flux2 or export.arch not in (None, *PUBLISHED):
        if export.arch not in (None, spec.recipe.name):
            raise Flux2TEError(
                f"{export.arch_from} {export.arch}: the recipe is {spec.recipe.name}"
            )
        if spec.recipe.name not in tool.models:
            raise Flux2TEError(f"{tool.name}'s files for {spec.recipe.name} are not implemented")
        return tool.models[spec.recipe.name]
    if published and export.arch not in (None, published):
        raise Flux2TEError(f"{export.arch_from} {export.arch}: {name} has the shape of {published}")
    if tool.needs_arch and not (published or export.arch):
        raise Flux2TEError(f"{name} has the shape of no FLUX.2 encoder; name one with --arch")
    return tool.models[published or export.arch or DEFAULT_MODEL]


def _with_tools_dev(spec: Spec, tool: Tool) -> Spec:
    """Gives dev the tool's system message, unless a flag says otherwise."""
    if spec.recipe.family != "mistral":
        return spec
    if tool.dev_weights and tool.dev_weights.partition("/")[2] not in spec.checkpoint.name:
        warn(
            f"for dev, {tool.name} itself loads {tool.dev_weights}, whose weights are not those "
            "of FLUX.2 [dev]'s own encoder. To match what it encodes itself, pass that as --model"
        )
    theirs = padded_on(spec.recipe.pad_side, RECIPES[tool.dev_recipe])
    if spec.options.recipe or spec.recipe.name == theirs.name:
        return spec
    if isinstance(spec, ServedSpec):
        raise Flux2TEError(f"{tool.name} needs a service with --recipe {tool.dev_recipe}")
    return spec.variant(spec.length, replace(theirs, taps=spec.taps))


def _store(
    tool: Tool,
    model: InTool,
    roots: list[str],
    _: Path,
    task: Task,
    contents: Contents,
    data: memoryview,
) -> None:
    """Writes a task's files. Each name is a whole path, under the first of `roots` that fits."""
    parts = tool.serialize(contents, data, model)
    for path, inputs in zip(task.names, task.inputs, strict=True):
        root = next(root for root in roots if path.startswith(root))
        write_noted(Path(root), tool.name, path.removeprefix(root), parts, task.key, inputs)


def _prefix(cache: Cache) -> str:
    return cache.root.absolute().as_posix() + "/"


def _tasks(caches: list[Cache], tokens: Mapping[str, int]) -> list[Task]:
    sharing: dict[tuple[str, str], list[tuple[str, list[str]]]] = {}
    for cache in caches:
        prefix = _prefix(cache)
        for name in cache.todo:
            files = sharing.setdefault((cache.prompts[name].text, cache.keys[name]), [])
            files.append((prefix + name, cache.ledger.noted(cache.inputs_of(name))))
    return [
        Task(text, tokens[text], [name for name, _ in some], key, [inputs for _, inputs in some])
        for (text, key), files in sharing.items()
        for some in (files[first : first + _COPIES] for first in range(0, len(files), _COPIES))
    ]


def _bytes_to_do(spec: Spec, tool: Tool, cache: Cache, tokens: Mapping[str, int]) -> int:
    counts = [tokens[cache.prompts[name].text] for name in cache.todo]
    rows = len(counts) * spec.length if tool.pads else sum(spec.row_counts(counts))
    row_bytes = spec.width * DTYPE_BYTES[str(spec.options.dtype)] + 8  # with its mask
    return rows * row_bytes + len(cache.todo) * FILE_OVERHEAD


def _in_the_caches_precision(
    job: Job, spec: Spec, caches: list[Cache], settings: dict[str, Any]
) -> Spec:
    """Under `auto`, new files get the precision that most of the earlier ones have."""
    others = other_settings(job, settings)
    if not others or isinstance(spec, ServedSpec):
        return spec

    def files_made_with(some: dict[str, Any]) -> int:
        return sum(cache.sample_made_with(some) for cache in caches)

    usual = max([settings, *others], key=files_made_with)
    return spec if usual is settings else keeping(spec, usual)


def encode_export(job: Job, export: Export) -> None:
    tool = export.tool
    dtype = job.options.dtype or "bf16"
    check_choice(f"--dtype for {tool.name}", dtype, tool.dtypes)
    if job.workers and job.workers.address and len(export.caches) > 1:
        raise Flux2TEError(
            "--ray-address takes one cache folder at a time, and this job has several"
        )
    implied = None if export.arch in PUBLISHED else export.arch
    spec = resolve(replace(job.options, dtype=dtype), implied_recipe=implied)
    model = _model_in_tool(spec, export)
    if export.length and job.options.max_length not in (None, export.length):
        raise Flux2TEError(
            f"--max-length contradicts --trainer-config, which needs {export.length}"
        )
    if not job.options.max_length:
        spec = spec.variant(export.length or model.length or spec.length, spec.recipe)
    placed = {root: by_name(tool.place(some, model)) for root, some in export.caches.items()}
    with running(job, spec, *placed) as (spec, executor):
        caches = [
            Cache(tool, model, root, placed[root], {prompt.source for prompt in prompts})
            for root, prompts in export.caches.items()
        ]
        digests = {k: v for cache in caches for k, v in cache.ledger.weights.items()}
        spec = _with_tools_dev(spec, tool)
        spec = _in_the_caches_precision(job, spec, caches, settings_of(spec, digests))
        settings = settings_of(spec, digests)
        also_right = other_settings(job, settings)
        findings = Findings()
        for cache in caches:
            cache.ledger.weights = digests
            cache.settle(settings, also_right, job.overwrite, job.check, findings)
        findings.report()

        prompts = [prompt for cache in caches for prompt in cache.prompts.values()]
        distinct = list(dict.fromkeys(prompt.text for prompt in prompts))
        tokens = dict(zip(distinct, spec.tokenize.count(distinct), strict=True))
        count = sum(len(cache.todo) for cache in caches)
        needs = {}
        obsolete = list[Path]()
        prunable = list[Path]()
        for cache in caches:
            freed = cache.size(cache.stale) + cache.size(_obsolete(tool, cache))
            needs[cache.root] = max(_bytes_to_do(spec, tool, cache, tokens) - freed, 0)
            obsolete += [cache.root / name for name in _obsolete(tool, cache)]
            prunable += [cache.root / name for name in _prunable(job, tool, cache)]
        counts = [tokens[prompt.text] for prompt in prompts]
        job = replace(job, prompts=prompts)
        preflight = Preflight(job, spec.tokenize, counts, count, needs, prunable, obsolete)
        if not preflight.approve():
            return

        def begin() -> None:
            for cache in caches:
                pruned = _prunable(job, tool, cache) if job.prune else []
                cache.begin([*_obsolete(tool, cache), *pruned])
            if obsolete:
                log.info(
                    f"deleted the files of captions that have left the input ({len(obsolete):,}), "
                    f"such as {obsolete[0]}, since {tool.name} would go on training with them"
                )

        tasks = _tasks(caches, tokens)
        if tasks:
            roots = sorted(map(_prefix, caches), key=len, reverse=True)
            to = Destination(caches[0].root, partial(_store, tool, model, roots), settings, digests)
            executor.encode(spec, to, tasks, begin)
            for cache in caches:
                cache.ledger.gather()
        else:
            begin()
    log.info(f"{len(prompts):,} files: {count:,} written, {len(prompts) - count:,} already there")
    theirs = sum(len(cache.theirs) for cache in caches)
    if theirs:
        log.info(f"{tool.name} wrote {theirs:,} of those itself; --overwrite replaces them")
    if prunable and job.prune:
        log.info(f"deleted {len(prunable):,} files of earlier jobs")
    elif prunable:
        log.info(
            f"files of captions that have left the input are still there ({len(prunable):,}), "
            f"such as {prunable[0]}; --prune deletes them"
        )
    if not (job.prune and job.overwrite):
        _tell_of_others(tool, caches)


def _obsolete(tool: Tool, cache: Cache) -> list[str]:
    """The files that a job always deletes, since the tool would go on using them."""
    return cache.dropped if tool.keeps_using_files else []


def _prunable(job: Job, tool: Tool, cache: Cache) -> list[str]:
    """The files that --prune deletes besides."""
    names = []
    if not tool.keeps_using_files:
        names += cache.dropped
    if job.prune and job.overwrite:
        names += cache.others
    return names


def _tell_of_others(tool: Tool, caches: list[Cache]) -> None:
    others = [(cache, name) for cache in caches for name in cache.others]
    used = []
    if tool.keeps_using_files:
        used = [cache.root / name for cache, name in others if cache.is_this_models(name)]
    if used:
        warn(
            f"the cache also holds files that are not from this input ({len(used):,}), such as "
            f"{used[0]}. They are left as they are, and {tool.name} trains on them too"
        )
    elif others:
        log.info(f"{len(others):,} files of other inputs or models are left as they are")
