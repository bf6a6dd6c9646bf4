"""Tuned Triton attention kernels for NVIDIA GPUs."""
