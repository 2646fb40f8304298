"""Prompts to another program's caches, encoding only what is missing or stale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from flux2_te.config.options import DTYPE_BYTES, check_choice
from flux2_te.config.recipe_choice import padded_on
from flux2_te.config.recipes import RECIPES
from flux2_te.errors import Flux2TEError, log, warn
from flux2_te.exports.ai_toolkit import AI_TOOLKIT
from flux2_te.exports.comfyui import COMFYUI
from flux2_te.exports.musubi import MUSUBI
from flux2_te.exports.simpletuner import SIMPLETUNER
from flux2_te.exports.tool import Tool
from flux2_te.jobs.cache import Cache, by_name
from flux2_te.jobs.run import FILE_OVERHEAD, running
from flux2_te.jobs.survey import Job, Survey
from flux2_te.jobs.writer import Destination, Task, settings_of
from flux2_te.outputs.checksums import Findings
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.journal import write_noted
from flux2_te.prompts.prompt import Prompt
from flux2_te.spec import Spec, resolve

TOOLS = {tool.name: tool for tool in (MUSUBI, AI_TOOLKIT, SIMPLETUNER, COMFYUI)}
_COPIES = 16  # files from one encoding of a text; more would keep one writer thread busy alone


@dataclass(frozen=True)
class Export:
    tool: Tool
    caches: Mapping[Path, Sequence[Prompt]]
    arch: str | None
    arch_from: str = "--arch"


def _architecture(spec: Spec, export: Export) -> str:
    published, name, tool = spec.config.published, spec.checkpoint.name, export.tool
    if spec.recipe.trunk or export.arch in tool.others:
        if export.arch not in (None, spec.recipe.name):
            raise Flux2TEError(
                f"{export.arch_from} {export.arch}: the recipe is {spec.recipe.name}"
            )
        if spec.recipe.name not in tool.others:
            raise Flux2TEError(f"{tool.name}'s files for {spec.recipe.name} are not implemented")
        return spec.recipe.name
    if published and export.arch not in (None, published):
        raise Flux2TEError(f"{export.arch_from} {export.arch}: {name} has the shape of {published}")
    if export.tool.needs_arch and not (published or export.arch):
        raise Flux2TEError(f"{name} has the shape of no FLUX.2 encoder; name one with --arch")
    return published or export.arch or ""


def _with_tools_dev(spec: Spec, tool: Tool, caches: list[Cache], digests: dict[str, str]) -> Spec:
    """Its own template, unless another was asked for or the cache was made with dev's."""
    if spec.recipe.preset != "dev":
        return spec
    if tool.dev_weights and tool.dev_weights.partition("/")[2] not in spec.checkpoint.name:
        warn(
            f"for dev, {tool.name} itself loads {tool.dev_weights}, whose weights are not those "
            "of FLUX.2 [dev]'s own encoder. To match what it encodes itself, pass that as --model"
        )
    theirs = padded_on(spec.recipe.pad_side, RECIPES[tool.dev_recipe])
    if spec.options.recipe or spec.recipe.name == theirs.name:
        return spec
    if any(cache.holds_any(settings_of(spec, digests)) for cache in caches):
        warn(
            f"this cache keeps diffusers' system message, which is not quite {tool.name}'s; "
            f"--recipe {tool.dev_recipe} encodes it again with that one"
        )
        return spec
    if spec.service:
        raise Flux2TEError(f"{tool.name} needs a service with --recipe {tool.dev_recipe}")
    return spec.variant(spec.length, replace(theirs, taps=spec.taps))


def _store(
    tool: Tool,
    arch: str,
    roots: list[str],
    _: Path,
    task: Task,
    contents: Contents,
    data: memoryview,
) -> None:
    """Each name is a whole path, and belongs to the first of `roots` that it begins with."""
    parts = tool.serialize(contents, data, arch)
    for path, source in zip(task.names, task.sources, strict=True):
        root = next(root for root in roots if path.startswith(root))
        write_noted(Path(root), tool.name, path.removeprefix(root), task.key, source, parts)


