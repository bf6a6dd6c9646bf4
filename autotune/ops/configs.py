"""What an op runs when nothing is tuned, and a config in few words."""

from typing import Any

from autotune.devices import Gpu
from autotune_kernels.op import Config, Op


def default_configs(op: Op[Any, Any], problem: Any, gpu: Gpu) -> list[Config]:
    """The op's, after any that the kernel's authors have tuned for this model of card."""
    tuned = op.card_configs(problem, gpu.device.name) if gpu.device.is_card and hasattr(op, "card_configs") else ()
    legal = [config for config in tuned if op.is_legal(problem, config, gpu.target)]
    return [*legal, *op.default_configs(problem, gpu.target)]


def brief_config(config: Config) -> str:
    """For a table. The variant stands for itself, a flag that is on for its name, and one that is off is left out."""
    words = (
        str(value) if name == "variant" else name if value is True else f"{name}={value}"
        for name, value in sorted(config.items(), key=lambda item: (item[0] != "variant", item[0]))
        if value is not False
    )
    return " ".join(words)
