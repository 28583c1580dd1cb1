"""Hands work between threads and waits for it, with futures, operations and thread pools."""
