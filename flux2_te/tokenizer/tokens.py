"""Prompts to token ids: the recipe's template, tokenized as one string and cut at the right."""

import codecs
import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError, warn
from flux2_te.tokenizer.definition import MOVED_BYTES

_BYTES = {shown: byte for byte, shown in MOVED_BYTES.items()}
NO_IMAGES = (
    "recipes take only text. For prompts with images use ComfyUI, `flux2-te run`, or "
    "flux2_te.attach on a pipeline that has its text encoder"
)
_LONGEST_WORD = 24  # in characters
_CHARACTERS_AT_ONCE = 2**21  # `tokenizers` takes a few hundred bytes of memory for each token


class Tokens(NamedTuple):
    text: str  # the prompt, without the template
    ids: Sequence[int]  # cut to the length, not padded; an array of int32s is laid out fastest
    uncut: int  # how many there were


class Cut(NamedTuple):
    prompt: str
    where: str
    tokens: int  # with the template, and before the cut


def quote(prompt: str) -> str:
    """The start of a prompt for a message: on one line, with no control characters."""
    return repr(prompt if len(prompt) <= 40 else prompt[:37] + "...")


def check_prompt(prompt: object, where: str) -> None:
    if not isinstance(prompt, str):
        raise Flux2TEError(f"{where} is {type(prompt).__name__}, not text")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise Flux2TEError(
            f"{where} ({quote(prompt)}) is not valid Unicode at character {error.start + 1}"
        ) from None


def places_of(texts: Iterable[str]) -> dict[str, list[int]]:
    """Each distinct prompt, which is computed once, with its places."""
    places: dict[str, list[int]] = {}
    for number, text in enumerate(texts):
        places.setdefault(text, []).append(number)
    return places


