"""From `encode`'s flags to its prompts, and to the caches that they go into."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.jobs.export import Export
from flux2_te.jobs.preflight import Job
from flux2_te.prompts.prompt import ARGUMENT, Prompt, from_source
from flux2_te.prompts.read import read_prompts, read_several
from flux2_te.prompts.reading import Reading
from flux2_te.spec import recipe_name
from flux2_te.tokenizer.tokens import check_prompt
from flux2_te.tools.known import read_trainer_config
from flux2_te.tools.tool import Tool


@dataclass(frozen=True)
class Inputs:
    prompt: str | None
    files: Sequence[str]
    reading: Reading
    trigger: str | None

    @property
    def are_folders(self) -> bool:
        return bool(self.files) and all(map(os.path.isdir, self.files))

    def _read_one(self, file: str, tool: Tool | None) -> list[Prompt]:
        if tool and tool.read_folder and os.path.isdir(file):  # noqa: PTH112 (Path("") is one)
            what = f"{file}, whose captions are read as {tool.name} reads them"
            self.reading.refuse_all_but("caption_ext", what=what)
            prompts = tool.read_folder(Path(file), self.reading.ending, self.trigger)
        else:
            prompts = read_prompts(file, self.reading)
        is_pipe = file == "-" or not (Path(file).is_file() or Path(file).is_dir())
        return from_source(prompts, "" if is_pipe else str(Path(file).resolve()))

    def read(self, tool: Tool | None) -> list[Prompt]:
        if (self.prompt is None) != bool(self.files):
            raise Flux2TEError("give either one PROMPT or --file, or else --trainer-config")
        if self.prompt is None:
            return read_several(self.files, lambda file: self._read_one(file, tool))
        self.reading.refuse_all_but(what="a PROMPT; it needs --file")
        check_prompt(self.prompt, ARGUMENT)
        return [Prompt("0", self.prompt, ARGUMENT)]

    def export(self, tool: Tool, output: str | None, arch: str | None) -> Export:
        if not tool.beside_images:
            return Export(tool, {Path(output or ""): [*self.read(tool), *tool.extra_prompts]}, arch)
        if self.prompt is not None or (output and self.files[1:]):
            raise Flux2TEError(f"{tool.name}'s files go beside the images: give only their folders")
        roots = [Path(file).resolve() for file in self.files]
        if any(
            a.is_relative_to(b) or b.is_relative_to(a)
            for n, a in enumerate(roots)
            for b in roots[:n]
        ):
            raise Flux2TEError("one --file is inside another, whose subfolders are read too")
        return Export(tool, {Path(output or f): self._read_one(f, tool) for f in self.files}, arch)

    def from_trainer_config(
        self, config: Path, job: Job, output: str | None, arch: str | None
    ) -> tuple[Job, Export]:
        """The job with the model that the config names, and the caches that it asks for."""
        if self.prompt is not None:
            raise Flux2TEError("give either one PROMPT or --trainer-config")
        what = "--trainer-config, whose captions are read as the trainer reads them"
        self.reading.refuse_all_but("caption_ext", what=what)
        tool, setup = read_trainer_config(
            config, output, cache(lambda: arch or recipe_name(job.options))
        )
        ending = self.reading.caption_ext
        setup.check_flags(tool.name, job.format, arch, self.files, output, ending, self.trigger)
        job = replace(job, options=setup.options(job.options, arch))
        model = setup.model
        arch_from = f"{config} trains" if model.arch else "--arch"
        return job, Export(tool, setup.caches, model.arch or arch, arch_from, model.length)
