"""Refs, reference counting, serialization, the store, and reads."""
