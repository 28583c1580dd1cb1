"""Presents torch, NumPy and CuPy tensors as layouts and addresses."""
