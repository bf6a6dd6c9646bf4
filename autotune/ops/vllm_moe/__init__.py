"""vLLM's Triton kernel for expert layers, as an op. It is tuned here, and run by the engines that read its files."""
