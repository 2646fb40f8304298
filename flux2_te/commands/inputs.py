"""From `encode`'s flags to its prompts, and to the caches that they go into."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from flux2_te.config.options import Options
from flux2_te.errors import Flux2TEError
from flux2_te.exports.ai_toolkit import AI_TOOLKIT
from flux2_te.exports.tool import Tool
from flux2_te.jobs.export import Export
from flux2_te.prompts.prompt import ARGUMENT, Prompt, from_source
from flux2_te.prompts.read import read_prompts, read_several
from flux2_te.prompts.text import caption_ending
from flux2_te.spec import recipe_name
from flux2_te.tokenizer.tokens import check_prompt
from flux2_te.trainers.read import read_trainer_config


@dataclass(frozen=True)
class Inputs:
    prompt: str | None
    files: Sequence[str]
    column: str | None
    id_column: str | None
    encoding: str
    caption_ext: str | None
    trigger: str | None

    @property
    def are_folders(self) -> bool:
        return bool(self.files) and all(map(os.path.isdir, self.files))

    def _refuse_table_flags(self, why: str) -> None:
        encoding = None if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
        flags = {"--column": self.column, "--id-column": self.id_column, "--encoding": encoding}
        for flag in (flag for flag, value in flags.items() if value is not None):
            raise Flux2TEError(f"{flag} contradicts {why}")

    def _read_one(self, file: str, tool: Tool | None) -> list[Prompt]:
        if tool and tool.read_folder and os.path.isdir(file):  # noqa: PTH112 (Path("") is one)
            ending = caption_ending(self.caption_ext) or ".txt"
            prompts = tool.read_folder(Path(file), ending, self.trigger)
        else:
            prompts = read_prompts(
                file, self.column, self.id_column, self.encoding, self.caption_ext
            )
        return from_source(prompts, "stdin" if file == "-" else str(Path(file).resolve()))

    def read(self, tool: Tool | None) -> list[Prompt]:
        if (self.prompt is None) != bool(self.files):
            raise Flux2TEError("give either one PROMPT or --file, or else --trainer-config")
        if self.prompt is None:
            return read_several(self.files, lambda file: self._read_one(file, tool))
        if self.caption_ext is not None:
            raise Flux2TEError("--caption-ext needs --file")
        check_prompt(self.prompt, ARGUMENT)
        return [Prompt("0", self.prompt, ARGUMENT, f"the prompt {self.prompt[:200]!r}")]

    def export(self, tool: Tool, output: str | None, arch: str | None) -> Export:
        if tool is not AI_TOOLKIT:
            return Export(tool, {Path(output or ""): self.read(tool)}, arch)
        if self.prompt is not None or (output and self.files[1:]):
            raise Flux2TEError("ai-toolkit's files go beside the images: give only their folders")
        roots = [Path(file).resolve() for file in self.files]
        if any(
            a.is_relative_to(b) or b.is_relative_to(a)
            for n, a in enumerate(roots)
            for b in roots[:n]
        ):
            raise Flux2TEError("one --file is inside another, whose subfolders are read too")
        return Export(tool, {Path(output or f): self._read_one(f, tool) for f in self.files}, arch)

    def trainers_export(
        self,
        config: Path,
        options: Options,
        format: str | None,
        output: str | None,
        arch: str | None,
    ) -> Export:
        if self.prompt is not None:
            raise Flux2TEError("give either one PROMPT or --trainer-config")
        self._refuse_table_flags(
            "--trainer-config, whose captions are read as the trainer reads them"
        )
        setup = read_trainer_config(config, output, cache(lambda: arch or recipe_name(options)))
        setup.check_flags(format, arch, self.files, output, self.caption_ext, self.trigger)
        if setup.arch:
            return Export(setup.tool, setup.caches, setup.arch, f"{config} trains")
        return Export(setup.tool, setup.caches, arch)
