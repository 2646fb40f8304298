"""A running service in a checkpoint's place: it knows its model, counts tokens and encodes."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

from flux2_te.client import protocol
from flux2_te.client.connection import Connection, json_reply
from flux2_te.config.options import Options, join_taps
from flux2_te.config.recipes import RECIPES
from flux2_te.config.run_settings import DTYPE_BYTES, WITH_FP32_ROWS
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError
from flux2_te.tokenizer.tokens import PromptTokenizer, places_of

_PROMPTS_A_REQUEST = 8
_BYTES_A_REQUEST = 2**27  # of its reply, padding included, unless it has only one prompt
_LARGEST_TOKENIZER = 2**26
_SKIP_BYTES = 2**20
_REQUESTS = 4  # at once, which fills the service's batches while replies travel


def _split(texts: Sequence[str], most: int) -> Iterator[list[str]]:
    """Splits prompts into lists that each fit one request."""
    some: list[str] = []
    size = 0
    for text in texts:
        more = len(json.dumps(text, ensure_ascii=False).encode()) + 2
        if some and (len(some) == most or size + more > protocol.MAX_BODY_BYTES - 64):
            yield some
            some = []
            size = 0
        some.append(text)
        size += more
    yield from [some] if some else []


def _split_by_rows(texts: list[str], rows: list[int], most_rows: int) -> Iterator[list[str]]:
    """Splits prompts into lists that have at most `most_rows`, once padded to their longest."""
    first = 0
    for end in range(2, len(texts) + 1):
        if (end - first) * max(rows[first:end]) > most_rows:
            yield texts[first : end - 1]
            first = end - 1
    yield texts[first:]


def _read_exactly(reply: Any, size: int) -> memoryview:
    data = bytearray(size)
    if reply.readinto(data) != size:
        raise OSError("the reply was cut short")
    return memoryview(data)


def _tuples(value: object) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _result(future: Future[int]) -> int:
    """Waits for a result in short steps, since on Windows Ctrl-C cannot end a wait."""
    while not wait([future], 0.2).done:
        pass
    return future.result()


class Service:
    """A running service. Each request names the model first seen, and fails if that has changed."""

    def __init__(self, url: str) -> None:
        self._link = Connection(url)
        self.url = self._link.url
        self.prompts_a_request = _PROMPTS_A_REQUEST
        with self._link.ask("/model") as reply:
            about = json_reply(reply)
            if about["protocol"] != protocol.VERSION or about["recipe"] not in RECIPES:
                raise Flux2TEError(f"{self.url} runs a later flux2-te; upgrade to use it")
            self.tag = str(about["tag"])
            self.name = about["model"]
            self.notice = about["warning"]
            sizes = {name: _tuples(value) for name, value in about["config"].items()}
            known = {each.name for each in fields(Config)}  # another release may have other ones
            self.config = Config(**{name: sizes[name] for name in known & sizes.keys()})
            self.taps = tuple(about["layers"])
            dropped = int(about["dropped_tokens"])
            self.recipe = replace(RECIPES[about["recipe"]], taps=self.taps, dropped=dropped)
            self.length = int(about["max_length"])
            self.precision = about["precision"]
            self.fingerprint = about["fingerprint"]
            self.weights_sha256 = about["weights_sha256"]
            self.tokenizer_sha256 = about["tokenizer_sha256"]
            self.dtypes = about["dtypes"]

    @property
    def default_dtype(self) -> str:
        """The type that loses nothing of its results, or else the one that it offers."""
        usual = "fp32" if self.precision in WITH_FP32_ROWS else "bf16"
        return usual if usual in self.dtypes else self.dtypes[0]

    def refuse_others(self, options: Options) -> None:
        """Raises if `options` ask for other values than the service was started with."""
        recipe = options.recipe
        if recipe and recipe == self.recipe.name.removesuffix("-right"):
            recipe = self.recipe.name  # --pad-side tells those two apart
        for flag, asked, served in (
            ("--pad-side", options.pad_side, self.recipe.pad_side),
            ("--recipe", recipe, self.recipe.name),
            ("--layers", options.layers and join_taps(options.layers), join_taps(self.taps)),
            ("--max-length", options.length_for(self.recipe), self.length),
            ("--precision", options.precision, self.precision),
            ("--dtype", None if options.dtype in self.dtypes else options.dtype, self.dtypes[0]),
        ):
            if asked not in (None, "auto", served):
                raise Flux2TEError(
                    f"the service at {self.url} runs with {flag} {served}, not {asked}. "
                    "Pass the same here, or start it with yours"
                )
        if options.tokenizer or options.backend != "auto":
            flag = "--tokenizer" if options.tokenizer else "--backend"
            raise Flux2TEError(f"{flag}: the service at {self.url} uses its own")

    @property
    def limit(self) -> int:
        return self.length + self.recipe.dropped

    def tokenizer(self) -> bytes:
        """Returns its tokenizer.json."""
        with self._link.ask("/tokenizer", If_Match=self.tag) as reply:
            return reply.read(_LARGEST_TOKENIZER)

    def check_unchanged(self) -> None:
        self.count([""])

    def count(self, texts: Sequence[str]) -> list[int]:
        counts: list[int] = []
        for some in _split(texts, protocol.MAX_COUNTED):
            with self._link.ask("/tokenize", {"prompt": some}, If_Match=self.tag) as reply:
                counts += (int(n) for _, n in zip(some, json_reply(reply)["counts"], strict=True))
        return counts

    def _fetch(self, link: Connection, texts: list[str], dtype: str) -> list[memoryview]:
        """Requests embeddings. The reply must be safetensors, and exactly what was asked for."""
        body = {"prompt": texts}
        width = len(self.taps) * self.config.hidden
        with link.ask(
            "/predict", body, Accept=protocol.SAFETENSORS, If_Match=self.tag, X_Dtype=dtype
        ) as reply:
            size = int.from_bytes(reply.read(8), "little")
            if reply.getheader("Content-Type") != protocol.SAFETENSORS or size > 2**24:
                raise ValueError("the reply is not safetensors")
            header = json_reply(reply, size)
            found = header["prompt_embeds"]
            about = header["__metadata__"]
            counts = self.recipe.row_counts(json.loads(about["token_counts"]), self.limit)
            shape = [max(counts), width]
            row_bytes = width * DTYPE_BYTES[dtype]
            mask_bytes = 8 * len(texts) * shape[0]
            held = found["shape"], found["dtype"], found["data_offsets"][0]
            asked = [len(texts), *shape], dtype.upper().replace("FP", "F"), mask_bytes
            made_from = json.loads(about["prompts"]), about["model_fingerprint"]
            if held != asked or made_from != (texts, self.fingerprint):
                raise ValueError("the reply holds other embeddings than were asked for")
            reply.read(mask_bytes)
            results = []
            for rows in counts:
                results.append(_read_exactly(reply, rows * row_bytes))
                for left in range((shape[0] - rows) * row_bytes, 0, -_SKIP_BYTES):  # its padding
                    _read_exactly(reply, min(left, _SKIP_BYTES))
        return results

    def _requests(self, texts: list[str], dtype: str) -> Iterator[list[str]]:
        """The prompts of each request."""
        most_rows = _BYTES_A_REQUEST // (len(self.taps) * self.config.hidden * DTYPE_BYTES[dtype])
        for some in _split(texts, self.prompts_a_request):
            rows = [self.length] * len(some)
            if self.recipe.varies and sum(rows) > most_rows:
                rows = self.recipe.row_counts(self.count(some), self.limit)
            yield from _split_by_rows(some, rows, most_rows)

    def encode(
        self,
        dtype: str,
        texts: Sequence[str],
        write: Callable[[int, memoryview], None],
        advance: Callable[[int], object] = lambda count: None,
    ) -> None:
        """Encodes `texts`, and calls `write` from threads with each one's number and bytes."""
        places = places_of(texts)
        running = deque[Future[int]]()
        link = Connection(self.url)

        def request(some: list[str]) -> int:
            for text, data in zip(some, self._fetch(link, some, dtype), strict=True):
                for number in places[text]:
                    write(number, data)
            return sum(len(places[text]) for text in some)

        with ThreadPoolExecutor(_REQUESTS) as pool, ExitStack() as stack:
            stack.callback(link.abort)  # or Ctrl-C would wait for a service that has stalled
            for some in self._requests(list(places), dtype):
                running.append(pool.submit(request, some))
                if len(running) == _REQUESTS:
                    advance(_result(running.popleft()))
            for future in running:
                advance(_result(future))


class ServedTokenizer(PromptTokenizer):
    """A tokenizer that can only count tokens, which it asks the service to do."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.limit = service.limit
        self.sha256 = service.tokenizer_sha256

    def count(self, prompts: Sequence[str]) -> list[int]:
        return self._service.count(prompts)

    def lost(self, prompts: Sequence[str]) -> Iterator[None]:
        return (None for _ in prompts)
