"""QuantizedKV, and appending to a cache."""
