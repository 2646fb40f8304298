"""What writing text needs of a checkpoint: every layer, the final norm and the output head."""

from typing import NamedTuple

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import text_section, unscaled_positions
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, HEAD
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.options import LONGEST_LENGTH
from flux2_te.config.shapes import FAMILIES
from flux2_te.errors import Flux2TEError, naming_read_errors


class WholeModel(NamedTuple):
    name: str
    tensors: dict[str, Stored]
    head: Stored  # the embedding table itself, where the two are tied
    context: int  # the most tokens, read and written

    def room_for(self, tokens: int, new_tokens: int, name: str = "a prompt") -> int:
        """Returns the tokens to plan memory for, rounded so that similar prompts share a plan."""
        needed = tokens + new_tokens
        if needed > self.context:
            raise Flux2TEError(
                f"{name} has {tokens:,} tokens with its instruction. Those and {new_tokens:,} new "
                f"ones are past the {self.context:,} that {self.name} takes. Shorten the prompt, "
                "or ask for fewer new tokens"
            )
        return min(needed + -needed % 1024, self.context)


def _head(checkpoint: Checkpoint, table: Stored, is_tied: object) -> Stored:
    config = checkpoint.config
    stored = checkpoint.head()
    if stored:
        return table if is_tied and stored.sample() == table.sample() else stored
    if is_tied or (is_tied is None and config.hidden <= FAMILIES[config.family].widest_tied):
        return table
    raise Flux2TEError(
        f"{checkpoint.name} cannot write text: it has no output head ({HEAD}), which encoding "
        "does not need. Use a file of the whole language model"
    )


def whole_model(checkpoint: Checkpoint) -> WholeModel:
    config = checkpoint.config
    with naming_read_errors():
        tensors = checkpoint.tensors(config.depth)
        if FINAL_NORM not in tensors:
            raise Flux2TEError(
                f"{checkpoint.name} cannot write text: it is pruned, and ends after {config.depth} "
                "layers with no final norm. Use a file of the whole language model"
            )
        outer = checkpoint.settings("config.json")
        settings = text_section(outer)
        is_tied = outer.get("tie_word_embeddings", settings.get("tie_word_embeddings"))
        head = _head(checkpoint, tensors[EMBEDDING], is_tied)
    limits = [LONGEST_LENGTH, settings.get("max_position_embeddings"), unscaled_positions(outer)]
    limits += [window for _, window in config.windows]  # which is not implemented
    return WholeModel(checkpoint.name, tensors, head, min(n for n in limits if isinstance(n, int)))
