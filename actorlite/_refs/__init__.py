"""Defines refs, and the distributed count that keeps their values alive."""
