"""Compiling, binding and launching plans, and all that depends on Triton's or torch's version."""