def _prefix(cache: Cache) -> str:
    return cache.root.absolute().as_posix() + "/"


def _tasks(caches: list[Cache], tokens: Mapping[str, int]) -> list[Task]:
    sharing: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for cache in caches:
        prefix = _prefix(cache)
        for name in cache.todo:
            files = sharing.setdefault((cache.prompts[name].text, cache.keys[name]), [])
            files.append((prefix + name, cache.source(name)))
    return [
        Task(text, tokens[text], [name for name, _ in some], key, [source for _, source in some])
        for (text, key), files in sharing.items()
        for some in (files[first : first + _COPIES] for first in range(0, len(files), _COPIES))
    ]


def _bytes_to_do(spec: Spec, tool: Tool, cache: Cache, tokens: Mapping[str, int]) -> int:
    counts = [tokens[cache.prompts[name].text] for name in cache.todo]
    rows = len(counts) * spec.length if tool.pads else sum(spec.row_counts(counts))
    row_bytes = spec.width * DTYPE_BYTES[str(spec.options.dtype)] + 8  # with its mask
    return rows * row_bytes + len(cache.todo) * FILE_OVERHEAD


def encode_export(job: Job, export: Export) -> None:
    tool, dtype = export.tool, job.options.dtype or "bf16"
    check_choice(f"--dtype for {tool.name}", dtype, tool.dtypes)
    if job.workers and job.workers.address and len(export.caches) > 1:
        raise Flux2TEError(
            "--ray-address takes one cache folder at a time, and this job has several"
        )
    recipe = job.options.recipe or (export.arch if export.arch in tool.others else None)
    spec = resolve(replace(job.options, dtype=dtype, recipe=recipe))
    arch = _architecture(spec, export)
    if arch in tool.others and not job.options.max_length:
        spec = spec.variant(tool.others[arch], spec.recipe)
    placed = {root: by_name(tool.place(list(some), arch)) for root, some in export.caches.items()}
    with running(job, spec, *placed) as (spec, executor):
        caches = [Cache(tool, root, prompts) for root, prompts in placed.items()]
        digests = {k: v for cache in caches for k, v in cache.journal.weights.items()}
        spec = _with_tools_dev(spec, tool, caches, digests)
        settings, findings = settings_of(spec, digests), Findings() if job.check else None
        for cache in caches:
            cache.journal.weights = digests
            cache.settle(settings, job.overwrite, findings)
        if findings:
            findings.report()

        prompts = [prompt for cache in caches for prompt in cache.prompts.values()]
        distinct = list(dict.fromkeys(prompt.text for prompt in prompts))
        tokens = dict(zip(distinct, spec.tokenize.count(distinct), strict=True))
        count = sum(len(cache.todo) for cache in caches)
        needs = {
            c.root: max(_bytes_to_do(spec, tool, c, tokens) - c.size(c.stale), 0) for c in caches
        }
        unlisted = [cache.root / name for cache in caches for name in cache.unlisted]
        counts = [tokens[prompt.text] for prompt in prompts]
        survey = Survey(
            replace(job, prompts=prompts), spec.tokenize.limit, counts, count, needs, unlisted
        )
        if not survey.approve():
            return

        def begin() -> None:
            for cache in caches:
                cache.begin(job.prune)

        if tasks := _tasks(caches, tokens):
            store = partial(_store, tool, arch, sorted(map(_prefix, caches), key=len, reverse=True))
            executor.encode(
                spec, Destination(caches[0].root, store, settings, digests), tasks, begin
            )
            for cache in caches:
                cache.journal.gather()
        else:
            begin()
    log.info(f"{len(prompts):,} files: {count:,} written, {len(prompts) - count:,} already there")
    if unlisted and job.prune:
        log.info(f"deleted {len(unlisted):,} files of earlier jobs")
    elif unlisted:
        harm = f" {tool.name} goes on training with them;" * tool.keeps_using_files
        warn(
            f"files of earlier jobs are not listed by this one ({len(unlisted):,}), such as "
            f"{unlisted[0]}.{harm} --prune deletes them"
        )
