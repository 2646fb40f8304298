"""The routes. Nothing here logs a header or a prompt: clients send their real hub tokens."""

import asyncio
import hmac
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from flux2_te.checkpoint.base import public_name
from flux2_te.client import protocol
from flux2_te.client.protocol import MAX_BODY_BYTES, MAX_REPLY_BYTES, SAFETENSORS
from flux2_te.errors import Flux2TEError, log
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.outputs.formats import FORMATS
from flux2_te.serve.batcher import Batcher, Busy
from flux2_te.serve.connections import Connections
from flux2_te.serve.identity import Identity, offered_dtypes
from flux2_te.serve.replies import converted, torch_bytes
from flux2_te.spec import Spec
from flux2_te.tokenizer.tokens import check_prompt

_BODY_SECONDS = 30
_QUICK_CHARACTERS = 2000  # are tokenized in less time than a hop to a thread takes


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body may have at most {MAX_BODY_BYTES} bytes")
    return bytes(body)


async def _read_prompts(request: Request, most: int) -> list[str]:
    try:
        given = json.loads(await asyncio.wait_for(_read_body(request), _BODY_SECONDS))["prompt"]
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise HTTPException(
            422, 'the body must be JSON: {"prompt": text or a list of texts}'
        ) from None
    prompts = given if isinstance(given, list) else [given]
    if not 1 <= len(prompts) <= most:
        raise HTTPException(422, f"a request must have from 1 to {most} prompts")
    try:
        for number, prompt in enumerate(prompts, 1):
            check_prompt(prompt, f"prompt {number}")
    except Flux2TEError as error:
        raise HTTPException(422, str(error)) from None
    return prompts


def _without_folders(message: str, spec: Spec) -> str:
    """An error for a client, which is not told where this machine keeps its files."""
    files = {path for tensor in spec.tensors.values() for path in tensor.files()}
    paths = [Path(spec.checkpoint.name), Path(spec.tokenize.origin.removeprefix("inside ")), *files]
    folders = {str(path.parent) for path in paths if path.is_absolute() and path.parent.name}
    for folder in sorted(folders, key=len, reverse=True):
        message = message.replace(folder + os.sep, "")
    return message


async def _tokenized(
    tokenize: Callable[[list[str]], list[Any]], prompts: list[str], spec: Spec
) -> list[Any]:
    try:
        if sum(map(len, prompts)) + len(prompts) <= _QUICK_CHARACTERS:
            return tokenize(prompts)
        return await asyncio.to_thread(tokenize, prompts)
    except Flux2TEError as error:
        raise HTTPException(422, _without_folders(str(error), spec)) from None


class _Reply(Response):
    """A reply whose memory is let go when it ends, and not when garbage is next collected."""

    def __init__(self, parts: Parts, held: ExitStack, headers: dict[str, str], kind: str) -> None:
        super().__init__(headers=headers, media_type=kind)
        self._parts = parts
        self._held = held
        held.callback(parts.clear)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for part in self._parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body"})


def make_app(
    spec: Spec, batcher: Batcher, connections: Connections, api_key: str | None
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    identity = Identity()

    @app.exception_handler(Busy)
    async def busy(_: Request, error: Busy) -> Response:
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})

    @app.exception_handler(Flux2TEError)
    async def failed(_: Request, error: Flux2TEError) -> Response:
        return JSONResponse({"detail": _without_folders(str(error), spec)}, 500)

    def check_key(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = token.encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not hmac.compare_digest(offered, api_key.encode(errors="surrogateescape")):
            raise HTTPException(
                401, "send the API key as a bearer token", {"WWW-Authenticate": "Bearer"}
            )

    async def served(request: Request) -> Spec:
        """The engine's spec, if it is ready and is the one that the client expects."""
        ready = batcher.spec
        if ready is None:
            raise Busy("the model is not ready")
        tag = request.headers.get("if-match")
        if tag and tag != (await asyncio.to_thread(identity.of, ready))["tag"]:
            raise HTTPException(412, "its model has changed")
        return ready

    @app.get("/health")
    async def health() -> Response:
        ready = batcher.spec
        about = {
            "ready": ready is not None,
            "loaded": batcher.is_loaded,
            "batches": batcher.finished,
            "model": public_name(spec.checkpoint.name),
            "recipe": spec.recipe.name,
            "layers": spec.taps,
            "precision": ready and ready.options.precision,
            "warning": spec.checkpoint.notice,
        }
        return JSONResponse(about, 200 if ready else 503)

    @app.get("/model")
    async def model(request: Request) -> Response:
        check_key(request)
        return JSONResponse(await asyncio.to_thread(identity.of, await served(request)))

    @app.get("/tokenizer")
    async def tokenizer(request: Request) -> Response:
        check_key(request)
        definition = await asyncio.to_thread((await served(request)).tokenize.definition)
        return Response(definition, media_type="application/json")

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        check_key(request)
        prompts = await _read_prompts(request, protocol.MAX_COUNTED)
        ready = await served(request)
        return JSONResponse({"counts": await _tokenized(ready.tokenize.count, prompts, spec)})

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        check_key(request)
        prompts = await _read_prompts(request, protocol.MAX_PROMPTS)
        ready = await served(request)
        dtype = request.headers.get("x-dtype") or spec.options.dtype or "bf16"
        if dtype not in (offered := offered_dtypes(ready)):
            raise HTTPException(422, f"dtype must be {' or '.join(offered)} on this service")
        tokens = await _tokenized(spec.tokenize, prompts, spec)
        counts = [each.uncut for each in tokens]
        contents = Contents(ready.using(dtype=dtype), prompts, counts)
        if prompts[1:] and (size := len(prompts) * contents.prompt_bytes) > MAX_REPLY_BYTES:
            raise HTTPException(
                413,
                f"the reply would have {size:,} bytes, and the limit for several prompts is "
                f"{MAX_REPLY_BYTES:,}; send fewer at once",
            )
        results = await asyncio.gather(*map(asyncio.wrap_future, batcher.submit(tokens)))
        most = max(counts)
        if most > spec.tokenize.limit:
            log.warning("a prompt of %d tokens was cut to %d", most, spec.tokenize.limit)
        with ExitStack() as held:
            held.enter_context(connections.holding(results))
            if dtype != (kept := str(ready.options.dtype)):
                results = [await asyncio.to_thread(converted, one, kept, dtype) for one in results]
            parts: Parts = [part for result in results for part in contents.padded(result)]
            if SAFETENSORS in request.headers.get("accept", "").lower():
                kind = SAFETENSORS
                parts = [*FORMATS["safetensors"].preamble(contents), *parts]
            else:
                kind = "application/octet-stream"
                parts = torch_bytes(contents, parts)
            headers = {
                "Content-Length": str(sum(map(len, parts))),
                "X-Token-Counts": ",".join(map(str, counts)),
                "X-Row-Counts": ",".join(map(str, contents.row_counts)),
            }
            return _Reply(parts, held.pop_all(), headers, kind)

    return app
