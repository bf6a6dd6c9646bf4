from tests.kernels.conftest import seeded

__all__ = ["seeded"]
