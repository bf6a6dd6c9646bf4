"""GPU architectures, as far as compiling and planning a launch need to know them."""

import re
from dataclasses import dataclass

from autotune_kernels.errors import InvalidInputError


@dataclass(frozen=True)
class Target:
    capability: int
    """Compute capability without its dot: 86 for sm86."""
    shared_memory: int
    """Bytes of shared memory that one block may use."""
    multiprocessors: int

    @property
    def arch(self) -> str:
        return f"sm{self.capability}"


# With no card to ask, the multiprocessor count is that of a common one.
KNOWN_TARGETS = {
    target.arch: target
    for target in (
        Target(80, 166_912, 108),  # A100
        Target(86, 101_376, 28),  # RTX 3060
        Target(89, 101_376, 128),  # RTX 4090
        Target(90, 232_448, 132),  # H100
        Target(100, 232_448, 148),  # B200
        Target(120, 101_376, 170),  # RTX 5090
    )
}


def target_named(arch: str) -> Target:
    """The target for a name such as `sm86` or `sm_86`."""
    target = KNOWN_TARGETS.get(re.sub(r"^sm_", "sm", arch.strip().lower()))
    if target is None:
        raise InvalidInputError(f"unknown GPU architecture {arch!r}: use one of {', '.join(KNOWN_TARGETS)}")
    return target
