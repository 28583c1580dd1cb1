"""Decides which request gets which CPUs and GPUs. Nothing here does I/O."""
