"""Manages regions of host and GPU memory, pools them in arenas, and copies between them."""
