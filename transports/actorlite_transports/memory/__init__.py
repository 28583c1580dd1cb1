"""Regions of host and GPU memory, the arenas that pool them, and raw copies."""
