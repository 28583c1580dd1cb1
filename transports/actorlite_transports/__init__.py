"""Moves tensor bytes between processes, and knows nothing of actors or refs.

This package is internal to actorlite. Any name in it may change in any release.
"""
