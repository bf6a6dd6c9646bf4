"""One name for two back ends: a class of vLLM's serves either MLA layers or the others, and an engine may have both."""

from typing import Any, ClassVar

from autotune.integrations.vllm.backend import AutotuneBackend


class Selection(AutotuneBackend):
    """For each layer, vLLM validates the class that the flag names, and then loads the one that this one names."""

    _chosen: ClassVar[type[AutotuneBackend]] = AutotuneBackend

    @classmethod
    def validate_configuration(cls, **configuration: Any) -> list[str]:
        cls._chosen = AutotuneBackend
        if configuration["use_mla"]:
            from autotune.integrations.vllm.mla_backend import AutotuneMLABackend

            cls._chosen = AutotuneMLABackend
        return cls._chosen.validate_configuration(**configuration)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        name: tuple[str, str] = cls._chosen.full_cls_name()
        return name
