"""The routes. Nothing in a request ever names code to import: ops other than attention travel as data only."""

import secrets
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from autotune.devices import Gpu, arch_named
from autotune.lookup import choices_in, first_choice
from autotune.lookup.answers import Answer, list_winners, target_of
from autotune.ops import ATTENTION_OP, AnyOp, load_op
from autotune.report import Comparison, render_page
from autotune.service import RESULTS_MEDIA_TYPE, RESULTS_PATH, models
from autotune.tables import shipped_winners
from autotune_db import Merged, Store, StoreError, jsonl
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import AutotuneError, InvalidInputError
from autotune_kernels.op import Json
from autotune_kernels.runtime.targets import target_named

_EXPORT_BODY = {"content": {RESULTS_MEDIA_TYPE: {"schema": {"type": "string"}}}}
_bearer = HTTPBearer(auto_error=False, description="The server's AUTOTUNE_TOKEN.")


def create_app(
    location: str | None, *, token: str | None, max_body_bytes: int, comparisons: Sequence[Comparison] = ()
) -> FastAPI:
    """Without a token the database is only read. Raises now if it cannot be used."""
    writer = Store(location, writable=token is not None)
    op = load_op(ATTENTION_OP)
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
    app.add_exception_handler(StoreError, lambda _, error: JSONResponse({"detail": str(error)}, 503))

    def require_token(given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> None:
        if token is None:
            raise HTTPException(403, "this server is read-only: start it with AUTOTUNE_TOKEN set to accept results")
        if given is None or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            message = "the token is missing or wrong: set AUTOTUNE_TOKEN to the server's"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    @app.get("/", response_class=HTMLResponse)
    def report(parameters: Annotated[models.FilterParameters, Query()]) -> HTMLResponse:
        """The page that `autotune report` writes."""
        arch, filters = arch_named(parameters.gpu), models.axes_of(parameters)
        page = render_page(Store(location), op, arch=arch, filters=filters, comparisons=comparisons)
        return HTMLResponse(page.encode(errors="replace"))

    @app.get("/v1/best", response_model=models.Answer)
    def best(parameters: Annotated[models.BestParameters, Query()]) -> Json:
        """The config that a dispatcher on this GPU tries first. Needs `head_dim` and `seqlen`."""
        store, problem = Store(location), _one_problem(parameters)
        gpu = _gpu(store, op, problem, parameters.gpu, parameters.device)
        choice = first_choice(choices_in(store, op, problem, gpu), op, problem, gpu)
        return Answer.of(op, problem, choice, gpu.device).to_json(explain=True)

    @app.get("/v1/winners", response_model=list[models.Answer])
    def winners(parameters: Annotated[models.WinnersParameters, Query()]) -> list[Json]:
        """The stored winners that match. Each axis takes a comma list."""
        stored = Store(location).winners(op=op.name, arch=arch_named(parameters.gpu))
        answers = list_winners(op, stored, models.axes_of(parameters))
        return [answer.to_json(explain=True) for answer in answers[parameters.offset :][: parameters.limit]]

    @app.get(RESULTS_PATH, response_class=Response, responses={200: _EXPORT_BODY})
    def pull(parameters: Annotated[models.PullParameters, Query()]) -> Response:
        """The results of every op, as `autotune db export` writes them."""
        contents = Store(location).contents(arch=arch_named(parameters.gpu), winners_only=parameters.winners_only)
        return Response(b"".join(jsonl.dump(contents.records)), media_type=RESULTS_MEDIA_TYPE)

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
        body = await _bounded_body(request, max_body_bytes)
        try:
            records = await run_in_threadpool(jsonl.load, body, "the body")
        except StoreError as error:
            raise HTTPException(400, str(error)) from error
        return await run_in_threadpool(writer.merge, records)

    return app


def _refusals(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": models.Refusal, "description": text} for status, text in descriptions.items()}


def _one_problem(parameters: models.BestParameters) -> AttentionProblem:
    fields: Json = {}
    for name, values in models.axes_of(parameters).items():
        if len(values) > 1:
            raise InvalidInputError(f"{name} takes one value here: ask once for each")
        fields |= values[0]
    return AttentionProblem.from_fields(fields)


def _gpu(store: Store, op: AnyOp, problem: AttentionProblem, arch: str, name: str) -> Gpu:
    """The client's card, never the server's. Its sizes are those stored under its name."""
    arch = arch_named(arch) or ""
    if not name:
        return Gpu.compile_only(target_named(arch))
    own = store.winners(arch=arch, op=op.name, kind=op.kind(problem))
    known = (winner.device for winner in (*own, *shipped_winners(arch)))
    target = next((target_of(device) for device in known if device.name == name), None)
    return Gpu.card(name, target or target_named(arch))


async def _bounded_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(
        413, f"the body is above {limit:,} bytes: push with --winners-only or --gpu, or raise the server's --max-body"
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return bytes(body)
