from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class AnyBackendPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on CUDA. The CPU's own platform takes no back end but its own."""
        configuration = {"device_capability": DeviceCapability(8, 6), **attn_selector_config._asdict()}
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(**configuration):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU's own MLA takes neither chunks nor cached prefixes, and only pages of 16."""
        with mock.patch("vllm.config.ModelConfig.use_mla", False):
            super().check_and_update_config(vllm_config)
