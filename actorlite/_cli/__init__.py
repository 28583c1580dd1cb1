"""The `actorlite` command."""
