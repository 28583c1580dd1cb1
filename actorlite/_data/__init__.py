"""Stores tensors in the process that made them, and transfers them to their readers."""
