"""Triton code. Importing any module here imports Triton."""
