from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class AnyBackendPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on CUDA. The CPU's own platform takes no back end but its own."""
        configuration = {"device_capability": DeviceCapability(8, 6), **attn_selector_config._asdict()}
        if reasons := selected_backend.get_class().validate_configuration(**configuration):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()
