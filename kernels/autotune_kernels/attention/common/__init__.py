"""Device code that all the attention kernels share."""
