"""The ASGI application. It is the same under uvicorn and under Ray Serve."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from policies.spec import EnvSpec
from rollick.serving import openapi
from rollick.serving.access import Access, require_json
from rollick.serving.batching import Batcher
from rollick.serving.deciding import MOST_ROWS
from rollick.serving.messages import Act, Refusal, Reward, parse, refuse_long_texts
from rollick.serving.service import MOST_AGENTS, Service

SPARE_BYTES, BYTES_PER_NUMBER, MOST_BYTES = 2**16, 32, 2**26
SYNC_S, DRAIN_S = 1.0, 5.0
HAS_MORE = "rollick.has_more_body"

Endpoint = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("rollick")


def make_app(service: Service, token: str | None) -> Starlette:
    env_spec = service.source.player.env_spec
    access, limit, batcher = Access(token), body_limit(env_spec), Batcher(service)

    async def act(request: Request) -> Response:
        asked = parse(Act, body := await _body(request, limit))
        if not env_spec.table:
            refuse_long_texts(body, asked.observation)
        return _json(await batcher.act(asked))

    async def reward(request: Request) -> Response:
        return _json(service.reward(parse(Reward, await _body(request, SPARE_BYTES))))

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.as_text(), media_type=CONTENT_TYPE_LATEST)

    async def schema(request: Request) -> Response:
        newest, prefix = service.source.player.env_spec, request.scope.get("root_path", "")
        return _json(openapi.document(newest, service.options, bool(token), prefix))

    async def health(request: Request) -> Response:
        """A probe without the token gets only the status."""
        failure = service.failure()
        found: dict[str, Any] = {"status": "failing" if failure else "ok"}
        with suppress(Refusal):
            access.check(dict(request.scope["headers"]))
            found["version"] = service.source.player.version
            found |= {"refused_checkpoint": service.source.refused, "failure": failure}
            found |= {"memory_s": service.options.memory_s, "max_bytes": limit}
        return _json(found, 503 if failure else 200)

    def guarded(path: str, method: str, endpoint: Endpoint) -> Route:
        async def answer(request: Request) -> Response:
            began, status = time.perf_counter(), 500
            try:
                access.check(dict(request.scope["headers"]))
                status = (response := await endpoint(request)).status_code
            except Refusal as refusal:
                status, response = refusal.status, Refused(refusal)
            finally:
                service.metrics.count_request(path, status, time.perf_counter() - began)
            return response

        return Route(path, answer, methods=[method])

    routes = [
        guarded("/act", "POST", act),
        guarded("/reward", "POST", reward),
        guarded("/metrics", "GET", metrics),
        guarded("/openapi.json", "GET", schema),
        Route("/health", health),
    ]
    return Starlette(routes=routes, lifespan=lambda _: _kept_up(service))


def body_limit(env_spec: EnvSpec) -> int:
    """Room for the largest observations and masks, however their numbers are written."""
    numbers = 0
    for spec in env_spec.groups.values():
        sizes = [math.prod(part.shape) for part in spec.parts]
        sizes += [MOST_ROWS * (part.shape[1] + 2) for part in spec.parts if part.kind == "set"]
        numbers += (sum(sizes) + sum(spec.branches)) * (
            MOST_AGENTS if spec.pooled else len(spec.agents)
        )
    return min(SPARE_BYTES + BYTES_PER_NUMBER * numbers, MOST_BYTES)


async def _body(request: Request, limit: int) -> bytes:
    require_json(headers := dict(request.scope["headers"]))
    declared = headers.get(b"content-length", b"")
    is_large = declared.isdigit() and int(declared) > limit
    body, has_more = bytearray(), True
    while has_more and not is_large:
        if (message := await request.receive())["type"] != "http.request":
            raise Refusal("body", "The `body` was broken off.", 400)
        body += message.get("body", b"")
        has_more, is_large = message.get("more_body", False), len(body) > limit
    if is_large:
        request.scope[HAS_MORE] = has_more
        problem = f"The `body` has over {limit:,} bytes, more than any `observation` or `id` needs."
        raise Refusal("body", problem, 413)
    return bytes(body)


def _json(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


class Refused(Response):
    media_type = "application/json"

    def __init__(self, refusal: Refusal) -> None:
        headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
        content = to_json({"error": str(refusal), "field": refusal.field})
        super().__init__(content, refusal.status, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After a 413, the rest of the body is read and dropped.

        Most clients read no answer until they have sent all, and would see only a broken pipe.
        """
        if not scope.get(HAS_MORE):
            return await super().__call__(scope, receive, send)
        await send({"type": "http.response.start", "status": 413, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


@asynccontextmanager
async def _kept_up(service: Service) -> AsyncIterator[None]:
    """What takes long runs in threads, so no request waits for the disk or for a checkpoint."""

    async def look_for_checkpoints() -> None:
        while service.source.can_change and service.options.reload_s:
            await asyncio.sleep(service.options.reload_s)
            try:
                await asyncio.to_thread(service.source.look)
            except OSError as error:
                log.warning("Cannot look for a newer checkpoint: %s", error)

    async def tidy() -> None:
        while True:
            await asyncio.sleep(SYNC_S)
            service.episodes.expire()
            await asyncio.to_thread(service.sync)

    tasks = [asyncio.create_task(job()) for job in (look_for_checkpoints, tidy)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        if service.log:
            service.log.close()
