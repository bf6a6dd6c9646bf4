"""A config in few words."""

from autotune_kernels.op import Config


def brief_config(config: Config) -> str:
    """For a table. The variant stands for itself, a flag that is on for its name, and one that is off is left out."""
    words = (
        str(value) if name == "variant" else name if value is True else f"{name}={value}"
        for name, value in sorted(config.items(), key=lambda item: (item[0] != "variant", item[0]))
        if value is not False
    )
    return " ".join(words)
