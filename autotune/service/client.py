"""Pulling results from a service, and pushing them to it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import httpx

from autotune.service import RESULTS_MEDIA_TYPE, RESULTS_PATH, token_from_environment
from autotune_db import Changes, Measurement, Merged, StoreError, jsonl
from autotune_db.streams import as_stream

_TIMEOUT = httpx.Timeout(3600, connect=5)  # the server is silent while it sorts or merges millions of records
_MAX_ANSWER_BYTES = 2**16  # of anything but an export


def pull(url: str, *, arch: str | None, winners_only: bool) -> Iterator[Measurement]:
    parameters = {"winners_only": winners_only} | ({"gpu": arch} if arch else {})
    with _request("GET", url, params=parameters) as body:
        yield from jsonl.read(body, f"the answer of {shown(url)}")


def push(url: str, records: Iterable[Measurement]) -> Merged:
    if token_from_environment() is None:
        raise StoreError(f"pushing to {shown(url)} needs its token: set AUTOTUNE_TOKEN")
    with _request("POST", url, content=jsonl.dump(records)) as body:
        counts = _small_json(body)
    try:
        return Merged(*(_changes(counts[table]) for table in ("winners", "measurements")))
    except (ValueError, KeyError, TypeError, OverflowError):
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


@contextmanager
def _request(method: str, url: str, **options: Any) -> Iterator[IO[bytes]]:
    """The body of the answer, as it arrives."""
    base, token = _parse(url), token_from_environment()
    endpoint = base.copy_with(path=base.path.rstrip("/").removesuffix(RESULTS_PATH) + RESULTS_PATH)
    headers = {"Content-Type": RESULTS_MEDIA_TYPE} | ({"Authorization": f"Bearer {token}"} if token else {})
    try:
        with httpx.stream(method, endpoint, headers=headers, timeout=_TIMEOUT, **options) as response:
            body = as_stream(response.iter_bytes())
            if response.status_code != httpx.codes.OK:
                raise StoreError(f"{shown(url)} answered {response.status_code}: {_detail(response, body)}")
            yield body
    except httpx.HTTPError as error:
        raise StoreError(
            f"{shown(url)} does not answer ({error}): check that `autotune serve` runs there, and run this again"
        ) from error


def _small_json(body: IO[bytes]) -> Any:
    try:
        return json.loads(body.read(_MAX_ANSWER_BYTES))
    except (ValueError, RecursionError):
        return None


def _detail(response: httpx.Response, body: IO[bytes]) -> str:
    try:
        return str(_small_json(body)["detail"])
    except (KeyError, TypeError):
        if response.status_code == httpx.codes.BAD_REQUEST:  # the service's one refusal that is not JSON
            return f"if this is `autotune serve`, start it with --allow-host {response.url.host}"
        moved = f" to {response.headers.get('location')}" if response.is_redirect else ""
        return response.reason_phrase + moved
