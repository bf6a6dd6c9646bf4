"""The routes. A request picks among the ops that the server was started with or has results of, and imports none."""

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

from autotune.capture.naming import matching
from autotune.capture.stored import stored_ops, with_axes
from autotune.devices import Gpu, arch_named
from autotune.lookup import choices_in, first_choice
from autotune.lookup.answers import Answer, target_of
from autotune.lookup.listing import stored_answers
from autotune.ops import BUILT_IN, AnyOp, load_op
from autotune.ops.front import front_of
from autotune.report import Comparison, render_page
from autotune.service import RESULTS_MEDIA_TYPE, RESULTS_PATH, models
from autotune.tables import shipped_winners
from autotune_db import Contents, Merged, Store, StoreError, jsonl
from autotune_db.errors import SpoolError
from autotune_kernels.errors import AutotuneError, InvalidInputError
from autotune_kernels.op import Json
from autotune_kernels.runtime.targets import target_named
from autotune_sweeps import Axes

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
    own = {op.name: op for op in (*map(load_op, BUILT_IN), *own_ops)}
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

    def ops_for(parameters: Any) -> dict[AnyOp, Axes]:
        """Any other kernel is known by its stored results alone."""
        if (name := parameters.op) in own:
            ops = [own[name]]
        elif matching((store := Store(location)).ops(), name):
            ops = stored_ops(store, name)
        else:
            known = f"only {', '.join(own)} and the kernels in its database"
            raise InvalidInputError(f"this server has no op {name!r}, {known}: see `serve --op`")
        return with_axes(ops, lambda op: models.axes_of(front_of(op), parameters))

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
        ops, arch = ops_for(parameters), arch_named(parameters.gpu)
        page = render_page(Store(location), parameters.op, ops, arch=arch, comparisons=comparisons, messages=is_trusted)
        return HTMLResponse(page.encode(errors="replace"))

    @app.get("/v1/best", response_model=models.Answer, response_model_exclude_unset=True)
    def best(
        parameters: Annotated[models.BestParameters, Query()], is_trusted: Annotated[bool, Depends(has_token)]
    ) -> Json:
        """The config that a dispatcher on this GPU tries first. Needs each field that has no default."""
        (op, axes), *others = ops_for(parameters).items()
        if others:
            raise InvalidInputError(f"{parameters.op!r} names {len(others) + 1} kernels: name one, such as {op.name}")
        store, problem = Store(location), _one_problem(op, axes)
        gpu = _gpu(store, op, problem, parameters.gpu, parameters.device)
        choice = first_choice(choices_in(store, op, problem, gpu), op, problem, gpu)
        return Answer.of(op, problem, choice, gpu.device).to_json(explain=True, messages=is_trusted)

    @app.get("/v1/winners", response_model=list[models.Answer], response_model_exclude_unset=True)
    def winners(
        parameters: Annotated[models.WinnersParameters, Query()], is_trusted: Annotated[bool, Depends(has_token)]
    ) -> list[Json]:
        """The stored winners that match. Each axis takes a comma list."""
        ops, store, arch = ops_for(parameters), Store(location), arch_named(parameters.gpu)
        answers = (answer for op in ops for answer in stored_answers(store, op, ops[op], arch=arch))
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


def _one_problem(op: AnyOp, axes: Axes) -> Any:
    fields: Json = {}
    for name, values in axes.items():
        if len(values) > 1:
            raise InvalidInputError(f"{name} takes one value here: ask once for each")
        fields |= values[0]
    return op.problem_from_json(fields)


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
