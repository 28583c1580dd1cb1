"""Moves tensor bytes between processes. Knows nothing of actors or refs; private to actorlite."""
