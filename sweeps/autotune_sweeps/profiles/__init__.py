"""What torch.profiler writes: where the GPU time went, and which attention calls were made."""
