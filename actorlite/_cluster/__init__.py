"""Hosts and their processes: placement, GPU identity, NUMA, starting, reaping and joining."""
