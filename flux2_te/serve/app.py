"""The routes. Nothing here logs a header or a prompt: clients send their real hub tokens."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator
from typing import BinaryIO, cast

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from flux2_te.errors import Flux2TEError, log
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import FORMATS
from flux2_te.serve.batcher import Batcher, Busy
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import check_prompt

MAX_BODY_BYTES = 2**20
MAX_PROMPTS = 32
SAFETENSORS = "application/x-safetensors"
_BODY_SECONDS = 30
_CHUNK_BYTES = 2**20  # a reply goes out in pieces, which the event loop need not copy


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body may have at most {MAX_BODY_BYTES} bytes")
    return bytes(body)


async def _read_prompts(request: Request) -> list[str]:
    try:
        given = json.loads(await asyncio.wait_for(_read_body(request), _BODY_SECONDS))["prompt"]
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise HTTPException(
            422, 'the body must be JSON: {"prompt": text or a list of texts}'
        ) from None
    prompts = given if isinstance(given, list) else [given]
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise HTTPException(422, f"a request must have from 1 to {MAX_PROMPTS} prompts")
    try:
        for number, prompt in enumerate(prompts, 1):
            check_prompt(prompt, f"prompt {number}")
    except Flux2TEError as error:
        raise HTTPException(422, str(error)) from None
    return prompts


class _Pieces(list[bytes | memoryview]):
    """A file for torch.save that keeps a reference to the embeddings, where BytesIO would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def write(self, piece: memoryview) -> None:
        is_data = len(piece) == len(self._data) > _CHUNK_BYTES  # nothing else in it is that large
        self.append(self._data if is_data else bytes(piece))

    def flush(self) -> None:
        pass


def _torch_bytes(contents: Contents, results: list[memoryview]) -> list[bytes | memoryview]:
    """From these bytes alone: saving a view of the batch would hand over the other clients' too."""
    import torch

    from flux2_te.model.weights import DTYPES

    data = results[0] if len(results) == 1 else memoryview(bytearray().join(results))
    pieces = _Pieces(data)
    torch.serialization.set_crc32_options(False)  # torch.load does not check it
    embeds = torch.frombuffer(data, dtype=DTYPES[contents.dtype]).view(contents.shape)
    torch.save(embeds, cast(BinaryIO, pieces))
    return pieces


async def _in_chunks(parts: list[bytes | memoryview]) -> AsyncIterator[bytes | memoryview]:
    for part in parts:
        for first in range(0, len(part), _CHUNK_BYTES):
            yield part[first : first + _CHUNK_BYTES]


def make_app(spec: Spec, batcher: Batcher, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        engine = batcher.engine
        about = {
            "ready": engine is not None,
            "model": spec.checkpoint.name.encode(errors="replace").decode(),
            "recipe": spec.recipe.name,
            "layers": spec.taps,
            "precision": engine and engine.plan.precision,
            "warning": spec.checkpoint.notice,
        }
        return JSONResponse(about, 200 if engine else 503)

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = token.encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not hmac.compare_digest(offered, api_key.encode(errors="surrogateescape")):
            raise HTTPException(
                401, "send the API key as a bearer token", {"WWW-Authenticate": "Bearer"}
            )
        prompts, engine = await _read_prompts(request), batcher.engine
        try:
            if engine is None:
                raise Busy("the model is not ready")
            tokens = await asyncio.to_thread(spec.tokenize, prompts)
            futures = batcher.submit(tokens)
            results = await asyncio.gather(*map(asyncio.wrap_future, futures))
        except Busy as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        except Flux2TEError as error:
            raise HTTPException(500, str(error)) from None

        counts = [each.uncut for each in tokens]
        if (most := max(counts)) > spec.tokenize.limit:
            log.warning("a prompt of %d tokens was cut to %d", most, spec.tokenize.limit)
        contents = Contents(engine.spec, prompts, counts)
        parts: list[bytes | memoryview]
        if SAFETENSORS in request.headers.get("accept", "").lower():
            kind, parts = SAFETENSORS, [*FORMATS["safetensors"].preamble(contents), *results]
        else:
            kind = "application/octet-stream"
            parts = await asyncio.to_thread(_torch_bytes, contents, results)
        headers = {
            "Content-Length": str(sum(map(len, parts))),
            "X-Token-Counts": ",".join(map(str, counts)),
        }
        return StreamingResponse(_in_chunks(parts), headers=headers, media_type=kind)

    return app
