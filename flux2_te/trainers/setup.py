"""What a trainer's config settles, and which flags agree with it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from os.path import realpath
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.exports.tool import Tool
from flux2_te.prompts.prompt import Prompt
from flux2_te.prompts.text import caption_ending

UNKNOWABLE = (
    "makes the captions differ from run to run, so they cannot be cached ahead. Turn it off"
)


@dataclass
class Setup:
    tool: Tool
    caches: dict[Path, list[Prompt]] = field(default_factory=dict)
    arch: str | None = None
    sources: set[Path] = field(default_factory=set)
    endings: set[str] = field(default_factory=set)
    triggers: set[str] = field(default_factory=set)

    def add(self, cache: Path, prompts: Sequence[Prompt]) -> None:
        same = (known for known in self.caches if realpath(known) == realpath(cache))
        self.caches.setdefault(next(same, cache), []).extend(prompts)

    def check_flags(
        self,
        format: str | None,
        arch: str | None,
        files: Sequence[str],
        output: str | None,
        caption_ext: str | None,
        trigger: str | None,
    ) -> None:
        def places(paths: Collection[str | Path]) -> set[object]:
            return set(map(realpath, paths))

        flags: list[tuple[str, set[object], Collection[object]]] = [
            ("--format", {format}, {self.tool.name}),
            ("--arch", {arch}, {self.arch or arch}),
            ("--file", places(files), places(self.sources)),
            ("-o", places([output] if output else []), places(self.caches)),
            ("--caption-ext", {caption_ending(caption_ext)}, self.endings),
            ("--trigger", {trigger}, self.triggers),
        ]
        for flag, given, settled in flags:
            if given - {None} and given != settled:
                has = " and ".join(sorted(map(repr, settled))) or "none"
                raise Flux2TEError(f"{flag} contradicts --trainer-config, which has {has}")
