"""The routes. A request picks an op among those that the server was started with, and never names code to import."""

import logging
import secrets
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from autotune.devices import Gpu, arch_named
from autotune.lookup import choices_in, first_choice
from autotune.lookup.answers import Answer, target_of
from autotune.lookup.listing import stored_answers
from autotune.ops import BUILT_IN, AnyOp, load_op
from autotune.ops.front import Front, front_of
from autotune.report import Comparison, render_page
from autotune.service import RESULTS_MEDIA_TYPE, RESULTS_PATH, models
from autotune.tables import shipped_winners
from autotune_db import Contents, Merged, Store, StoreError, jsonl
from autotune_db.errors import SpoolError
from autotune_kernels.errors import AutotuneError, InvalidInputError
from autotune_kernels.op import Json
from autotune_kernels.runtime.targets import target_named

_EXPORT_BODY = {"content": {RESULTS_MEDIA_TYPE: {"schema": {"type": "string"}}}}
_BODY_BYTES_IN_MEMORY = 2**20
_log = logging.getLogger("uvicorn.error")
_bearer = HTTPBearer(auto_error=False, description="The server's AUTOTUNE_TOKEN.")


def create_app(
    location: str | None,
    *,
    token: str | None,
    hosts: Sequence[str],
    max_body_bytes: int,
    own_ops: Sequence[AnyOp] = (),
    comparisons: Sequence[Comparison] = (),
) -> FastAPI:
    """Without a token the database is only read. Raises now if it cannot be used."""
    writer = Store(location, writable=token is not None)
    fronts = {op.name: front_of(op) for op in (*map(load_op, BUILT_IN), *own_ops)}
    app = FastAPI(
        title="autotune",
        summary="Tuned kernel configs for a fleet.",
        version=version("triton-attention-autotune"),
        responses=_refusals({400: "The request is wrong.", 503: "The database cannot be used."}),
        docs_url=None,  # these pages load scripts from other hosts
        redoc_url=None,
    )
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_exception_handler(AutotuneError, lambda _, error: JSONResponse({"detail": str(error)}, 400))
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)

    def has_token(given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> bool:
        """Stored messages and the server's own errors name files and machines, so they are shown only with it."""
        return bool(token and given and secrets.compare_digest(given.credentials.encode(), token.encode()))

    def require_token(is_trusted: Annotated[bool, Depends(has_token)]) -> None:
        if token is None:
            raise HTTPException(403, "this server is read-only: start it with AUTOTUNE_TOKEN set to accept results")
        if not is_trusted:
            message = "the token is missing or wrong: set AUTOTUNE_TOKEN to the server's"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def front_named(name: str) -> Front:
        if name not in fronts:
            raise InvalidInputError(f"this server has no op {name!r}, only {', '.join(fronts)}: see `serve --op`")
        return fronts[name]

    @app.exception_handler(StoreError)
    async def unavailable(request: Request, error: StoreError) -> JSONResponse:
        _log.error("%s", error)
        public = "the database cannot be used: the server's log says why"
        return JSONResponse({"detail": str(error) if has_token(await _bearer(request)) else public}, 503)

    @app.get("/", response_class=HTMLResponse)
    def report(
        parameters: Annotated[models.FilterParameters, Query()], is_trusted: Annotated[bool, Depends(has_token)]
    ) -> HTMLResponse:
        """The page that `autotune report` writes."""
        front = front_named(parameters.op)
        arch, filters = arch_named(parameters.gpu), models.axes_of(front, parameters)
        page = render_page(
            Store(location), front.op, arch=arch, filters=filters, comparisons=comparisons, messages=is_trusted
        )
        return HTMLResponse(page.encode(errors="replace"))

    @app.get("/v1/best", response_model=models.Answer)
    def best(
        parameters: Annotated[models.BestParameters, Query()], is_trusted: Annotated[bool, Depends(has_token)]
    ) -> Json:
        """The config that a dispatcher on this GPU tries first. Needs each field that has no default."""
        front = front_named(parameters.op)
        store, op, problem = Store(location), front.op, _one_problem(front, parameters)
        gpu = _gpu(store, op, problem, parameters.gpu, parameters.device)
        choice = first_choice(choices_in(store, op, problem, gpu), op, problem, gpu)
        return Answer.of(op, problem, choice, gpu.device).to_json(explain=True, messages=is_trusted)

    @app.get("/v1/winners", response_model=list[models.Answer])
    def winners(
        parameters: Annotated[models.WinnersParameters, Query()], is_trusted: Annotated[bool, Depends(has_token)]
    ) -> list[Json]:
        """The stored winners that match. Each axis takes a comma list."""
        front = front_named(parameters.op)
        filters = models.axes_of(front, parameters)
        answers = stored_answers(Store(location), front.op, filters, arch=arch_named(parameters.gpu))
        page = islice(islice(answers, min(parameters.offset, sys.maxsize), None), parameters.limit)
        return [answer.to_json(explain=True, messages=is_trusted) for answer in page]

    @app.get(RESULTS_PATH, response_class=Response, responses={200: _EXPORT_BODY})
    def pull(
        parameters: Annotated[models.PullParameters, Query()], is_trusted: Annotated[bool, Depends(has_token)]
    ) -> Response:
        """The results of every op, as `autotune db export` writes them."""
        contents = Store(location).contents(arch=arch_named(parameters.gpu), winners_only=parameters.winners_only)
        records = (record if is_trusted or not record.message else replace(record, message="") for record in contents)
        return StreamingResponse(jsonl.dump(records), media_type=RESULTS_MEDIA_TYPE)

    @app.post(
        RESULTS_PATH,
        dependencies=[Depends(require_token)],
        openapi_extra={"requestBody": {"required": True, **_EXPORT_BODY}},
        responses=_refusals(
            {401: "The token is wrong.", 403: "The server is read-only.", 413: "The body is too large."}
        ),
    )
    async def push(request: Request) -> Merged:
        """Merges an export: all of it, or none."""
        with SpooledTemporaryFile(_BODY_BYTES_IN_MEMORY) as body:
            await _receive(request, body, max_body_bytes)
            try:
                records = await run_in_threadpool(Contents.of, jsonl.read(body, "the body"))
            except SpoolError:
                raise
            except StoreError as error:
                raise HTTPException(400, str(error)) from error
        return await run_in_threadpool(writer.merge, records)

    return app


def _refusals(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": models.Refusal, "description": text} for status, text in descriptions.items()}


def _one_problem(front: Front, parameters: models.BestParameters) -> Any:
    fields: Json = {}
    for name, values in models.axes_of(front, parameters).items():
        if len(values) > 1:
            raise InvalidInputError(f"{name} takes one value here: ask once for each")
        fields |= values[0]
    return front.op.problem_from_json(fields)


def _gpu(store: Store, op: AnyOp, problem: Any, arch: str, name: str) -> Gpu:
    """The client's card, never the server's. Its sizes are those stored under its name."""
    arch = arch_named(arch) or ""
    if not name:
        return Gpu.compile_only(target_named(arch))
    own = store.devices(arch=arch, op=op.name, kind=op.kind(problem))
    known = (*own, *(winner.device for winner in shipped_winners(arch)))
    target = next((target_of(device) for device in known if device.name == name), None)
    return Gpu.card(name, target or target_named(arch))


async def _receive(request: Request, body: IO[bytes], limit: int) -> None:
    too_large = HTTPException(
        413,
        f"the body is above {limit // 2**20:,} MiB: push with --winners-only or --gpu, "
        "or raise the server's --max-body",
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for chunk in request.stream():
            if body.tell() + len(chunk) > limit:
                raise too_large
            body.write(chunk)
        body.seek(0)
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    except OSError as error:
        raise SpoolError(error.strerror) from error
