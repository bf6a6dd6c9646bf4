"""Tuning on a Ray cluster. Each GPU gets an actor, which runs the same workers as a local sweep does.

The search and the store stay in the process that started the sweep, so the nodes need no database.
"""

import contextlib
import pkgutil
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from autotune.devices import Gpu, select_gpu
from autotune.lookup import toolchain_of
from autotune.ops import load_op
from autotune.tuning.backend import BackendLostError, Candidate, Outcome
from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.rig import Rig, local_rigs
from autotune_db import Device, Toolchain
from autotune_kernels.errors import AutotuneError, InvalidInputError, UnsupportedError
from autotune_kernels.op import Config
from autotune_kernels.runtime.targets import Target, target_named

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UnsupportedError("--ray needs Ray: pip install 'triton-attention-autotune[ray]'") from None

START_TIMEOUT_S = 120.0


def node_rigs(op_reference: str, compile_only: Target | None, cores: int) -> AbstractContextManager[list[Rig]]:
    """Ray shows an actor only its own GPU."""
    return local_rigs(op_reference, [Gpu.compile_only(compile_only) if compile_only else select_gpu(0)], cores)


class _Actor:
    def __init__(self, op_reference: str, compile_only: Target | None, cores: int, rigs: str) -> None:
        self._stack = contextlib.ExitStack()  # never closed: the workers end with this process
        (self._rig,) = self._stack.enter_context(pkgutil.resolve_name(rigs)(op_reference, compile_only, cores))
        self._op = load_op(op_reference)

    async def identify(self) -> tuple[Gpu, int]:
        return self._rig.gpu, self._rig.compile_width

    async def compile(self, method: str, problem: Hashable, config: Config, expected: Toolchain) -> Any:
        if (found := toolchain_of(self._op, config)) != expected:
            raise BackendLostError(f"a node has {found}, but results are stored under this machine's {expected}")
        return await getattr(self._rig.lanes[0].binaries.compiler, method)(problem, config)

    async def measure(self, method: str, *arguments: Any) -> tuple[Any, int, set[str]]:
        async with self._rig.lanes[0].turn() as measurer:
            result = await getattr(measurer, method)(*arguments)
        cards = self._rig.cards
        return (result, cards[0].peak_bytes, cards[0].troubles) if cards else (result, 0, set())


class _Remote:
    """An actor, as a compiler, a measurer and a card."""

    def __init__(self, op_reference: str, actor: Any, gpu: Gpu, width: int) -> None:
        self._op_reference, self.actor, self.gpu, self.width = op_reference, actor, gpu, width
        self.peak_bytes = 0
        self.troubles: set[str] = set()

    async def compile(self, problem: Hashable, config: Config) -> Outcome:
        outcome: Outcome = await self._compile("compile", problem, config)
        return outcome

    async def fingerprint(self, problem: Hashable, config: Config) -> str:
        return str(await self._compile("fingerprint", problem, config))

    async def screen(self, problem: Hashable, candidate: Candidate, best_us: float) -> Outcome:
        outcome: Outcome = await self._measure("screen", problem, candidate, best_us)
        return outcome

    async def vet(self, problem: Hashable, candidate: Candidate) -> Outcome:
        outcome: Outcome = await self._measure("vet", problem, candidate)
        return outcome

    async def race(self, problem: Hashable, candidates: Sequence[Candidate]) -> list[Outcome]:
        return list(await self._measure("race", problem, candidates))

    async def _compile(self, method: str, problem: Hashable, config: Config) -> Any:
        toolchain = toolchain_of(load_op(self._op_reference), config)
        return await _result(self.actor.compile.remote(method, problem, config, toolchain))

    async def _measure(self, *arguments: Any) -> Any:
        result, self.peak_bytes, self.troubles = await _result(self.actor.measure.remote(*arguments))
        return result


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, AutotuneError) else BackendLostError(str(error)) from None


@contextlib.contextmanager
def cluster_rigs(
    address: str, op_reference: str, gpu: str | None, rigs: str = "autotune.tuning.cluster:node_rigs"
) -> Iterator[list[Rig]]:
    """One for each model of card, of the architecture that `gpu` names. If none is, all nodes compile for it."""
    if gpu is not None and gpu.strip().lower().removeprefix("cuda:").isdecimal():
        raise InvalidInputError("with --ray, --gpu takes an architecture such as sm90, and no index")
    wanted = None if gpu is None or gpu.strip().lower() == "all" else target_named(gpu)
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"cannot reach Ray at {address}: {str(error).strip().splitlines()[0]}") from None
    try:
        remotes = _start_actors(op_reference, None, rigs)
        for remote in [remote for remote in remotes if wanted and remote.gpu.target.arch != wanted.arch]:
            ray.kill(remote.actor)
            remotes.remove(remote)
        if not remotes and wanted:
            remotes = _start_actors(op_reference, wanted, rigs)
        if not remotes:
            raise InvalidInputError("the Ray cluster has no GPU: name an architecture with --gpu, such as --gpu sm86")
        models: dict[Device, list[_Remote]] = {}
        for remote in remotes:
            models.setdefault(remote.gpu.device, []).append(remote)
        yield [Rig(same[0].gpu, [Lane(Binaries(each), each) for each in same], same) for same in models.values()]
    finally:
        ray.shutdown()


def _start_actors(op_reference: str, compile_only: Target | None, rigs: str) -> list[_Remote]:
    """One for each GPU, with its share of its node's cores; or to only compile, one for each node."""
    actor_class: Any = ray.remote(_Actor)
    starting = {}
    for node in ray.nodes():
        cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        count = 0 if not node["Alive"] else min(cpus, 1) if compile_only else gpus
        for _ in range(count):
            here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            options = {"num_cpus": cpus // count, "num_gpus": int(not compile_only), "scheduling_strategy": here}
            actor = actor_class.options(**options).remote(op_reference, compile_only, max(cpus // count, 1), rigs)
            starting[actor.identify.remote()] = actor
    if not starting:
        return []
    ready, _ = ray.wait(list(starting), num_returns=len(starting), timeout=START_TIMEOUT_S)
    remotes, failure = [], f"its GPUs or cores were not free within {START_TIMEOUT_S:g} s"
    for reference, actor in starting.items():
        try:
            remotes.append(_Remote(op_reference, actor, *ray.get(reference, timeout=None if reference in ready else 0)))
        except ray.exceptions.GetTimeoutError:
            ray.kill(actor)
        except ray.exceptions.RayError as error:
            failure = str(error).strip().splitlines()[-1]
    if not remotes:
        raise BackendLostError(f"no worker started on the Ray cluster: {failure}")
    if len(remotes) < len(starting):
        warnings.warn(
            f"only {len(remotes)} of {len(starting)} Ray workers started: {failure}", RuntimeWarning, stacklevel=2
        )
    return remotes
