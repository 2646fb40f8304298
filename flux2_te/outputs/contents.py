"""What an output file holds besides the embeddings. docs/formats.md describes it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from flux2_te.cached_property import cached_property
from flux2_te.checkpoint.base import public_name
from flux2_te.config.options import join_taps
from flux2_te.config.recipes import InTool
from flux2_te.config.run_settings import DTYPE_BYTES
from flux2_te.spec import Spec
from flux2_te.version import VERSION

FORMAT_VERSION = "1"
Parts = list[bytes | memoryview]  # a file's bytes in order, with no copy of the embedding
_ZEROS = memoryview(bytes(2**20))  # all padding is views of this, and so takes no memory


@dataclass(frozen=True)
class Contents:
    """What describes a file. It is known before encoding, so that rows can stream in after it."""

    spec: Spec  # with its precision and dtype settled
    prompts: Sequence[str]
    token_counts: Sequence[int]  # with the template, before any cut
    checksum: str = ""  # for a file that no folder keeps one for
    input: str = ""  # for a stack, a hash of where its prompts came from

    @property
    def dtype(self) -> str:
        return str(self.spec.options.dtype)

    @cached_property
    def row_counts(self) -> list[int]:
        return self.spec.row_counts(self.token_counts)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """[prompts, rows, width]. Zeros follow a prompt that has fewer rows than the longest."""
        return len(self.prompts), max(self.row_counts), self.spec.width

    def shape_in(self, tool: InTool) -> tuple[int, ...]:
        """The shape of a tool's tensor for one prompt."""
        _, rows, width = self.shape
        taps = len(self.spec.taps)
        shape = (rows, taps, width // taps) if tool.splits_taps else (rows, width)
        return (1, *shape) if tool.has_batch_axis else shape

    def padded(self, data: memoryview) -> Parts:
        """One prompt's bytes, as they lie among the others'."""
        whole, rest = divmod(self.prompt_bytes - len(data), len(_ZEROS))
        return [part for part in (data, *[_ZEROS] * whole, _ZEROS[:rest]) if part]

    @property
    def prompt_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPE_BYTES[self.dtype]

    def metadata(self) -> dict[str, str]:
        spec = self.spec
        notice = spec.checkpoint.notice
        return {
            "format_version": FORMAT_VERSION,
            "producer": f"flux2-te {VERSION}",
            "prompts": json.dumps(list(self.prompts), ensure_ascii=False),
            "token_counts": json.dumps(list(self.token_counts)),
            "model": public_name(spec.checkpoint.name),
            "model_fingerprint": spec.fingerprint,
            "tokenizer_sha256": spec.tokenize.sha256,
            "recipe": spec.recipe.name,
            "layers": join_taps(spec.taps),
            "max_length": str(spec.length),
            **({"row_counts": json.dumps(self.row_counts)} if spec.recipe.varies else {}),
            "precision": spec.options.precision,
            **({"checksum": self.checksum} if self.checksum else {}),
            **({"input": self.input} if self.input else {}),
            **({"warning": notice} if notice else {}),
        }
