"""Other people's Triton kernels: the subclass of Triton's `Autotuner`, its search, and recorded launches."""
