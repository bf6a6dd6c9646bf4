"""What runs: problems, config spaces, Triton kernels, KV formats and references."""
