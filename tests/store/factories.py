"""Made-up records, for the tests of the store and of all that reads it."""

from datetime import UTC, datetime, timedelta

from autotune.lookup import toolchain_of
from autotune.ops import load_op
from autotune_db import Device, Measurement, Toolchain, Winner

H100 = Device("sm90", "NVIDIA H100 80GB HBM3", 132, 232_448)
H100_PCIE = Device("sm90", "NVIDIA H100 PCIe", 114, 232_448)
H100_SLICE = Device("sm90", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, 232_448)
RTX_3060 = Device("sm86", "NVIDIA GeForce RTX 3060", 28, 101_376)
RTX_3060_LAPTOP = Device("sm86", "NVIDIA GeForce RTX 3060 Laptop GPU", 30, 101_376)
SM86 = Device("sm86", "", 28, 101_376)

DECODE = {"phase": "decode", "head_dim": 256, "heads": 16, "kv_heads": 8, "seqlen": 4096, "kv_quant": "q8_0"}
DECODE_FLAGS = ("--phase", "decode", "--head-dim", "256", "--heads", "16/8", "--seqlen", "4k", "--kv-quant", "q8_0")


def day(number):
    return datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=number)


def measurement(size=1, tile=16, record_type=Measurement, **changes):
    """Of an op that does not exist: the store must not care."""
    fields = {
        "op": "toy",
        "kind": {"dtype": "bf16"},
        "problem": {"dtype": "bf16", "size": size},
        "device": H100,
        "toolchain": Toolchain("3.6.0", "abc"),
        "config": {"tile": tile},
        "latency_us": 10.0 if changes.get("device", H100).is_card else None,
        "date": day(0),
    }
    return record_type(**fields | changes)


def winner(size=1, tile=16, **changes):
    return measurement(size, tile, Winner, **changes)


def attention_winner(device=RTX_3060, *, nth=0, problem=None, record_type=Winner, **changes):
    """A fresh winner for DECODE with `problem`'s changes. Each `nth` gives another legal config, never a default."""
    from autotune.lookup.answers import target_of

    op, target = load_op("attention"), target_of(device)
    tuned = op.problem_from_json(DECODE | (problem or {}))
    defaults = op.default_configs(tuned, target)
    config = [config for config in op.space(tuned, target) if config not in defaults][nth]
    fields = {
        "op": op.name,
        "kind": op.kind(tuned),
        "problem": op.problem_to_json(tuned),
        "toolchain": toolchain_of(op, config),
        "config": config,
        "shared_memory": 32_768,
    }
    return measurement(record_type=record_type, device=device, **fields | changes)
