"""A chunk of queries against a quantized cache, with K and V as the left operands."""
