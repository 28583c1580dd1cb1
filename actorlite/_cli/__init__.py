"""Implements the `actorlite` command."""
