"""`autotune serve`."""

import ipaddress
import re
import socket
from typing import Annotated

import typer

from autotune.cli.options import BenchOption, DbOption
from autotune.cli.output import print_line
from autotune.ops import BUILT_IN, load_op
from autotune.service import token_from_environment
from autotune_kernels.errors import InvalidInputError, UnsupportedError

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8642,
    max_body: Annotated[int, typer.Option(min=1, metavar="MIB", help="The largest push, in MiB.")] = 4096,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that clients reach it by, such as a proxy's.")
    ] = None,
    references: Annotated[
        list[str] | None,
        typer.Option("--op", metavar="OP", help="Look up your own kernel too, as file.py:name. Can be repeated."),
    ] = None,
    bench: BenchOption = None,
    db: DbOption = None,
) -> None:
    """Serve the database over HTTP. It accepts results only if AUTOTUNE_TOKEN is set, and only with that token."""
    token = token_from_environment()
    family, address = _resolve(host)
    is_loopback = ipaddress.ip_address(address).is_loopback
    if token is None and not is_loopback:
        raise InvalidInputError(f"--host {host} is not loopback, so it needs a token: set AUTOTUNE_TOKEN")
    in_url = f"[{address}]" if family == socket.AF_INET6 else address
    # A web page can make its own name resolve to loopback, and its requests then carry that name.
    names = [*_LOOPBACK_NAMES, in_url, host.lower(), *map(_host_name, allow_host or [])]
    hosts = names if is_loopback or allow_host else ["*"]
    try:
        import uvicorn

        from autotune.report import read_comparisons
        from autotune.service.app import create_app
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"serving needs {error.name}: pip install 'triton-attention-autotune[serve]'") from error
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise InvalidInputError(
            f"cannot listen on {host}:{port} ({error.strerror}): change --host or --port"
        ) from error
    with listener:
        own_ops = [load_op(reference) for reference in references or ()]
        ops = [*map(load_op, BUILT_IN), *own_ops]
        comparisons = read_comparisons(bench or [], ops)
        app = create_app(
            db, own_ops=own_ops, token=token, hosts=hosts, max_body_bytes=max_body * 2**20, comparisons=comparisons
        )
        url = f"http://{in_url}:{listener.getsockname()[1]}"
        print_line(f"Serving on {url} ({'writes need the token' if token else 'read-only: AUTOTUNE_TOKEN is not set'})")
        print_line(f"Ops: {', '.join(op.name for op in ops)}")
        uvicorn.Server(uvicorn.Config(app)).run(sockets=[listener])


def _host_name(given: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[[0-9a-f:]+\]", given.lower()):
        raise InvalidInputError(
            f"--allow-host takes a name with no scheme or port, such as tune.example, not {given!r}"
        )
    return given.lower()


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"--host {host!r} is no address of this machine: use one such as 127.0.0.1") from error
    return family, str(address[0])
