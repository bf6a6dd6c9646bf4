"""The local cards, and what `--gpu` names. Imports neither torch nor Triton.

Cards are read from the CUDA driver, where torch reads them too. So a card has one identity in every process, and its
index is torch's, whatever CUDA_VISIBLE_DEVICES, CUDA_DEVICE_ORDER or MIG say. No context is created.
"""

import ctypes
import os
import re
import sys
import uuid
from dataclasses import dataclass, replace
from functools import cache

from autotune.cards import card_named, is_called
from autotune_db import Device
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.runtime.targets import KNOWN_TARGETS, Target, target_named

OLDEST_CAPABILITY = 80

# From CUdevice_attribute in cuda.h.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


@dataclass(frozen=True)
class Gpu:
    """What configs are tuned or looked up for: a card, or a bare architecture."""

    device: Device
    """What its results are stored under."""
    target: Target
    """What its kernels are compiled and planned for."""
    index: int | None = None
    """As torch counts. None if it is not in this machine."""
    uuid: str = ""
    """As CUDA_VISIBLE_DEVICES and NVML spell it."""

    @property
    def is_local(self) -> bool:
        return self.index is not None

    @classmethod
    def compile_only(cls, target: Target) -> "Gpu":
        return cls(Device(target.arch, "", target.multiprocessors, target.shared_memory), target)

    @classmethod
    def card(cls, name: str, target: Target, index: int | None = None, uuid: str = "") -> "Gpu":
        return cls(Device(target.arch, name, target.multiprocessors, target.shared_memory), target, index, uuid)


def local_gpus() -> list[Gpu]:
    """Every visible card, those too old for autotune included. Empty without a working driver."""
    override = os.environ.get("TRITON_OVERRIDE_ARCH")
    return [_overridden(card, override) if override else card for card in _driver_cards()]


def local_gpu(index: int) -> Gpu:
    """The card that torch calls `cuda:index`."""
    gpus = local_gpus()
    if not 0 <= index < len(gpus):
        found = ", ".join(f"{gpu.index} ({gpu.device.name})" for gpu in gpus) or "none"
        raise InvalidInputError(f"there is no GPU {index} (found: {found}): name one, or an architecture such as sm86")
    gpu = gpus[index]
    if gpu.target.capability < OLDEST_CAPABILITY:
        raise UnsupportedError(f"{gpu.device.name} is {gpu.target.arch}: autotune needs sm{OLDEST_CAPABILITY} or later")
    return gpu


def select_gpus(spec: str | int | None) -> list[Gpu]:
    """What `--gpu` means: an index, `all`, an architecture or a card's name.

    An architecture is its first local card, or else compile-only. A card that is not here stands for its architecture.
    """
    word = "" if spec is None else str(spec).strip().lower().removeprefix("cuda:")
    if word.isdecimal() and not card_named(word):
        return [local_gpu(int(word))]
    gpus = local_gpus()
    if word in ("", "all"):
        if not gpus:
            raise InvalidInputError("no NVIDIA GPU found: name an architecture with --gpu, such as --gpu sm86")
        usable = [gpu for gpu in gpus if gpu.target.capability >= OLDEST_CAPABILITY] or [local_gpu(0)]
        return usable if word else usable[:1]
    if not (here := [gpu for gpu in gpus if is_called(gpu.device.name, word)]):
        arch = _arch_of(str(spec))
        if not (here := [gpu for gpu in gpus if gpu.target.arch == arch]):
            return [Gpu.compile_only(target_named(arch))]
    return [local_gpu(gpus.index(here[0]))]


def select_gpu(spec: str | int | None) -> Gpu:
    if str(spec).strip().lower() == "all":
        raise InvalidInputError("this needs one GPU, not all: name an index, or an architecture such as sm86")
    return select_gpus(spec)[0]


def arch_named(name: str | None) -> str | None:
    """The name that results are stored under. A card may be of an architecture that has no compile-only target."""
    return None if name is None else _arch_of(name)


def _arch_of(name: str) -> str:
    if re.fullmatch(r"sm[0-9]{2,3}(-on-sm[0-9]{2,3})?", arch := name.strip().lower().replace("_", "")):
        return arch
    if (card := card_named(name)) is None:
        raise InvalidInputError(
            f'unknown GPU {name!r}: name a card such as "RTX 3060", or an architecture: {", ".join(KNOWN_TARGETS)}'
        )
    if card.capability < OLDEST_CAPABILITY:
        raise UnsupportedError(f"{name} is sm{card.capability}: autotune needs sm{OLDEST_CAPABILITY} or later")
    return f"sm{card.capability}"


def card_memory(spec: str | None) -> tuple[str, int] | None:
    """The name and the bytes of the card that `--gpu` means, where they are known."""
    if spec is None and not local_gpus():
        return None
    gpu, card = select_gpus(spec)[0], card_named(spec or "")
    if spec and card and not is_called(gpu.device.name, spec):
        return (spec, card.memory_gb * 2**30) if card.memory_gb else None
    driver, handle, total = _load_driver(), ctypes.c_int(), ctypes.c_size_t()
    if driver is None or gpu.index is None or driver.cuDeviceGet(ctypes.byref(handle), gpu.index):
        return None
    return None if driver.cuDeviceTotalMem_v2(ctypes.byref(total), handle) else (gpu.device.name, total.value)


def _overridden(card: Gpu, arch: str) -> Gpu:
    """Triton then builds another architecture's code. Its timings are true of neither, so they get a device apart."""
    if not re.fullmatch(r"sm\d+", arch):
        raise InvalidInputError(f"TRITON_OVERRIDE_ARCH must be like sm86, not {arch!r}")
    if arch == card.target.arch or card.target.capability < OLDEST_CAPABILITY:
        return card
    shared_memory = min(card.target.shared_memory, KNOWN_TARGETS.get(arch, card.target).shared_memory)
    target = replace(card.target, capability=int(arch[2:]), shared_memory=shared_memory)
    name = f"{card.device.name} as {arch}"
    device = Device(f"{arch}-on-{card.target.arch}", name, target.multiprocessors, shared_memory)
    return Gpu(device, target, card.index, card.uuid)


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


@cache
def _driver_cards() -> tuple[Gpu, ...]:
    driver, count = _load_driver(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_read_card(driver, index) for index in range(count.value))


def _read_card(driver: ctypes.CDLL, index: int) -> Gpu:
    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise UnsupportedError(f"GPU {index} cannot be read: the CUDA driver's {function} gave error {status}")

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        call("cuDeviceGetAttribute", ctypes.byref(value), number, handle)
        return value.value

    handle, name_buffer, uuid_buffer = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDeviceGet", ctypes.byref(handle), index)
    call("cuDeviceGetName", name_buffer, len(name_buffer), handle)
    call("cuDeviceGetUuid_v2", uuid_buffer, handle)
    capability = 10 * attribute(_COMPUTE_CAPABILITY_MAJOR) + attribute(_COMPUTE_CAPABILITY_MINOR)
    shared_memory = attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    target = Target(capability, shared_memory, attribute(_MULTIPROCESSOR_COUNT))
    name = name_buffer.value.decode(errors="replace")
    return Gpu.card(name, target, index, f"{'MIG' if ' MIG ' in name else 'GPU'}-{uuid.UUID(bytes=uuid_buffer.raw)}")
