"""Makes the engine's request for a tokenized prompt, as its recipe says."""

from functools import lru_cache

from flux2_te.checkpoint.tensor_names import FINAL_NORM
from flux2_te.engine.request import Request, SharedPrefix, States
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import Tokens, quote

USUAL_CAPTION = "A photo of a dog that runs across a green field in the morning."


class RequestMaker:
    def __init__(self, spec: Spec) -> None:
        tokenize = spec.tokenize
        caption_ids = tokenize.after_prefix(USUAL_CAPTION)
        self.prefix = SharedPrefix(tuple(tokenize.prefix), tokenize.pad_id, tuple(caption_ids))
        self.states = States(spec.taps, final_norm=FINAL_NORM in spec.tensors)
        self._layout = lru_cache(1024)(spec.layout)

    def __call__(self, prompt: Tokens) -> Request:
        layout = self._layout(len(prompt.ids))
        return Request(prompt.ids, layout, self.prefix, self.states, quote(prompt.text))
