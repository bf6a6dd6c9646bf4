"""`autotune doctor`: whether this machine has all that sweeping and launching need."""

import importlib.metadata
import itertools
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import typer
from packaging.version import Version
from rich.text import Text

from autotune.cli import output
from autotune.cli.options import DbOption
from autotune.devices import OLDEST_CAPABILITY, local_gpus
from autotune.lookup import triton_version
from autotune.ops import BUILT_IN
from autotune.requirements import DISTRIBUTION, supported
from autotune_db import Store, StoreError
from autotune_kernels.errors import AutotuneError
from autotune_kernels.runtime.targets import target_named

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_COMPILE_TIMEOUT_S = 60
_COMMON_ARCHES = ("sm86", "sm90")


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def doctor(db: DbOption = None, as_json: output.JsonFlag = False) -> None:
    """Check the GPU, the versions, the database, what Triton needs, and which kernel variants compile.

    Changes nothing. Exits with 1 if a check fails.
    """
    findings = [*_gpus(), *_versions(), _database(db), _compiler(), _cache(), *_variants()]
    if as_json:
        output.print_json([asdict(finding) for finding in findings])
    else:
        rows = [(each.check, Text(each.status, _STYLES[each.status]), each.detail) for each in findings]
        output.print_table(("check", "status", "detail"), rows)
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def _gpus() -> Iterator[Finding]:
    try:
        gpus = local_gpus()
    except AutotuneError as error:
        yield Finding("GPU", "failed", str(error))
        return
    if not gpus:
        yield Finding("GPU", "warning", "none found: `autotune sweep --gpu sm86` still compiles, but times nothing")
        return
    usable = [gpu for gpu in gpus if gpu.target.capability >= OLDEST_CAPABILITY]
    for gpu in gpus:
        target = gpu.target
        detail = f"{gpu.device.name}, {target.arch}, {target.multiprocessors} multiprocessors"
        if gpu in usable:
            yield Finding(f"GPU {gpu.index}", "ok", f"{detail}, {target.shared_memory:,} bytes of shared memory")
        else:
            too_old = f"{detail}: autotune needs sm{OLDEST_CAPABILITY} or later"
            yield Finding(f"GPU {gpu.index}", "warning" if usable else "failed", too_old)
    yield _torch_cuda()


def _torch_cuda() -> Finding:
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("CUDA", "failed", f"torch does not import: {error}")
    if torch.version.cuda is None:
        return Finding("CUDA", "failed", "this torch is built without CUDA: install a CUDA build")
    if not torch.cuda.is_available():
        fix = "update the NVIDIA driver, or install a torch built for an older CUDA"
        return Finding("CUDA", "failed", f"torch's CUDA {torch.version.cuda} cannot use the GPU: {fix}")
    return Finding("CUDA", "ok", torch.version.cuda)


def _versions() -> Iterator[Finding]:
    yield Finding("Python", "ok", platform.python_version())
    yield Finding("autotune", "ok", _installed(DISTRIBUTION) or "run from its source, not installed")
    for name, version in (("torch", _installed("torch")), ("Triton", triton_version())):
        requirement, floor, cap = supported(name.lower())
        fix = f"pip install '{requirement}'"
        if not version:
            yield Finding(name, "failed", f"not installed: kernels need it ({fix}, on Linux)")
        elif Version(version).release < floor.release:
            yield Finding(name, "failed", f"{version} is too old: {fix}")
        elif cap and Version(version).release >= cap.release:
            yield Finding(name, "warning", f"{version} is newer than any that autotune has run on: {fix}")
        else:
            yield Finding(name, "ok", version)
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield Finding("interpreter", "warning", "TRITON_INTERPRET=1 runs kernels on the CPU, slowly: unset it")


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _database(location: str | None) -> Finding:
    try:
        store = Store(location)
        winners = sum(holding.winners for holding in store.holdings())
    except StoreError as error:
        return Finding("database", "failed", str(error))
    state = f"{winners:,} winners" if store.exists else "empty until the first sweep"
    if store.path and not (_is_writable(store.path) and _is_writable(store.path.parent)):
        return Finding("database", "warning", f"{store.name}: {state}; read-only, so a sweep needs another --db")
    return Finding("database", "ok", f"{store.name}: {state}")


def _compiler() -> Finding:
    """Triton builds its launchers in C, against Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return Finding("C compiler", "failed", "none found: install gcc or clang, or name one with CC")
    # Debian's own scheme points to a folder without the headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme)["include"]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.c")).write_text("#include <Python.h>\n")
        command = [compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", str(source.with_suffix(".so"))]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_TIMEOUT_S, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            return Finding("C compiler", "failed", f"{compiler} does not run ({error}): name another with CC")
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        fix = "install the C and Python headers (on Debian, build-essential and python3-dev)"
        return Finding("C compiler", "failed", f"{compiler} cannot build a Python extension ({cause}): {fix}")
    return Finding("C compiler", "ok", compiler)


def _cache() -> Finding:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    if os.path.isfile(folder) or not _is_writable(folder):
        return Finding("Triton cache", "failed", f"{folder} is not a writable folder: name one with TRITON_CACHE_DIR")
    return Finding("Triton cache", "ok", str(folder))


def _variants() -> Iterator[Finding]:
    """For the local cards, or else for two common architectures."""
    if not triton_version():
        return
    from autotune.tuning.variants import obstacles_by_variant

    try:
        local = {gpu.target.arch: gpu.target for gpu in local_gpus() if gpu.target.capability >= OLDEST_CAPABILITY}
        for op, target in itertools.product(BUILT_IN, local.values() or map(target_named, _COMMON_ARCHES)):
            for variant, obstacle in obstacles_by_variant(op, target).items():
                yield Finding(f"{variant} on {target.arch}", "failed" if obstacle else "ok", obstacle or "compiles")
    except AutotuneError as error:
        yield Finding("variants", "failed", str(error).partition("\n")[0])


def _is_writable(path: Path) -> bool:
    """Whether it can be written, or else created."""
    path = path.absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    return os.access(nearest, os.W_OK) and (nearest == path or nearest.is_dir())
