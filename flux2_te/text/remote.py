"""An embedder whose model runs in a service."""

from collections.abc import Sequence

from flux2_te.config.chats import Instruction
from flux2_te.config.sampling import Sampling
from flux2_te.errors import Flux2TEError
from flux2_te.spec import ServedSpec, Spec
from flux2_te.text.embedder import Advance, Embedder, Encoded, Write, mask_and_text_ids


class RemoteEmbedder(Embedder):
    spec: ServedSpec

    def load(self) -> None:
        """The service has loaded the model."""

    def unload(self) -> None:
        """Nothing is held here."""

    def encode(self, texts: Sequence[str], variant: Spec | None = None) -> Encoded:
        """A service's only variant is its own spec."""
        import torch

        from flux2_te.model.weights import DTYPES

        spec = self.spec
        device = self.device
        token_counts = spec.tokenize.count(texts)
        mask, text_ids = mask_and_text_ids(spec, token_counts)
        dtype = DTYPES[str(spec.options.dtype)]
        embeds = torch.empty(*mask.shape, spec.width, dtype=dtype, device="cpu")
        as_bytes = embeds.view(len(texts), -1).view(torch.uint8).numpy()

        def keep(number: int, data: memoryview) -> None:
            as_bytes[number, : len(data)] = data
            as_bytes[number, len(data) :] = 0

        self.stream(texts, keep)
        return Encoded(token_counts, embeds.to(device), mask.to(device), text_ids.to(device))

    def stream(self, texts: Sequence[str], write: Write, advance: Advance = lambda _: None) -> None:
        self.spec.service.encode(str(self.spec.options.dtype), texts, write, advance)

    def upsample(
        self, texts: Sequence[str], instruction: Instruction, sampling: Sampling
    ) -> list[str]:
        raise Flux2TEError("a service only encodes. To upsample, give the weights' own path")

    def check_unchanged(self) -> None:
        self.spec.service.check_unchanged()