def _step(prompts: Sequence[str]) -> int:
    """Returns how many of these to tokenize at once."""
    longest = max(map(len, prompts), default=0)
    return min(max(_CHARACTERS_AT_ONCE // max(longest, 1), 1), 1024)


def _open(definition: bytes) -> tuple[Any, Callable[..., list[Any]]]:
    """Returns the tokenizer, with no padding or cutting, and its quickest call for a batch."""
    tokenizer: Any = Tokenizer.from_str(definition.decode())
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0
        tokenizer.padding = tokenizer.truncation = None
        return (compiled := tokenizer.compile()), compiled.encode_batch
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, tokenizer.encode_batch_fast


def _added_ids(tokenizer: Any) -> Iterable[int]:
    known = getattr(tokenizer, "added_tokens", None)  # tokenizers 1.0
    return tokenizer.get_added_tokens_decoder() if known is None else known


class PromptTokenizer:
    def __init__(
        self, definition: bytes, origin: str, recipe: Recipe, config: Config, length: int
    ) -> None:
        try:
            self._tokenizer, self._encode_batch = _open(definition)
        except Exception as error:  # tokenizers raises nothing narrower
            raise Flux2TEError(f"{origin} is not a tokenizer.json: {error}") from None
        self.origin = origin
        self._recipe = recipe
        self._config = config
        self.sha256 = hashlib.sha256(definition).hexdigest()
        self._check_fit()
        (self.pad_id,) = self._ids(recipe.pad_token)
        self._frame(length, recipe)

    def _frame(self, length: int, recipe: Recipe) -> None:
        self.dropped = len(self._ids(recipe.drops))
        self._recipe = recipe
        self.limit = length + self.dropped  # the most tokens
        self.prefix = self._ids(recipe.before)[: self.limit]
        self.kept_end = self._ids(recipe.after) if recipe.keeps_after else []
        if length < len(self.kept_end):
            raise Flux2TEError(f"--max-length for {recipe.name} is {len(self.kept_end)} at least")

    def variant(self, length: int, recipe: Recipe) -> "PromptTokenizer":
        other = copy(self)
        other._frame(length, recipe)
        return other

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def after_prefix(self, prompt: str) -> list[int]:
        """Returns the ids of the prompt and of the template's end, whatever the length."""
        ids = self._ids(prompt + self._recipe.after)
        self._check_id(max(ids))
        return ids

    def ids_of(self, tokens: Iterable[str]) -> tuple[int, ...]:
        """Returns the ids of those of these tokens that it has."""
        return tuple(id for id in map(self._tokenizer.token_to_id, tokens) if id is not None)

    def text_of(self, ids: Iterable[int], shown: Iterable[str] = ()) -> str:
        """Returns the text of new tokens, without special ones but those to be `shown`.

        The tokenizers that we build have no decoder, and the table has rows that no token names.
        """
        added = set(_added_ids(self._tokenizer)).difference(self.ids_of(shown))
        names = (self._tokenizer.id_to_token(id) or "" for id in ids if id not in added)
        data = "".join(names).translate(_BYTES).encode("latin-1", "replace")
        return codecs.getincrementaldecoder("utf-8")("replace").decode(data)  # no half character

    def copy(self) -> Tokenizer:
        """The plain tokenizer, for a reference that sets its own padding."""
        return Tokenizer.from_str(self.definition())

    def definition(self) -> str:
        """Returns its tokenizer.json."""
        return self._tokenizer.to_str()

    def _misfit(self, why: str) -> Flux2TEError:
        return Flux2TEError(
            f"the tokenizer {self.origin} does not fit the model: {why}. "
            "Pass the model's own with --tokenizer"
        )

    def _check_id(self, token_id: int) -> None:
        if token_id >= self._config.vocabulary:
            raise self._misfit(
                f"its ids reach {token_id}, and the model has {self._config.vocabulary} embeddings"
            )

    def _check_fit(self) -> None:
        recipe = self._recipe
        tokenizer = self._tokenizer
        own_family = self._config.family == recipe.family
        for marker in recipe.markers + (recipe.family_markers if own_family else ()):
            if self._ids(marker) != [tokenizer.token_to_id(marker)]:
                raise self._misfit(f"it has no {marker} token")
        last = max([tokenizer.get_vocab_size(False) - 1, *_added_ids(tokenizer)])
        self._check_id(last)
        # Embedding tables are padded by a few hundred rows, never by a tenth of a real vocabulary.
        if self._config.vocabulary - last > max(self._config.vocabulary // 10, 1024):
            raise self._misfit(f"it has {last + 1} tokens, and the model {self._config.vocabulary}")

    def _uncut_ids(self, prompts: Sequence[str]) -> Iterator[list[int]]:
        """Returns each prompt's ids, with the template."""
        texts = [self._recipe.render(prompt) for prompt in prompts]
        return (encoding.ids for encoding in self._encode_batch(texts, add_special_tokens=False))

    def __call__(self, prompts: Sequence[str]) -> list[Tokens]:
        image = self._recipe.image_token
        if image:
            for prompt in (prompt for prompt in prompts if image in prompt):
                raise Flux2TEError(f"{quote(prompt)} holds {image}, and {NO_IMAGES}")
        tokens = []
        for prompt, own in zip(prompts, self._uncut_ids(prompts), strict=True):
            self._check_id(max(own))  # a vocabulary with gaps passes `_check_fit`
            ids = array("i", own)
            uncut = len(ids)
            if uncut > self.limit:
                ids[self.limit - len(self.kept_end) :] = array("i", self.kept_end)
            tokens.append(Tokens(prompt, ids, uncut))
        return tokens

    def in_steps(self, prompts: Sequence[str], step: int) -> Iterator[Tokens]:
        for first in range(0, len(prompts), step):
            yield from self(prompts[first : first + step])

    def count(self, prompts: Sequence[str]) -> list[int]:
        """Counts each prompt's tokens, with the template and before any cut."""
        distinct = list(dict.fromkeys(prompts))
        counts = {tokens.text: tokens.uncut for tokens in self.in_steps(distinct, _step(distinct))}
        return [counts[prompt] for prompt in prompts]

    def lost(self, prompts: Sequence[str]) -> Iterator[str | None]:
        """Yields the end of each prompt that its cut takes, or None where that is not known."""
        step = _step(prompts)
        for first in range(0, len(prompts), step):
            some = prompts[first : first + step]
            for prompt, ids in zip(some, self._uncut_ids(some), strict=True):
                yield self._end_of(prompt, ids[self.limit - len(self.kept_end) :])

    def _end_of(self, prompt: str, last_ids: Sequence[int]) -> str:
        # A token's name has one character for each of its bytes.
        size = len("".join(map(self._tokenizer.id_to_token, last_ids)))
        size -= len(self._recipe.after.encode())
        if size <= 0:
            return ""
        kept = prompt.encode()[:-size].decode(errors="ignore")  # without half a character
        if " " in kept[-_LONGEST_WORD:] and prompt[len(kept)] != " ":
            kept = kept[: kept.rindex(" ")]  # the word that is cut into is quoted whole
        return prompt[len(kept) :].lstrip()

    def describe_cuts(self, cuts: Sequence[Cut]) -> Iterator[str]:
        losses = self.lost([cut.prompt for cut in cuts])
        for (prompt, where, count), lost in zip(cuts, losses, strict=True):
            cut = f"has {count} tokens with the template, and is cut to {self.limit}"
            if lost is None:
                yield f"{where} ({quote(prompt)}) {cut}"
            else:
                end = quote(lost) if lost else "the end of the template"
                yield f"{where} {cut}. It loses {end}"

    def warn_of_cuts(self, counted: Iterable[tuple[str, int]], noun: str) -> None:
        """Warns of each prompt that is cut. The warnings point at the caller's caller."""
        cuts = [
            Cut(prompt, f"{noun} {number}", count)
            for number, (prompt, count) in enumerate(counted, 1)
            if count > self.limit
        ]
        for message in self.describe_cuts(cuts):
            warn(message, stacklevel=3)
