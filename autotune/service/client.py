"""Pulling results from a service, and pushing them to it."""

from collections.abc import Iterable
from typing import Any

import httpx

from autotune.service import RESULTS_MEDIA_TYPE, RESULTS_PATH, token_from_environment
from autotune_db import Changes, Measurement, Merged, StoreError, jsonl

_TIMEOUT = httpx.Timeout(600, connect=5)  # a large push waits its turn at the database


def pull(url: str, *, arch: str | None, winners_only: bool) -> list[Measurement]:
    parameters = {"winners_only": winners_only} | ({"gpu": arch} if arch else {})
    return jsonl.load(_request("GET", url, params=parameters).content, f"the answer of {shown(url)}")


def push(url: str, records: Iterable[Measurement]) -> Merged:
    token = token_from_environment()
    if token is None:
        raise StoreError(f"pushing to {shown(url)} needs its token: set AUTOTUNE_TOKEN")
    headers = {"Authorization": f"Bearer {token}", "Content-Type": RESULTS_MEDIA_TYPE}
    response = _request("POST", url, content=b"".join(jsonl.dump(records)), headers=headers)
    try:
        counts = response.json()
        return Merged(*(_changes(counts[table]) for table in ("winners", "measurements")))
    except (ValueError, KeyError, TypeError):
        raise StoreError(f"{shown(url)} did not answer as `autotune serve` does: check the URL") from None


def shown(url: str) -> str:
    """Without any password."""
    return str(_parse(url).copy_with(userinfo=b""))


def _changes(counts: Any) -> Changes:
    return Changes(int(counts["added"]), int(counts["replaced"]), int(counts["unchanged"]))


def _parse(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise StoreError(f"the service's URL is malformed: {error}") from None
    if not 0 <= (parsed.port or 0) <= 65535:  # the resolver would wrap it round to another port
        raise StoreError(f"the service's URL is malformed: there is no port {parsed.port}")
    if parsed.query:
        raise StoreError("the service's URL takes no parameters: narrow the results with --gpu and --winners-only")
    return parsed


def _request(method: str, url: str, **options: Any) -> httpx.Response:
    base = _parse(url)
    endpoint = base.copy_with(path=base.path.rstrip("/").removesuffix(RESULTS_PATH) + RESULTS_PATH)
    try:
        response = httpx.request(method, endpoint, timeout=_TIMEOUT, **options)
    except httpx.HTTPError as error:
        raise StoreError(
            f"{shown(url)} does not answer ({error}): check that `autotune serve` runs there, and run this again"
        ) from error
    if response.status_code != httpx.codes.OK:
        raise StoreError(f"{shown(url)} answered {response.status_code}: {_detail(response)}")
    return response


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        moved = f" to {response.headers.get('location')}" if response.is_redirect else ""
        return response.reason_phrase + moved
