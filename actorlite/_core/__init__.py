"""Futures, operations and threads: how work is handed between threads, and waited for."""
